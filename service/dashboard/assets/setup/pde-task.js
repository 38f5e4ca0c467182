// The editor for a PDE task. With a dataset, the equations' constants are fitted to it.

import { createField, createFields, createFieldset } from "../components/controls.js";
import { createStack } from "../components/layout.js";
import { createRecordList } from "../components/record-list.js";
import { FIELDS } from "../fields.js";
import { createWideGrid } from "./columns.js";
import { createConstantsEditor } from "./constants.js";

const MAX_COORDINATES = 4;
const ASSIGNMENT = /\s*([^=]+?)\s*=\s*([^,=]+?)\s*(?:,|$)/gy;
const HEAT_EQUATION = {
  domain: { t: [0, 1], x: [0, 1] },
  fields: ["u"],
  equations: ["diff(u, t) = 0.1*diff(u, x, 2)"],
  conditions: [
    { at: { t: 0 }, equation: "u = sin(pi*x)" },
    { at: { x: 0 }, equation: "u = 0" },
    { at: { x: 1 }, equation: "u = 0" },
  ],
};
const COORDINATE_FIELDS = {
  name: { label: "Name", type: "text", required: true },
  lower: { label: "From", type: "number", required: true },
  upper: { label: "To", type: "number", required: true },
  boundary: { label: "Ends", options: { bounded: "Bounded", periodic: "Periodic" } },
};
const CONDITION_FIELDS = {
  at: { label: "Where", type: "text", required: true, isCode: true, placeholder: "x = 0" },
  equation: {
    label: "Equation",
    type: "text",
    required: true,
    isCode: true,
    className: "wide",
    placeholder: "u = 0",
  },
};

/** Reads `t = 0, x = 1`. Returns null for any other text. */
export function parsePosition(text) {
  const matches = [...text.matchAll(ASSIGNMENT)];
  const entries = matches.map(([, name, value]) => [name, Number(value)]);
  const isComplete = matches.map(([match]) => match).join("") === text && entries.length > 0;
  const position = Object.fromEntries(entries);
  const isValid =
    entries.every(([, value]) => Number.isFinite(value)) &&
    Object.keys(position).length === entries.length;
  return isComplete && isValid ? position : null;
}

const formatPosition = (position) =>
  Object.entries(position ?? {})
    .map(([name, value]) => `${name} = ${value}`)
    .join(", ");

/** The last number column is the field, and the others are its coordinates. */
function inferPdeTask(columns) {
  const numeric = columns.filter(
    ({ type, minimum, maximum }) => type === "number" && minimum < maximum,
  );
  const coordinates = numeric.slice(0, -1).slice(0, MAX_COORDINATES);
  return {
    domain: Object.fromEntries(
      coordinates.map(({ name, minimum, maximum }) => [name, [minimum, maximum]]),
    ),
    fields: numeric.slice(-1).map((column) => column.name),
    conditions: [],
  };
}

export function createPdeTaskEditor(
  { id: datasetId, columns },
  initial = datasetId ? inferPdeTask(columns) : HEAT_EQUATION,
) {
  const coordinates = createRecordList(
    { path: "task.domain", noun: "coordinate", fields: COORDINATE_FIELDS },
    Object.entries(initial.domain).map(([name, [lower, upper]]) => ({
      name,
      lower,
      upper,
      boundary: initial.periodic?.includes(name) ? "periodic" : "bounded",
    })),
  );
  const settings = createFields("task.", ["fields", "tolerance"], initial);
  const equations = createField("task.equations", initial.equations, {
    placeholder: "diff(u, t) = k*diff(u, x, 2)",
    help: `One on each line. diff(u, x, 2) is a second derivative. Any other name is a constant${datasetId ? " to fit" : ""}.`,
  });
  const conditions = createRecordList(
    { path: "task.conditions", noun: "condition", fields: CONDITION_FIELDS },
    initial.conditions.map(({ at, equation }) => ({ at: formatPosition(at), equation })),
  );
  const constants = createConstantsEditor("task", initial, { isFixed: !datasetId });

  function getValue() {
    const rows = coordinates.getValue();
    return {
      kind: "pde",
      domain: Object.fromEntries(rows.map(({ name = "", lower, upper }) => [name, [lower, upper]])),
      periodic: rows.filter((row) => row.boundary === "periodic").map((row) => row.name),
      ...settings.getValue(),
      equations: equations.getValue(),
      conditions: conditions
        .getValue()
        .map(({ at = "", equation }) => ({ at: parsePosition(at), equation })),
      ...constants.getValue(),
    };
  }
  function findProblem() {
    const [task, rows] = [getValue(), coordinates.getValue()];
    if (rows.some((row) => Object.values(row).includes(undefined)))
      return "Give each coordinate a name and two limits.";
    if (Object.keys(task.domain).length < rows.length) return "Give each coordinate its own name.";
    if (!task.equations) return "Type an equation.";
    const index = task.conditions.findIndex(({ at, equation }) => !at || !equation);
    return (
      index >= 0 &&
      `Condition ${index + 1} needs an equation, and a position such as x = 0 or t = 0, x = 1.5.`
    );
  }

  const element = createStack(
    createFieldset(FIELDS["task.domain"].label, coordinates.element),
    createWideGrid(settings.elements),
    equations.element,
    createFieldset(FIELDS["task.conditions"].label, conditions.element),
    constants.element,
  );
  return {
    element,
    getValue,
    findProblem,
    showPreview: (preview) => constants.setNames(preview.task_constants),
  };
}
