// The list pages of datasets, runs, models and comparisons. The URL holds their filters and page.

import { fetchJson, postJson } from "../api.js";
import { createFieldGrid, createSelect, labelControl } from "../components/controls.js";
import { createAction } from "../components/forms.js";
import {
  createBadge,
  createEmptyState,
  createHeading,
  createLink,
  defineNumericColumn,
} from "../components/layout.js";
import { createList, isActive } from "../components/list.js";
import { fetchDatasetName, fetchModelSeed } from "../components/related.js";
import { h } from "../dom.js";
import {
  formatArchitecture,
  formatCount,
  formatDuration,
  formatLocalTime,
  formatModelType,
  MISSING,
} from "../format.js";
import { createAliasesCard } from "../model/aliases.js";
import { formatMainScore, formatTaskTitle } from "../task-kinds.js";

const STATUSES = ["queued", "running", "succeeded", "failed", "canceled"];
const SEARCH_DEBOUNCE_MILLISECONDS = 200;

const CREATED_COLUMN = {
  title: "Created",
  className: "secondary",
  renderCell: (item) => formatLocalTime(item.created_at),
};
const STATUS_COLUMN = { title: "Status", renderCell: (item) => createBadge(item.status) };
const getTask = (item) => item.task ?? item.spec.task;
const SCORE_COLUMN = defineNumericColumn("Held out", (item) =>
  formatMainScore(getTask(item), item.metrics),
);

const defineCountColumn = (title, getCount, className) =>
  defineNumericColumn(title, (item) => formatCount(getCount(item)), className);

const defineLinkColumn = (title, collection, describeItem) => ({
  title,
  className: "name",
  renderCell: (item) => [
    createLink(`${collection}/${item.id}`, item.name ?? formatTaskTitle(getTask(item))),
    describeItem && h("small", {}, describeItem(item)),
  ],
});

/** A column whose values are fetched, one for each item. */
async function defineFetchedColumn(title, items, fetchValue, className) {
  const values = await Promise.all(items.map(fetchValue));
  return { title, className, renderCell: (item) => `${values[items.indexOf(item)] ?? MISSING}` };
}

const defineDatasetColumn = (items) =>
  defineFetchedColumn("Dataset", items, fetchDatasetName, "dataset");

function describeRunNetwork({ spec, parent_model_id: parentId, fold }) {
  if (fold !== null) return `Fold ${fold + 1}`;
  if (parentId) return spec.edits.length ? "Edit of a model" : "Continues a model";
  if (spec.task.learned?.length === 0) return "Known terms";
  return spec.network?.layers.length ? formatArchitecture(spec.network) : "Automatic architecture";
}

export async function getRunColumns(runs, reload) {
  const createCancelButton = (run) =>
    isActive(run) &&
    !run.parent_run_id &&
    createAction("Cancel", () => postJson(`runs/${run.id}/cancel`).then(reload), {
      class: "quiet",
    });
  return [
    defineLinkColumn("Run", "runs", describeRunNetwork),
    STATUS_COLUMN,
    await defineDatasetColumn(runs),
    defineNumericColumn("Seed", (run) => `${run.spec.seed}`),
    SCORE_COLUMN,
    defineCountColumn("Parameters", (run) => run.metrics?.parameters, "secondary"),
    defineNumericColumn("Time", (run) => formatDuration(run.metrics?.seconds), "secondary"),
    CREATED_COLUMN,
    ...(runs.some(isActive) ? [{ title: "Action", renderCell: createCancelButton }] : []),
  ];
}

const createUploadAdvice = () => [createLink("", "Add a file"), " to begin."];

/** `filters` are `[label, query parameter, options]`, each shown as a select. */
function renderListPage(
  { query, signal },
  { title, getColumns, filters = [], details, emptyAdvice },
) {
  const collection = title.toLowerCase();
  const renderEmpty = () =>
    query.size
      ? createEmptyState(`No ${collection} match`, createLink(collection, "Show all"))
      : createEmptyState(`No ${collection} yet`, emptyAdvice ?? createUploadAdvice());
  const onQueryChange = () =>
    signal.aborted ||
    history.replaceState(null, "", `#/${collection}${query.size ? `?${query}` : ""}`);
  const list = createList(collection, { query, getColumns, renderEmpty, onQueryChange, signal });

  let searchTimer;
  function onSearch({ target }) {
    clearTimeout(searchTimer);
    searchTimer = setTimeout(
      () => list.setFilter("search", target.value.trim()),
      SEARCH_DEBOUNCE_MILLISECONDS,
    );
  }
  const searchInput = h("input", {
    type: "search",
    value: query.get("search"),
    maxlength: 200,
    oninput: onSearch,
  });
  const createFilter = ([label, name, options]) => {
    const onchange = ({ target }) => list.setFilter(name, target.value);
    return labelControl(
      label,
      createSelect([["", "All"], ...options], query.get(name), { onchange }),
    );
  };
  const controls = createFieldGrid(labelControl("Search", searchInput), filters.map(createFilter));
  controls.classList.add("filters");
  return [createHeading(title, { details }), h("div", { class: "card" }, controls, list.element)];
}

export async function renderRunsPage(context) {
  const datasets = (await fetchJson("datasets", { signal: context.signal })).data;
  const [comparisonId, parentId] = ["comparison_id", "parent_run_id"].map((name) =>
    context.query.get(name),
  );
  const scopeLink =
    (comparisonId && createLink(`comparisons/${comparisonId}`, "Of one comparison")) ||
    (parentId && createLink(`runs/${parentId}`, "The folds of one run"));
  return renderListPage(context, {
    title: "Runs",
    getColumns: getRunColumns,
    filters: [
      ["Status", "status", STATUSES],
      ["Dataset", "dataset_id", datasets.map(({ id, name }) => [id, name])],
    ],
    details: scopeLink ? [scopeLink, createLink("runs", "Show all")] : [],
  });
}

export const renderDatasetsPage = (context) =>
  renderListPage(context, {
    title: "Datasets",
    getColumns: () => [
      defineLinkColumn("Dataset", "datasets"),
      defineCountColumn("Rows", (dataset) => dataset.rows),
      defineCountColumn("Columns", (dataset) => dataset.columns.length),
      { ...CREATED_COLUMN, className: null },
    ],
  });

export const renderModelsPage = (context) => [
  renderListPage(context, {
    title: "Models",
    getColumns: async (models) => [
      defineLinkColumn("Model", "models", formatModelType),
      await defineDatasetColumn(models),
      await defineFetchedColumn("Seed", models, fetchModelSeed, "numeric"),
      SCORE_COLUMN,
      defineCountColumn("Parameters", (model) => model.parameters),
      CREATED_COLUMN,
    ],
    emptyAdvice: ["Each run that succeeds creates one. ", createUploadAdvice()],
  }),
  createAliasesCard(context.signal),
];

export const renderComparisonsPage = (context) =>
  renderListPage(context, {
    title: "Comparisons",
    getColumns: async (comparisons) => [
      defineLinkColumn("Comparison", "comparisons"),
      STATUS_COLUMN,
      await defineDatasetColumn(comparisons),
      defineCountColumn("Candidates", (comparison) => comparison.results.length),
      CREATED_COLUMN,
    ],
    emptyAdvice: [
      "Open a ",
      createLink("datasets", "dataset"),
      " and choose “Compare architectures” or “Rank equations”.",
    ],
  });
