// Editors for typed expressions.

import {
  CODE_ATTRIBUTES,
  createCheckbox,
  createFieldGrid,
  createFields,
  labelControl,
} from "../components/controls.js";
import { createDisclosure, createHint, createStack } from "../components/layout.js";
import { h, setChildren } from "../dom.js";
import { FIELDS } from "../fields.js";
import { createConstantsEditor } from "./constants.js";
import { createKeyedRows, getOwn, MAX_VISIBLE_ROWS } from "./keyed-rows.js";

export const SYNTAX_HINT =
  "Use + - * / ^ and functions such as exp, log and sin. Put a column name with spaces between backticks. Any other name is a constant to fit.";

/** One text input for each output. `createExtra(name)` may add a control beside each. */
export function createExpressionsEditor(path, initialTexts, createExtra) {
  const element = createStack();
  const rows = createKeyedRows((name) => {
    const value = getOwn(initialTexts, name);
    const input = h("input", { name: `${path}.${name}`, value, ...CODE_ATTRIBUTES });
    return { input, extra: createExtra?.(name) };
  });
  function setOutputs(names, timeName) {
    const hasChanged = rows.setNames(names);
    const getLabel = (name) => (timeName ? `d(${name})/dt =` : `${name} =`);
    if (!hasChanged && element.dataset.time === timeName) return;
    if (timeName) element.dataset.time = timeName;
    else delete element.dataset.time;
    const createRow = ([name, { input, extra }]) => {
      input.dataset.label = getLabel(name);
      return h(
        "div",
        { class: "expression-row" },
        labelControl(getLabel(name), input),
        extra?.element,
      );
    };
    setChildren(
      element,
      rows.getEntries().slice(0, MAX_VISIBLE_ROWS).map(createRow),
      names.length > MAX_VISIBLE_ROWS &&
        createHint(`The first ${MAX_VISIBLE_ROWS} of ${names.length}.`),
    );
  }
  const getValue = () =>
    Object.fromEntries(
      rows
        .getEntries()
        .map(([name, row]) => [name, row.input.value.trim()])
        .filter(([, text]) => text),
    );
  return { element, setOutputs, getValue, getEntries: rows.getEntries };
}

/** The known part of each state's rate, and whether the network adds a term to it. */
export function createKnownTermsEditor(task) {
  const createLearnedCheckbox = (name) => {
    const checkbox = createCheckbox(
      FIELDS["task.learned"].label,
      task.learned?.includes(name) ?? true,
    );
    checkbox.input.ariaLabel = `${FIELDS["task.learned"].label} to ${name}`;
    return checkbox;
  };
  const expressions = createExpressionsEditor("task.known", task.known, createLearnedCheckbox);
  const constants = createConstantsEditor("task", task);
  function getValue() {
    const entries = expressions.getEntries();
    const learned = entries.filter(([, row]) => row.extra.getValue()).map(([name]) => name);
    return {
      known: expressions.getValue(),
      learned: learned.length < entries.length ? learned : undefined,
      ...constants.getValue(),
    };
  }
  function setStates(names, timeName, seriesName) {
    expressions.setOutputs(names, timeName);
    constants.setHasPerSeries(Boolean(seriesName) && getValue().learned?.length === 0);
  }
  const isOpen = Object.keys(task.known ?? {}).length > 0;
  return {
    element: createDisclosure(
      FIELDS["task.known"].label,
      isOpen,
      createHint(SYNTAX_HINT),
      expressions.element,
      constants.element,
    ),
    setStates,
    setConstants: constants.setNames,
    getValue,
  };
}

/** The request's `formula`: whether to search for one, its limits, and typed equations. */
export function createFormulaEditor(initial = true) {
  const searchCheckbox = createCheckbox("Also look for a formula", Boolean(initial));
  const expressions = createExpressionsEditor("formula.expressions", initial.expressions);
  const constants = createConstantsEditor("formula", initial);
  const limits = createFields("formula.", ["max_size", "max_seconds"], initial);
  const isOpen = Object.keys(initial.expressions ?? {}).length > 0;
  function getValue() {
    const typed = expressions.getValue();
    if (!searchCheckbox.getValue() && !Object.keys(typed).length) return false;
    return {
      functions: initial.functions,
      ...limits.getValue(),
      expressions: typed,
      ...constants.getValue(),
    };
  }
  const disclosure = createDisclosure(
    FIELDS["formula.expressions"].label,
    isOpen,
    createHint(`${SYNTAX_HINT} A blank equation is searched for.`),
    expressions.element,
    constants.element,
  );
  return {
    element: createStack(searchCheckbox.element, disclosure),
    limitsElement: createFieldGrid(limits.elements),
    setOutputs: expressions.setOutputs,
    setConstants: constants.setNames,
    getValue,
  };
}
