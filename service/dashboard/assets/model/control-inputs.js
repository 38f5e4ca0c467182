// The editor for one control of a simulation: its measured series, a constant, or a typed series.

import {
  createFieldGrid,
  createFieldset,
  createSelect,
  labelControl,
} from "../components/controls.js";
import { h } from "../dom.js";
import { formatTimestamp, parseTimestamp } from "../format.js";
import { createColumnInput } from "./column-inputs.js";

/** `getKnots` returns `[time, value]` pairs in order of time. A constant has one pair. */
export function createControlEditor(column, hasTimestamps, hasMeasurements) {
  const sources = [
    hasMeasurements && ["measured", "As measured"],
    ["constant", "Constant"],
    ["typed", "Typed series"],
  ];
  const sourceSelect = createSelect(sources.filter(Boolean), undefined, {
    oninput: updateVisibility,
    "aria-label": `Source of ${column.name}`,
  });
  const constant = createColumnInput(column, {
    label: `${column.name} (constant)`,
    required: true,
  });
  const example = hasTimestamps ? `${formatTimestamp(0).replace("1970", "2024")}, 1.5` : "0, 1.5";
  const textarea = h("textarea", {
    rows: 5,
    required: true,
    placeholder: example,
    spellcheck: "false",
  });
  const help = "One time and value on each line. Two columns can be pasted from a spreadsheet.";
  const typedField = labelControl(`${column.name} (series)`, textarea, help);
  let measuredKnots = [];

  function updateVisibility() {
    constant.element.hidden = constant.input.disabled = sourceSelect.value !== "constant";
    typedField.hidden = textarea.disabled = sourceSelect.value !== "typed";
  }
  function setMeasuredKnots(knots) {
    measuredKnots = knots;
    constant.setValue(knots[0]?.[1]);
  }
  function getKnots() {
    if (sourceSelect.value === "typed")
      return parseKnots(textarea.value, hasTimestamps, column.name);
    if (sourceSelect.value === "constant") return [[-Infinity, constant.getValue()]];
    if (!measuredKnots.length)
      throw new Error(
        `This trajectory has no value of “${column.name}”. Give a constant or a series.`,
      );
    return measuredKnots;
  }

  updateVisibility();
  const element = createFieldset(
    `Control: ${column.name}`,
    createFieldGrid(labelControl("Source", sourceSelect), constant.element),
    typedField,
  );
  return { name: column.name, element, setMeasuredKnots, getKnots };
}

function parseKnots(text, hasTimestamps, name) {
  const knots = [];
  for (const [index, line] of text.split("\n").entries()) {
    if (!line.trim()) continue;
    // The value is the last token, since a timestamp may contain a space.
    const [, timeText = "", valueText] = line.trim().match(/^(.*?[^\s,;])[\s,;]+([^\s,;]+)$/) ?? [];
    const isIsoDate = /^\d{4}-\d\d-\d\d/.test(timeText);
    const time = hasTimestamps ? (isIsoDate ? parseTimestamp(timeText) : NaN) : Number(timeText);
    const location = `Line ${index + 1} of “${name} (series)”`;
    if (!Number.isFinite(time) || !Number.isFinite(Number(valueText))) {
      throw new Error(
        `${location} must be a ${hasTimestamps ? "date such as 2024-01-31 12:00" : "time"} and a number, with decimal points.`,
      );
    }
    if (time <= knots.at(-1)?.[0])
      throw new Error(`${location} must be later than the line before it.`);
    knots.push([time, Number(valueText)]);
  }
  if (!knots.length) throw new Error(`“${name} (series)” needs at least one line.`);
  return knots;
}

/** Evaluates the knots at increasing `times`. Beyond the ends, the nearest value holds. */
export function interpolateKnots(knots, times, interpolation) {
  let index = 0;
  return times.map((time) => {
    while (knots[index + 1]?.[0] <= time) index++;
    const [[startTime, startValue], next] = [knots[index], knots[index + 1]];
    if (interpolation === "hold" || !next || time <= startTime) return startValue;
    return startValue + ((next[1] - startValue) * (time - startTime)) / (next[0] - startTime);
  });
}
