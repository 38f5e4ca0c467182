// The editor for an ODE task.

import {
  createCheckboxGroup,
  createField,
  createFieldGrid,
  createFields,
} from "../components/controls.js";
import { createDisclosure, createHint, createStack } from "../components/layout.js";
import { createRecordList } from "../components/record-list.js";
import { FIELDS } from "../fields.js";
import { getOutputNames } from "../task-kinds.js";
import { createWideGrid, getColumnNames } from "./columns.js";
import { createKnownTermsEditor } from "./equations.js";
import { createInitialValuesEditor } from "./initial-values.js";
import { inferOdeTask } from "./ode-defaults.js";

function createEventsEditor(columnNames, initialEvents = []) {
  const fields = {
    column: { label: "Column", options: columnNames },
    state: { label: "State", options: [] },
    kind: FIELDS["event.kind"],
    factor: { label: "Factor", type: "text", isCode: true, placeholder: "1" },
  };
  const createDefault = () => ({
    column: columnNames.find((name) => /dose|amount|^amt$/i.test(name)),
  });
  const list = createRecordList(
    { path: "task.events", noun: "event", fields, createDefault },
    initialEvents,
  );
  const element = createDisclosure(
    FIELDS["task.events"].label,
    initialEvents.length > 0,
    createHint(
      "At its row's time, a cell is added to the state (bolus) or replaces it (reset). With known terms alone, a factor such as 1/V is fitted.",
    ),
    list.element,
  );
  return { ...list, element };
}

export function createOdeTaskEditor(
  { columns, sampleRows },
  initial = inferOdeTask(columns, sampleRows).task,
) {
  const numericNames = getColumnNames(columns, "number");
  const settings = createFields(
    "task.",
    ["time", "series", "hidden_states", "interpolation", "time_dependent", "weight"],
    initial,
    {
      time: { options: getColumnNames(columns, "number", "datetime"), required: true },
      series: { options: getColumnNames(columns) },
      weight: { options: numericNames },
    },
  );
  const {
    time,
    series,
    hidden_states: hiddenStates,
    interpolation,
    time_dependent: timeDependent,
    weight,
  } = settings.fields;
  const createRoleGroup = (role, isChecked = (name) => initial[role].includes(name)) =>
    createCheckboxGroup(FIELDS[`task.${role}`], numericNames, isChecked);
  // A column that loses another role becomes a state.
  const statesOrOtherRoles = [
    ...initial.states,
    ...initial.controls,
    ...initial.constants,
    initial.time,
    initial.series,
    ...Object.values(initial.sigma ?? {}),
    ...(initial.events ?? []).map((event) => event.column),
  ];
  const states = createRoleGroup("states", (name) => statesOrOtherRoles.includes(name));
  const [controls, constants] = ["controls", "constants"].map((role) => createRoleGroup(role));
  const knownTerms = createKnownTermsEditor(initial);
  const initialValues = createInitialValuesEditor(numericNames, initial.initial);
  const events = createEventsEditor(numericNames, initial.events);
  const conserved = createField("task.conserved", initial.conserved);
  let sigmaNames = [];

  const getValue = () => ({
    kind: "ode",
    field: initial.field,
    ...settings.getValue(),
    states: states.getValue(),
    controls: controls.getValue(),
    constants: constants.getValue(),
    initial: initialValues.getValue(),
    events: events.getValue(),
    conserved: conserved.getValue(),
    ...knownTerms.getValue(),
  });
  function updateVisibility() {
    const eventColumns = events.getValue().map((event) => event.column);
    controls.setHidden([time.getValue(), series.getValue(), ...eventColumns]);
    constants.setHidden([time.getValue(), ...eventColumns, ...controls.getValue()]);
    states.setHidden([
      time.getValue(),
      series.getValue(),
      ...controls.getValue(),
      ...constants.getValue(),
      ...sigmaNames,
      ...eventColumns,
      ...Object.values(initialValues.getValue()),
      weight.getValue(),
    ]);
    interpolation.element.hidden = !controls.getValue().length;
    const stateNames = getOutputNames(getValue());
    initialValues.setStates(stateNames);
    events.setOptions("state", stateNames);
    knownTerms.setStates(stateNames, time.getValue(), series.getValue());
  }

  function setSigmaColumns(names) {
    sigmaNames = names;
    updateVisibility();
  }

  const hasOtherRoles =
    initial.controls.length > 0 ||
    initial.constants.length > 0 ||
    getOutputNames(initial).length > initial.states.length ||
    Boolean(initial.weight);
  const element = createStack(
    createWideGrid(time.element, series.element),
    states.element,
    createDisclosure(
      "Controls, constants and hidden states",
      hasOtherRoles,
      controls.element,
      constants.element,
      createFieldGrid(hiddenStates.element, weight.element, interpolation.element),
      timeDependent.element,
    ),
    knownTerms.element,
    initialValues.element,
    events.element,
    createDisclosure("Conservation", initial.conserved?.length > 0, conserved.element),
  );
  element.addEventListener("input", updateVisibility);
  updateVisibility();
  return {
    element,
    getValue,
    setSigmaColumns,
    findProblem: () => !states.getValue().length && "Choose at least one state.",
    showPreview: (preview) => knownTerms.setConstants(preview.task_constants),
  };
}
