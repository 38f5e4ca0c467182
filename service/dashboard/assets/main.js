// The router. It renders the page that the URL fragment names, such as `#/runs?status=failed`.

import { createEmptyState, createHeading, createLink } from "./components/layout.js";
import { loadInto } from "./components/loading.js";
import { setChildren } from "./dom.js";
import { renderComparisonPage } from "./pages/comparison.js";
import { renderDatasetPage } from "./pages/dataset.js";
import {
  renderComparisonsPage,
  renderDatasetsPage,
  renderModelsPage,
  renderRunsPage,
} from "./pages/lists.js";
import { renderModelPage } from "./pages/model.js";
import { renderPdePage } from "./pages/pde.js";
import { renderRunPage } from "./pages/run.js";
import { redeemTicket, renderSignInPage, signOut } from "./pages/sign-in.js";
import { renderStartPage } from "./pages/start.js";
import { getCredentials, sessionEvents } from "./session.js";

// Each section's list page and detail page. A page takes `{ id, query, signal }` and resolves to
// its content. `signal` aborts on navigation.
const ROUTES = new Map([
  ["", [renderStartPage]],
  ["pde", [renderPdePage]],
  ["datasets", [renderDatasetsPage, renderDatasetPage]],
  ["runs", [renderRunsPage, renderRunPage]],
  ["models", [renderModelsPage, renderModelPage]],
  ["comparisons", [renderComparisonsPage, renderComparisonPage]],
]);

const main = document.querySelector("main");
const nav = document.querySelector("nav");
let navigation = new AbortController();

function renderCurrentPage(signInError) {
  navigation.abort();
  const { signal } = (navigation = new AbortController());
  const [, matchedSection, id, search] =
    location.hash.match(/^#\/(\w*)(?:\/(\w+))?(?:\?(.*))?$/) ?? [];
  const section = location.hash ? matchedSection : "";
  nav.hidden = !getCredentials();
  for (const link of nav.querySelectorAll("a")) {
    link.ariaCurrent = link.hash === `#/${section}` ? "page" : null;
  }
  const renderRoute = ROUTES.get(section)?.[id ? 1 : 0] ?? renderNotFoundPage;
  const renderPage = getCredentials() ? renderRoute : renderSignInPage;
  const query = new URLSearchParams(search);
  const context = { id, query, signal, signInError, onSignedIn: renderCurrentPage };
  loadInto(main, () => renderPage(context), { signal, onSettled: focusTitle });
}

function focusTitle() {
  if (!main.querySelector("h1")) main.prepend(createHeading("This page cannot be shown"));
  const title = main.querySelector("h1");
  document.title = `${title.textContent} · Kansmith`;
  title.focus({ preventScroll: true });
}

const renderNotFoundPage = () => [
  createHeading("No such page"),
  createEmptyState("Nothing is at this address.", createLink("", "Go to the start")),
];

async function handleNavigation() {
  const ticket = location.hash.match(/^#ticket=(\w+)/)?.[1];
  if (!ticket) return renderCurrentPage();
  history.replaceState(null, "", "#/");
  setChildren(main);
  // A browser that is already signed in ignores the error of a used ticket.
  await redeemTicket(ticket).then(() => renderCurrentPage(), renderCurrentPage);
}

addEventListener("hashchange", handleNavigation);
sessionEvents.addEventListener("change", (event) => renderCurrentPage(event.detail));
// By default, a file dropped outside the drop zone would replace the page.
for (const type of ["dragover", "drop"]) addEventListener(type, (event) => event.preventDefault());
document.querySelector("#skip").addEventListener("click", () => main.focus());
document.querySelector("#sign-out").addEventListener("click", signOut);
handleNavigation();
