// A dataset's page: how its file was read, its columns, and the form that starts a run.

import { fetchJson } from "../api.js";
import { createDeleteButton } from "../components/forms.js";
import {
  createCard,
  createColumns,
  createDisclosure,
  createHeading,
  createLink,
  createNotices,
  createTable,
} from "../components/layout.js";
import { createReadSummary, createRereadForm, isDatasetUsed } from "../components/read-options.js";
import { h } from "../dom.js";
import {
  formatCell,
  formatColumnValues,
  formatCount,
  formatLocalTime,
  formatQuantity,
} from "../format.js";
import { createSetupForm, restoreRunSettings } from "../setup/form.js";

const PREVIEW_ROW_COUNT = 4;
// The setup form infers the columns' roles from this many cells.
const SAMPLE_CELL_COUNT = 20_000;

/** With `?from_run=ID`, the setup form starts from that run's settings. */
export async function renderDatasetPage({ id, query, signal }) {
  const dataset = await fetchJson(`datasets/${id}`, { signal });
  const limit = Math.max(Math.floor(SAMPLE_CELL_COUNT / dataset.columns.length), PREVIEW_ROW_COUNT);
  const [{ data: rows }, isUsed] = await Promise.all([
    fetchJson(`datasets/${id}/rows`, { query: { limit }, signal }),
    isDatasetUsed(id, signal),
  ]);
  await restoreRunSettings(query, signal);
  const details = [
    formatQuantity(dataset.rows, "row"),
    formatQuantity(dataset.columns.length, "column"),
    isUsed && createLink(`runs?dataset_id=${id}`, "Its runs"),
    formatLocalTime(dataset.created_at),
  ];
  const actions = createDeleteButton("datasets", id, dataset.name, "Its runs and models are kept.");
  const layout = createColumns(
    createCard(
      "How it was read",
      [],
      createReadSummary(dataset),
      createNotices(dataset.notices),
      createColumnTable(dataset.columns, rows.slice(0, PREVIEW_ROW_COUNT)),
      createDisclosure("Read it another way", false, createRereadForm(dataset, isUsed)),
    ),
    createCard("What to learn", [], createSetupForm(signal, { ...dataset, sampleRows: rows })),
  );
  layout.classList.add("top-aligned");
  return [createHeading(dataset.name, { details, actions }), layout];
}

/** One row for each column, so that a wide dataset needs no horizontal scrolling. */
function createColumnTable(datasetColumns, rows) {
  const renderType = ({ type, missing }) => [
    type,
    missing > 0 && h("small", {}, `${formatCount(missing)} missing`),
  ];
  const renderValues = (column) => [
    rows.map((row) => formatCell(row[column.name], 10)).join("; "),
    h(
      "small",
      {},
      column.categories
        ? formatQuantity(column.categories.length, "label")
        : formatColumnValues(column),
    ),
  ];
  const columns = [
    { title: "Column", className: "name", renderCell: (column) => h("b", {}, column.name) },
    { title: "Type", renderCell: renderType },
    { title: "Values", className: "truncated", renderCell: renderValues },
  ];
  return h("div", { class: "profile" }, createTable("Columns", columns, datasetColumns));
}
