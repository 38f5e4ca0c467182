// The editor for a regression's `units`.

import { createField, createFieldGrid } from "../components/controls.js";
import { createDisclosure, createHint } from "../components/layout.js";
import { setChildren } from "../dom.js";
import { FIELDS } from "../fields.js";
import { createKeyedRows, getOwn, MAX_VISIBLE_ROWS } from "./keyed-rows.js";

export function createUnitsEditor(initialUnits = {}) {
  const grid = createFieldGrid();
  const rows = createKeyedRows((name) =>
    createField(`task.units.${name}`, getOwn(initialUnits, name), {
      label: `Unit of ${name}`,
      type: "text",
    }),
  );
  function setColumns(names) {
    if (!rows.setNames(names)) return;
    setChildren(
      grid,
      rows
        .getEntries()
        .slice(0, MAX_VISIBLE_ROWS)
        .map(([, field]) => field.element),
    );
  }
  const getValue = () =>
    Object.fromEntries(rows.getEntries().map(([name, field]) => [name, field.getValue()]));
  const element = createDisclosure(
    FIELDS["task.units"].label,
    Object.keys(initialUnits).length > 0,
    createHint(
      "Such as m/s, or 1 for none. They restrict the formula search and give the constants their units. A blank one is read from a header such as u (m/s).",
    ),
    grid,
  );
  return { element, setColumns, getValue };
}
