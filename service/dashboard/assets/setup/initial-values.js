// The editor for an ODE task's `initial`: each state's known start, as a number or a column.

import { createFieldGrid, labelControl } from "../components/controls.js";
import { createDisclosure, createHint } from "../components/layout.js";
import { createId, h, setChildren } from "../dom.js";
import { FIELDS } from "../fields.js";
import { createKeyedRows, getOwn, MAX_VISIBLE_ROWS } from "./keyed-rows.js";

export function createInitialValuesEditor(columnNames, initialValues = {}) {
  const grid = createFieldGrid();
  const suggestions = h(
    "datalist",
    { id: createId() },
    columnNames.map((value) => h("option", { value })),
  );
  const rows = createKeyedRows((state) => {
    const value = getOwn(initialValues, state);
    const input = h("input", {
      name: `task.initial.${state}`,
      list: suggestions.id,
      value,
      placeholder: "estimated",
    });
    return { input, element: labelControl(`Initial ${state}`, input) };
  });

  function setStates(names) {
    if (!rows.setNames(names)) return;
    setChildren(
      grid,
      rows
        .getEntries()
        .slice(0, MAX_VISIBLE_ROWS)
        .map(([, row]) => row.element),
    );
  }
  function getValue() {
    const parseSource = (text) =>
      columnNames.includes(text) || !Number.isFinite(Number(text)) ? text : Number(text);
    const entries = rows.getEntries().map(([state, row]) => [state, row.input.value.trim()]);
    return Object.fromEntries(
      entries.filter(([, text]) => text).map(([state, text]) => [state, parseSource(text)]),
    );
  }

  const element = createDisclosure(
    FIELDS["task.initial"].label,
    Object.keys(initialValues).length > 0,
    createHint("A number, or a column with one value for each trajectory, such as a dose."),
    grid,
    suggestions,
  );
  return { element, setStates, getValue };
}
