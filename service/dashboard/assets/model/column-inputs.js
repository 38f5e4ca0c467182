// An input for one of a model's columns, with the column's training range below it.

import { createNumberInput, createSelect, labelControl } from "../components/controls.js";
import { h } from "../dom.js";
import {
  countResolvingDigits,
  formatColumnValues,
  formatTimestamp,
  parseTimestamp,
} from "../format.js";

/** Returns the model's columns that have one of `roles`. */
export const listColumns = ({ columns }, ...roles) =>
  columns.filter(({ role }) => roles.includes(role));

/** Returns a value within the training data: the middle of the range, or the first category. */
export function getTypicalValue({ type, minimum, maximum, categories }) {
  if (categories) return categories[0];
  const middle = minimum / 2 + maximum / 2;
  if (type === "datetime") return formatTimestamp(Math.round(middle));
  return +middle.toPrecision(countResolvingDigits(minimum, maximum));
}

/** `getValue` returns null when blank, which the server reads as a missing value. */
export function createColumnInput(
  column,
  { label = column.name, required = false, showRange = true } = {},
) {
  const { type, categories } = column;
  let input = createNumberInput({ required });
  if (type === "category") input = createSelect([...categories, ["", "(missing)"]]);
  if (type === "datetime") input = h("input", { type: "datetime-local", step: "any", required });

  /** A value that is absent, or an unknown category, is replaced by a typical one. */
  function setValue(value) {
    const isUsable =
      value !== null && value !== undefined && (categories?.includes(`${value}`) ?? true);
    const shown = isUsable ? value : getTypicalValue(column);
    const toSeconds = () => (typeof shown === "string" ? parseTimestamp(shown) : shown);
    input.value = type === "datetime" ? formatTimestamp(toSeconds()) : shown;
  }
  function getValue() {
    if (input.value === "") return null;
    return input.type === "number" ? input.valueAsNumber : input.value;
  }

  setValue(null);
  const element = labelControl(
    label,
    input,
    showRange && !categories && formatColumnValues(column),
  );
  return { name: column.name, input, element, getValue, setValue };
}
