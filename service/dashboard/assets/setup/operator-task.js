// The editor for an operator task, whose columns' roles are proposed from the first rows.

import {
  createCheckboxGroup,
  createField,
  createFieldGrid,
  createFields,
} from "../components/controls.js";
import { createDisclosure, createHint, createStack } from "../components/layout.js";
import { FIELDS } from "../fields.js";
import { createWideGrid, getColumnNames } from "./columns.js";

const MAX_COORDINATES = 2;
/** A column has the first of these roles that is checked. */
const ROLES = {
  coordinates: FIELDS["task.coordinates"],
  targets: { label: "Targets", help: "The output functions." },
  functions: FIELDS["task.functions"],
  inputs: { label: "Parameters", help: "Inputs with one value for each sample." },
};

function inferOperatorTask(columns, rows) {
  const sample = (columns.find(({ name }) => /sample|^(id|case|run)$/i.test(name)) ?? columns[0])
    .name;
  const names = getColumnNames(columns, "number").filter((name) => name !== sample);
  const targets = names.splice(-1);
  const samples = [...Map.groupBy(rows, (row) => row[sample]).values()];
  const countValues = (sampleRows, name) =>
    new Set(sampleRows.flatMap((row) => row[name] ?? [])).size;
  const { varying = [], inputs = [] } = Object.groupBy(names, (name) =>
    samples.some((sampleRows) => countValues(sampleRows, name) > 1) ? "varying" : "inputs",
  );
  const named = varying.filter((name) => /^(x|y|z|t|time)(\d|\W|$)/i.test(name));
  const coordinates = named.length ? named.slice(0, MAX_COORDINATES) : varying.slice(0, 1);
  return {
    sample,
    coordinates,
    targets,
    functions: varying.filter((name) => !coordinates.includes(name)),
    inputs,
  };
}

export function createOperatorTaskEditor(
  { columns, sampleRows },
  initial = inferOperatorTask(columns, sampleRows),
) {
  const sample = createField("task.sample", initial.sample, { options: getColumnNames(columns) });
  const groups = Object.entries(ROLES).map(([role, field]) => [
    role,
    createCheckboxGroup(field, getColumnNames(columns, "number"), (name) =>
      initial[role].includes(name),
    ),
  ]);
  const components = createFields("task.", ["input_components", "output_components"], initial);
  const augment = createField("task.augment", initial.augment ?? true);

  function updateVisibility() {
    const usedNames = [sample.getValue()];
    for (const [, group] of groups) {
      group.setHidden(usedNames);
      usedNames.push(...group.getValue());
    }
  }
  const getValue = () => ({
    kind: "operator",
    sample: sample.getValue(),
    ...Object.fromEntries(groups.map(([role, group]) => [role, group.getValue()])),
    ...components.getValue(),
    augment: augment.getValue(),
    trunk: initial.trunk,
  });

  const element = createStack(
    createHint(
      "Maps input functions to output functions. The file has one row for each sample and point.",
    ),
    createWideGrid(sample.element),
    groups.map(([, group]) => group.element),
    createDisclosure(
      "Components and symmetries",
      false,
      createFieldGrid(components.elements),
      augment.element,
    ),
  );
  element.addEventListener("input", updateVisibility);
  updateVisibility();
  return { element, getValue };
}
