// The editor for a regression or a classification.

import { createCheckbox, createCheckboxGroup, createField } from "../components/controls.js";
import { createDisclosure, createHint, createStack } from "../components/layout.js";
import { setChildren } from "../dom.js";
import { FIELDS } from "../fields.js";
import { getOutputNames } from "../task-kinds.js";
import { createWideGrid, getColumnNames } from "./columns.js";
import { inferSigmaColumns } from "./noise.js";
import { createUnitsEditor } from "./units.js";

const MAX_CLASSES = 100;

export function createTableTaskEditor({ columns, rows: rowCount }, initial = {}) {
  const [names, numericNames] = [getColumnNames(columns), getColumnNames(columns, "number")];
  let sigmaNames = Object.values(inferSigmaColumns(columns));
  const usableColumns = columns.filter(
    (column) =>
      column.missing < rowCount / 2 && column.distinct !== 1 && !sigmaNames.includes(column.name),
  );
  const initialTargets = initial.kind
    ? getOutputNames(initial)
    : getColumnNames(usableColumns, "number", "category").slice(-1);
  const target = createField("task.targets", initialTargets[0], {
    options: getColumnNames(columns, "number", "category"),
    required: true,
  });
  const weight = createField("task.weight", initial.weight, { options: numericNames });
  const classCheckbox = createCheckbox(
    "Its numbers stand for classes",
    initial.kind === "classification",
  );
  const extraTargets = createCheckboxGroup({ label: "Further targets" }, numericNames, (name) =>
    initialTargets.slice(1).includes(name),
  );
  // A stored run lists its inputs, whereas a draft lists the excluded columns.
  const usedNames =
    initial.inputs &&
    new Set([
      ...initial.inputs,
      ...initialTargets,
      ...Object.keys(initial.skipped ?? {}),
      ...Object.values(initial.sigma ?? {}),
    ]);
  const isInput = (name) => usedNames?.has(name) ?? !initial.exclude?.includes(name);
  const inputs = createCheckboxGroup(FIELDS["task.inputs"], names, isInput);
  const units = createUnitsEditor(initial.units);
  const skippedHint = createHint();
  const getTargetColumn = () => columns.find((column) => column.name === target.getValue()) ?? {};
  const isClassification = () =>
    getTargetColumn().type === "category" ||
    (classCheckbox.getValue() && !classCheckbox.element.hidden);
  const getTargets = () => [
    target.getValue(),
    ...(isClassification() ? [] : extraTargets.getValue()),
  ];
  let unusedNames = [];

  function updateVisibility() {
    const { type, distinct } = getTargetColumn();
    classCheckbox.element.hidden = type !== "number" || !distinct || distinct > MAX_CLASSES;
    extraTargets.element.hidden = isClassification();
    extraTargets.setHidden([target.getValue(), weight.getValue()]);
    inputs.setHidden([...getTargets(), weight.getValue(), ...sigmaNames, ...unusedNames]);
    units.element.hidden = isClassification();
    const readNames = new Set([...inputs.getValue(), ...getTargets()]);
    units.setColumns(numericNames.filter((name) => readNames.has(name)));
  }
  function getValue() {
    const shared = { exclude: inputs.getUnchecked(), weight: weight.getValue() };
    if (isClassification()) return { kind: "classification", target: target.getValue(), ...shared };
    return { kind: "regression", targets: getTargets(), units: units.getValue(), ...shared };
  }
  function setSigmaColumns(columnNames) {
    sigmaNames = columnNames;
    updateVisibility();
  }
  function showPreview({ task }) {
    // Skipped columns, and those that the split reads, cannot be inputs.
    const eligibleNames = new Set([
      ...task.inputs,
      ...task.exclude,
      ...getOutputNames(task),
      task.weight,
    ]);
    unusedNames = names.filter((name) => !eligibleNames.has(name));
    setChildren(
      skippedHint,
      Object.entries(task.skipped).map(([name, reason]) => `“${name}” is left out: it ${reason}. `),
    );
    updateVisibility();
  }

  const element = createStack(
    createWideGrid(target.element),
    classCheckbox.element,
    inputs.element,
    skippedHint,
    createDisclosure(
      "Further targets and row weights",
      initialTargets.length > 1 || Boolean(initial.weight),
      extraTargets.element,
      createWideGrid(weight.element),
    ),
    units.element,
  );
  element.addEventListener("input", updateVisibility);
  updateVisibility();
  return { element, getValue, setSigmaColumns, showPreview };
}
