// A form that finds the inputs that maximise, minimise or match a prediction.

import { postJson } from "../api.js";
import { createField, createFieldGrid } from "../components/controls.js";
import { createForm } from "../components/forms.js";
import {
  createCard,
  createDisclosure,
  createHint,
  createNotices,
  createOutput,
  createTable,
  defineNameColumn,
} from "../components/layout.js";
import { h, setChildren } from "../dom.js";
import {
  formatAssignments,
  formatCell,
  formatColumnValues,
  formatInterval,
  formatPercent,
} from "../format.js";
import { listColumns } from "./column-inputs.js";
import { renderEntry, renderPrediction } from "./prediction-result.js";

const MAX_LISTED_INPUTS = 64;

/** The number targets, and the probability of each class. */
const listObjectives = (model) =>
  listColumns(model, "target").flatMap(
    ({ name, categories }) => categories?.map((label) => `${name}_probability_${label}`) ?? name,
  );

/** Text that is no number, such as a date, is sent as typed, for the server to read or refuse. */
const parseValue = (text) => (Number.isFinite(Number(text)) ? Number(text) : text);

function createLimitsRow(column) {
  const create = (path, label, definition) => {
    const field = createField(`${path}.${column.name}`, undefined, {
      label: `${label} of ${column.name}`,
      ...definition,
    });
    field.input.ariaLabel = field.input.dataset.label;
    return field;
  };
  if (column.categories) {
    const parse = (label) => [label];
    return {
      values: create("choices", "Values", {
        options: column.categories,
        placeholder: "Any",
        parse,
      }),
    };
  }
  const type = column.type === "number" ? "number" : "text";
  return {
    lower: create("bounds", "Lower limit", { type }),
    upper: create("bounds", "Upper limit", { type }),
    values: create("choices", "Values", {
      type: "names",
      placeholder: "any",
      parse: (texts) => texts.map(parseValue),
    }),
  };
}

function createLimitsEditor(columns) {
  const rows = columns
    .slice(0, MAX_LISTED_INPUTS)
    .map((column) => [column.name, createLimitsRow(column), column]);
  const defineColumn = (title, key) => ({ title, renderCell: ([, row]) => row[key]?.input });
  const tableColumns = [
    defineNameColumn("Input", ([, , column]) => !column.categories && formatColumnValues(column)),
    defineColumn("Lower limit", "lower"),
    defineColumn("Upper limit", "upper"),
    defineColumn("Values", "values"),
  ];
  function getValue() {
    const entries = { bounds: [], fixed: [], choices: [] };
    for (const [name, { lower, upper, values }] of rows) {
      const [bounds, choices] = [
        [lower, upper].map((field) => field?.getValue() ?? null),
        values.getValue(),
      ];
      if (choices?.length === 1) entries.fixed.push([name, choices[0]]);
      else if (choices) entries.choices.push([name, choices]);
      else if (bounds.some((bound) => bound !== null)) entries.bounds.push([name, bounds]);
    }
    return Object.fromEntries(
      Object.entries(entries).map(([key, pairs]) => [key, Object.fromEntries(pairs)]),
    );
  }
  const element = createDisclosure(
    "Limits and fixed inputs",
    false,
    createHint(
      "A blank limit is that of the training range. One value fixes an input, and several, such as 1, 2, 5, are its choices.",
    ),
    h("div", { class: "records" }, createTable("Limits", tableColumns, rows, { stacked: true })),
    columns.length > rows.length &&
      createHint(`The first ${rows.length} of ${columns.length} inputs.`),
  );
  return { element, getValue };
}

export function createOptimizeCard(model) {
  const goal = createField("optimize.goal");
  const objective = createField("optimize.objective", undefined, {
    options: listObjectives(model),
  });
  const matchedValue = createField("match");
  const limits = createLimitsEditor(listColumns(model, "input"));
  const output = createOutput();
  const isMatch = () => goal.getValue() === "match";
  const updateVisibility = () =>
    (matchedValue.element.hidden = matchedValue.input.disabled = !isMatch());

  async function onSubmit() {
    const name = objective.getValue();
    const body = {
      [goal.getValue()]: isMatch() ? { [name]: matchedValue.getValue() } : name,
      ...limits.getValue(),
    };
    setChildren(output, renderOptimum(model, await postJson(`models/${model.id}/optimize`, body)));
  }

  goal.input.addEventListener("input", updateVisibility);
  updateVisibility();
  const form = createForm(
    { submitLabel: "Find the inputs", onSubmit, output },
    createFieldGrid(goal.element, objective.element, matchedValue.element),
    limits.element,
  );
  return createCard("Optimise", [], form.element, output);
}

function renderOptimum(model, optimum) {
  const { inputs, prediction, interval, alternatives, warnings } = optimum;
  const intervals = new Map(Object.entries(optimum.input_intervals));
  function describeInput(name) {
    if (!intervals.has(name)) return optimum.at_bounds.includes(name) && "At its limit";
    const limits = intervals.get(name);
    const text = limits.every(Number.isFinite)
      ? formatInterval(...limits)
      : limits.map((limit) => (limit === null ? "its limit" : formatCell(limit))).join(" to ");
    return `${formatPercent(interval)} interval: ${text}`;
  }
  const renderInput = ([name, value]) => renderEntry(name, formatCell(value), describeInput(name));
  return [
    h(
      "dl",
      { class: "prediction optimum", "aria-label": "Best inputs" },
      Object.entries(inputs).map(renderInput),
    ),
    renderPrediction(model, prediction, interval),
    alternatives.length > 0 &&
      createHint(
        `It also matches at ${alternatives.map((each) => formatAssignments(each)).join("; and at ")}.`,
      ),
    createNotices(warnings),
  ];
}
