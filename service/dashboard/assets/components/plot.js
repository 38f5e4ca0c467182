// Plots rendered by the server in the page's colour scheme, with buttons to download them.

import { downloadFile, sendRequest } from "../api.js";
import { h, setChildren } from "../dom.js";
import { createSegmentedControl } from "./controls.js";
import { createAction } from "./forms.js";
import {
  createCard,
  createScrollArea,
  createSpinner,
  createStack,
  createToolbar,
} from "./layout.js";
import { loadInto } from "./loading.js";

const darkScheme = matchMedia("(prefers-color-scheme: dark)");
const MIN_IMAGE_SCALE = 0.62;

export const createPlotDownloads = (title, path, query = {}) =>
  ["svg", "png", "pdf"].map((format) =>
    createAction(
      format.toUpperCase(),
      () =>
        downloadFile(path, `${path.split("/").at(-1)}.${format}`, { query: { ...query, format } }),
      { "aria-label": `Download ${title} as ${format.toUpperCase()}` },
    ),
  );

/** Each `redraw` reads `query` again, and keeps the old image until the new one has loaded. */
export function createPlot(title, path, { alt, signal, query = {} }) {
  const container = createScrollArea(title);
  container.classList.add("plot");

  async function loadImage() {
    const theme = darkScheme.matches ? "dark" : "light";
    const response = await sendRequest(path, { query: { ...query, theme }, signal });
    const image = h("img", { src: URL.createObjectURL(await response.blob()), alt });
    await image.decode().finally(() => URL.revokeObjectURL(image.src));
    // A wide plot scrolls instead of shrinking until it is illegible.
    image.style.minWidth = `${MIN_IMAGE_SCALE * image.naturalWidth}px`;
    return image;
  }
  function redraw() {
    const placeholder = container.querySelector("img") ? null : createSpinner("Drawing");
    loadInto(container, loadImage, { placeholder, signal });
  }

  darkScheme.addEventListener("change", redraw, { signal });
  redraw();
  return { container, redraw };
}

export function createPlotCard(title, path, { controls, ...options }) {
  const plot = createPlot(title, path, options);
  const actions = [controls, createPlotDownloads(title, path, options.query)];
  return { ...plot, element: createCard(title, actions, plot.container) };
}

/**
 * A card that shows one of several plots, each drawn when it is first selected. A view is
 * `{ title, path, alt, query, createOptions(redraw) }`, where the options' inputs update `query`.
 */
export function createPlotSwitch(cardTitle, views, signal) {
  const [downloads, body] = [createToolbar(), createStack()];
  const contents = [];
  function renderView({ title, path, alt, query, createOptions }) {
    const plot = createPlot(title, path, { alt, query, signal });
    return [createOptions?.(plot.redraw), plot.container];
  }
  function showView(index) {
    const { title, path, query } = views[index];
    setChildren(downloads, createPlotDownloads(title, path, query));
    setChildren(body, (contents[index] ??= renderView(views[index])));
  }

  showView(0);
  if (views.length === 1) return createCard(views[0].title, downloads, body);
  const titles = views.map((view) => view.title);
  const viewSwitch = createSegmentedControl("Plot", titles, "0", showView);
  return createCard(cardTitle, [viewSwitch, downloads], body);
}
