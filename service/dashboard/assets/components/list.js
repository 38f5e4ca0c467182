// A paginated table of one of the service's collections. It polls while any item is active.

import { fetchJson } from "../api.js";
import { h, setChildren, updateChildren } from "../dom.js";
import { createButton } from "./forms.js";
import { createSpinner, createStack, createTable, createToolbar } from "./layout.js";
import { pollUpdates } from "./loading.js";

const POLL_MILLISECONDS = 2000;

export const isActive = (job) => ["queued", "running"].includes(job.status);

/**
 * `query` is a `URLSearchParams` of filters, plus one `after` cursor for each page turned. The list
 * updates it and calls `onQueryChange`; without that callback, only the first page is shown.
 * `getColumns(items, reload)` may be asynchronous.
 */
export function createList(collection, options) {
  const { getColumns, renderEmpty, onQueryChange, signal } = options;
  const { query = new URLSearchParams(), pageSize = 25 } = options;
  const [alertContainer, body] = [h("div"), createStack(createSpinner())];
  let polling = new AbortController();

  function setCursors(cursors) {
    query.delete("after");
    for (const cursor of cursors) query.append("after", cursor);
    onQueryChange();
    reload();
  }

  function renderPagination({ data, has_more: hasMore }) {
    const cursors = query.getAll("after");
    return createToolbar(
      cursors.length > 0 && createButton("Newer", () => setCursors(cursors.slice(0, -1))),
      hasMore && createButton("Older", () => setCursors([...cursors, data.at(-1).id])),
      cursors.length > 0 && h("small", {}, `Page ${cursors.length + 1}`),
    );
  }

  function reload() {
    polling.abort();
    polling = new AbortController();
    const pollSignal = AbortSignal.any([signal, polling.signal]);
    let renderedJson;
    async function update() {
      // `Object.fromEntries` keeps the last `after`.
      const pageQuery = { ...Object.fromEntries(query), limit: pageSize };
      const page = await fetchJson(collection, { query: pageQuery, signal: pollSignal }).catch(
        (error) => {
          if (body.querySelector(".loading")) setChildren(body);
          throw error;
        },
      );
      const columns = await getColumns(page.data, reload);
      pollSignal.throwIfAborted();
      if (JSON.stringify(page) !== renderedJson) {
        renderedJson = JSON.stringify(page);
        const table = page.data.length
          ? createTable(collection, columns, page.data, { stacked: true })
          : renderEmpty();
        updateChildren(body, [table, onQueryChange && renderPagination(page)]);
      }
      return page.data.some(isActive);
    }
    pollUpdates(update, { interval: POLL_MILLISECONDS, alertContainer, signal: pollSignal });
  }

  function setFilter(name, value) {
    if (value) query.set(name, value);
    else query.delete(name);
    setCursors([]);
  }

  reload();
  return { element: createStack(alertContainer, body), setFilter };
}
