// An editable list of records, such as events, with one table row of inputs for each.

import { dispatchInput, h, setChildren } from "../dom.js";
import { createField, setSelectOptions } from "./controls.js";
import { createButton } from "./forms.js";
import { createStack, createTable, createToolbar } from "./layout.js";

/**
 * `fields` maps each key of a record to its definition, as in `FIELDS`. `path` is the list's path in
 * the request, `noun` names one record, and `createDefault()` returns an added record.
 */
export function createRecordList({ path, noun, fields, createDefault = () => ({}) }, records = []) {
  const definitions = { ...fields };
  const tableContainer = h("div", { class: "records" });
  const addButton = createButton(`Add ${/^[aeiou]/.test(noun) ? "an" : "a"} ${noun}`, addRow);
  const element = createStack(tableContainer, createToolbar(addButton));
  let rows = [];

  const createRow = (record) =>
    Object.fromEntries(
      Object.entries(definitions).map(([key, field]) => [
        key,
        createField(`${path}.${key}`, record[key], field),
      ]),
    );
  function renderInput(row, key) {
    const [{ input }, index] = [row[key], rows.indexOf(row)];
    input.name = `${path}.${index}.${key}`;
    input.ariaLabel = input.dataset.label = `${definitions[key].label} (${noun} ${index + 1})`;
    return input;
  }
  const renderRemoveButton = (row) =>
    createButton("Remove", () => removeRow(row), {
      class: "quiet",
      "aria-label": `Remove ${noun} ${rows.indexOf(row) + 1}`,
    });
  function renderTable() {
    const columns = Object.entries(definitions).map(([key, { label, className }]) => ({
      title: label,
      className,
      renderCell: (row) => renderInput(row, key),
    }));
    columns.push({ title: "", className: "row-action", renderCell: renderRemoveButton });
    setChildren(
      tableContainer,
      rows.length > 0 && createTable(`Each ${noun}`, columns, rows, { stacked: true }),
    );
  }
  function addRow() {
    rows.push(createRow(createDefault()));
    renderTable();
    Object.values(rows.at(-1))[0].input.focus();
    dispatchInput(element);
  }
  function removeRow(row) {
    rows.splice(rows.indexOf(row), 1);
    renderTable();
    addButton.focus();
    dispatchInput(element);
  }
  function setValue(newRecords) {
    rows = newRecords.map(createRow);
    renderTable();
  }
  /** Replaces the options of the select `key` in every row. */
  function setOptions(key, options) {
    definitions[key] = { ...definitions[key], options };
    for (const row of rows) setSelectOptions(row[key].input, options);
  }
  const readRow = (row) =>
    Object.fromEntries(Object.entries(row).map(([key, field]) => [key, field.getValue()]));

  setValue(records);
  return { element, setValue, setOptions, getValue: () => rows.map(readRow) };
}
