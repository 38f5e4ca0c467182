// A model's scores: its own, those of its folds, and those on another dataset.

import { downloadFile, fetchJson, postJson } from "../api.js";
import { createFieldGrid, createSelect, labelControl } from "../components/controls.js";
import { createAction, createForm } from "../components/forms.js";
import {
  createCard,
  createHint,
  createLink,
  createNotices,
  createOutput,
  createProperties,
  createTable,
  defineNameColumn,
  defineNumericColumn,
} from "../components/layout.js";
import { createAsyncContent } from "../components/loading.js";
import { h, setChildren } from "../dom.js";
import { formatCount, formatNumber, formatPercent, formatQuantity, MISSING } from "../format.js";
import { listColumns } from "./column-inputs.js";

const MAX_LISTED_COLUMNS = 20;
const ROW_NOUNS = { test: "test row", folds: "out-of-fold row", validation: "validation row" };
const FOLD_METHODS = {
  random: "The rows are assigned to folds at random.",
  group: "Each group or trajectory is in one fold.",
  time: "Each fold is predicted from earlier rows.",
};

/** Has enough decimals to show how far a close fit is from 1. */
function formatR2(r2) {
  if (r2 === null) return MISSING;
  return r2 > 1 - 1e-9 ? "1" : r2.toFixed(Math.max(Math.ceil(-Math.log10(1 - r2)) + 1, 3));
}

/** Returns the two main scores as text, by name. */
const formatScores = ({ rmse, r2, accuracy = null, log_loss: logLoss }) =>
  accuracy === null
    ? { RMSE: formatNumber(rmse, 3), "R²": formatR2(r2) }
    : { accuracy: formatPercent(accuracy), "log loss": formatNumber(logLoss, 3) };

const capitalize = (text) => text[0].toUpperCase() + text.slice(1);

/** Returns properties for `createProperties`. The first has the number of rows as its caption. */
export function listScores(scores, prefix, rowNoun) {
  const caption = h("small", {}, `on ${formatQuantity(scores.rows, rowNoun)}`);
  const formatEntry = ([name, text], index) => [
    capitalize(`${prefix} ${name}`.trim()),
    [text, index === 0 && caption],
  ];
  return Object.fromEntries(Object.entries(formatScores(scores)).map(formatEntry));
}

export const listMainScores = ({ metrics }) =>
  metrics.held_out
    ? listScores(metrics.held_out, "Held-out", ROW_NOUNS[metrics.held_out_from])
    : listScores(metrics.train, "Training", "training row");

/** `entries` are `[name, scores]` pairs. */
function createScoresTable(label, nameTitle, entries, ...extraColumns) {
  const defineScoreColumn = (name) =>
    defineNumericColumn(capitalize(name), ([, scores]) => formatScores(scores)[name]);
  const scoreColumns = Object.keys(formatScores(entries[0][1])).map(defineScoreColumn);
  return createTable(
    label,
    [defineNameColumn(nameTitle), ...extraColumns, ...scoreColumns],
    entries,
  );
}

export function createFoldsCard({ metrics: { cross_validation: validation } }) {
  if (!validation) return null;
  const entries = validation.folds.map((scores, index) => [`${index + 1}`, scores]);
  const rowsColumn = defineNumericColumn("Rows", ([, scores]) => formatCount(scores.rows));
  const errorName = validation.accuracy === null ? "RMSE" : "log loss";
  return createCard(
    "Cross-validation",
    [],
    createScoresTable("Folds", "Fold", [...entries, ["All", validation]], rowsColumn),
    createHint(
      FOLD_METHODS[validation.method],
      ` The mean of the folds' ${errorName} has a standard error of ${formatNumber(validation.standard_error, 2)}.`,
    ),
  );
}

export const createScoringCard = (model, signal) =>
  createCard(
    "Score on a dataset",
    [],
    createAsyncContent(() => renderScoringForm(model, signal), { signal }),
  );

async function renderScoringForm(model, signal) {
  const outputNames = new Set(listColumns(model, "target", "state").map((column) => column.name));
  const datasets = (await fetchJson("datasets", { signal })).data.filter(
    ({ id, columns }) =>
      id !== model.dataset_id && columns.some(({ name }) => outputNames.has(name)),
  );
  const options = datasets.map(({ id, name, rows }) => [
    id,
    `${name} (${formatQuantity(rows, "row")})`,
  ]);
  if (model.dataset_id) options.push([model.dataset_id, "The one it was trained on"]);
  const hint = createHint(
    createLink("", "Add a file"),
    " with the same columns to score the model on it.",
  );
  if (!options.length) return hint;
  const datasetSelect = createSelect(options);
  const output = createOutput();

  async function onSubmit() {
    const query = { dataset_id: datasetSelect.value };
    const scores = await postJson(`models/${model.id}/scores`, { ...query, limit: 0 }, { signal });
    const columnScores = Object.entries(scores.columns).slice(0, MAX_LISTED_COLUMNS);
    setChildren(
      output,
      createProperties(listScores(scores, "", "row"), "prediction"),
      columnScores.length > 1 && createScoresTable("Scores by column", "Column", columnScores),
      createNotices(scores.warnings),
      createAction("Download the residuals", () =>
        downloadFile(`models/${model.id}/residuals`, "residuals.csv", { query }),
      ),
    );
  }
  const fields = createFieldGrid(labelControl("Dataset", datasetSelect));
  fields.classList.add("wide");
  return [createForm({ submitLabel: "Score", onSubmit, output }, fields, hint).element, output];
}
