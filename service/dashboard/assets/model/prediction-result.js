// One predicted row, with its intervals or class probabilities, and its derivatives.

import { createTable, defineNameColumn, defineNumericColumn } from "../components/layout.js";
import { h } from "../dom.js";
import { countResolvingDigits, formatInterval, formatNumber, formatPercent } from "../format.js";
import { listColumns } from "./column-inputs.js";

const MAX_LISTED_CLASSES = 4;

export const renderEntry = (name, value, caption) =>
  h("div", {}, h("dt", {}, name), h("dd", {}, value, caption && h("small", {}, caption)));

/** `coverage` is that of the row's intervals, if it has any. */
export const renderPrediction = (model, row, coverage) =>
  h(
    "dl",
    { class: "prediction" },
    listColumns(model, "target").map(({ name, categories }) =>
      categories ? renderClass(name, row) : renderNumber(name, row, coverage),
    ),
  );

function renderNumber(name, row, coverage) {
  // The longer names are used if a target is itself named like a bound.
  const [lower, upper] = ["lower", "upper"].map(
    (side) => row[`${name}_interval_${side}`] ?? row[`${name}_${side}`],
  );
  const caption =
    Boolean(coverage) &&
    lower !== undefined &&
    `${formatPercent(coverage)} interval: ${formatInterval(lower, upper)}`;
  const digits = Math.max(6, caption ? countResolvingDigits(lower, upper) : 0);
  return renderEntry(name, formatNumber(row[name], Math.min(digits, 12)), caption);
}

function renderClass(target, row) {
  const prefix = `${target}_probability_`;
  const probabilities = Object.entries(row)
    .filter(([name]) => name.startsWith(prefix))
    .toSorted((a, b) => b[1] - a[1])
    .slice(0, MAX_LISTED_CLASSES)
    .map(
      ([name, probability]) => `${name.slice(prefix.length)} ${(100 * probability).toFixed(1)}%`,
    );
  return renderEntry(target, `${row[target]}`, probabilities.join(" · "));
}

/** `derivatives` maps each output to its derivative by each input. */
export function renderDerivatives(derivatives) {
  const outputs = Object.entries(derivatives);
  const defineColumn = ([name, values]) =>
    defineNumericColumn(`∂(${name})`, ([input]) => formatNumber(values[input], 5));
  const columns = [defineNameColumn("Per unit of"), ...outputs.map(defineColumn)];
  return h(
    "div",
    { class: "report" },
    createTable("Derivatives", columns, Object.entries(outputs[0][1])),
  );
}
