// Presentational components: headings, cards, tables, notices and empty states.

import { createId, h } from "../dom.js";
import { formatIdentifier } from "../format.js";
import { describeError, relabelMessage } from "../messages.js";

/** The router takes the document's title from the `h1`. */
export function createHeading(title, { details = [], actions = [] } = {}) {
  const items = details.filter(Boolean).map((detail) => h("span", {}, detail));
  return h(
    "header",
    { class: "heading" },
    h("div", {}, h("h1", { tabindex: -1 }, title), h("p", { class: "details" }, items)),
    createToolbar(actions),
  );
}

export function createCard(title, actions, ...body) {
  const id = createId();
  const header = h("header", {}, h("h2", { id }, title), createToolbar(actions));
  return h("section", { class: "card", "aria-labelledby": id }, header, body);
}

export const createStack = (...content) => h("div", { class: "stack" }, content);

/** A container for a form's result, which a screen reader announces. */
export const createOutput = () => h("div", { class: "stack", role: "status" });

export const createColumns = (...cards) => h("div", { class: "columns" }, cards);

export const createToolbar = (...content) => h("div", { class: "toolbar" }, content);

export const createDisclosure = (summary, open, ...body) =>
  h("details", { open }, h("summary", {}, summary), createStack(body));

export const createLink = (path, ...content) => h("a", { href: `#/${path}` }, content);

export const createHint = (...content) => h("p", { class: "hint" }, content);

export const createBadge = (status) =>
  h("span", { class: `badge ${status}` }, formatIdentifier(status));

/** A description list of an object's entries, without those whose value is falsy. */
export function createProperties(properties, className = "properties") {
  const createItem = ([name, value]) =>
    Boolean(value) && h("div", {}, h("dt", {}, name), h("dd", {}, value));
  return h("dl", { class: className }, Object.entries(properties).map(createItem));
}

/**
 * A column is `{ title, renderCell(item), className }`. The classes are `numeric`, `name` (wraps),
 * `truncated`, and `secondary` (hidden on a phone). On a phone, a `stacked` table shows each row as
 * a block; any other table scrolls.
 */
export function createTable(label, columns, items, { stacked = false } = {}) {
  const createHeader = ({ title, className }) => h("th", { scope: "col", class: className }, title);
  const createCell = ({ title, className, renderCell }, item) =>
    h("td", { class: className, "data-label": title }, renderCell(item));
  const createRow = (item) =>
    h(
      "tr",
      {},
      columns.map((column) => createCell(column, item)),
    );
  const table = h(
    "table",
    { class: stacked && "stacked" },
    h("thead", {}, h("tr", {}, columns.map(createHeader))),
    h("tbody", {}, items.map(createRow)),
  );
  return createScrollArea(label, table);
}

export const defineNumericColumn = (title, renderCell, className = "") => ({
  title,
  renderCell,
  className: `numeric ${className}`,
});

/** For items that are `[name, ...]` arrays. `describeItem` may return a caption. */
export const defineNameColumn = (title, describeItem) => ({
  title,
  className: "name",
  renderCell(item) {
    const caption = describeItem?.(item);
    return [item[0], Boolean(caption) && h("small", {}, caption)];
  },
});

/** Focusable, so that it scrolls by keyboard too. */
export const createScrollArea = (label, ...content) =>
  h("div", { class: "scroll", tabindex: 0, role: "group", "aria-label": label }, content);

export const createNotices = (messages) =>
  messages.length > 0 &&
  h(
    "ul",
    { class: "notices" },
    messages.map((message) => h("li", {}, relabelMessage(message))),
  );

export const createSpinner = (text = "Loading") =>
  h("p", { class: "loading", role: "status" }, text);

export const createEmptyState = (title, ...advice) =>
  h("div", { class: "empty" }, h("strong", {}, title), h("p", {}, advice));

/** Invalid fields are named by their labels in `form`. */
export function createAlert(error, { form, onRetry } = {}) {
  const retryButton = onRetry && h("button", { type: "button", onclick: onRetry }, "Try again");
  return h(
    "div",
    { class: "alert", role: "alert" },
    h("p", {}, describeError(error, form)),
    retryButton,
  );
}
