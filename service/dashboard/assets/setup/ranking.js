// The editor for a comparison's `equations`: typed candidates, ranked on the same data.

import { createField } from "../components/controls.js";
import { createButton } from "../components/forms.js";
import { createHint, createStack, createToolbar } from "../components/layout.js";
import { dispatchInput, h, setChildren } from "../dom.js";
import { getOutputNames, getTaskKind } from "../task-kinds.js";
import { createWideGrid } from "./columns.js";
import { createConstantsEditor } from "./constants.js";
import { createExpressionsEditor, SYNTAX_HINT } from "./equations.js";
import { fetchPreview } from "./preview.js";

const DEFAULT_CANDIDATES = [[], []];

const formatDefaultLabel = (expressions = {}) => Object.values(expressions).join("; ");

/** `initial` maps each label to its candidate. */
export function createRankingEditor(initial) {
  const list = h("div", { class: "stack layers" });
  const addButton = createButton("Add an equation", addCandidate);
  const candidates = (initial ? Object.entries(initial) : DEFAULT_CANDIDATES).map(
    ([label, candidate]) => createCandidateEditor(label, candidate, removeCandidate),
  );

  function renderCandidates() {
    candidates.forEach((candidate, index) => candidate.setIndex(index));
    setChildren(
      list,
      candidates.map((candidate) => candidate.element),
    );
    dispatchInput(list);
  }
  function addCandidate() {
    candidates.push(createCandidateEditor(undefined, undefined, removeCandidate));
    renderCandidates();
    candidates.at(-1).element.querySelector("input").focus();
  }
  function removeCandidate(candidate) {
    candidates.splice(candidates.indexOf(candidate), 1);
    renderCandidates();
    addButton.focus();
  }
  const listEntries = () =>
    candidates.filter((each) => !each.isBlank()).map((each) => each.getEntry());
  function findProblem() {
    const labels = listEntries().map(([label]) => label);
    if (!labels.length) return "Type the equations to rank.";
    return new Set(labels).size < labels.length && "Give each equation its own label.";
  }

  renderCandidates();
  return {
    element: createStack(
      createHint(`Each equation is fitted, and they are ranked by AICc. ${SYNTAX_HINT}`),
      list,
      createToolbar(addButton),
    ),
    setTask: (task) => candidates.forEach((candidate) => candidate.setTask(task)),
    preview: (request, signal) =>
      Promise.all(candidates.map((each) => each.preview(request, signal))),
    findProblem,
    getValue: () => ({ equations: Object.fromEntries(listEntries()) }),
  };
}

function createCandidateEditor(initialLabel, initial = {}, onRemove) {
  const title = h("b");
  const isDefaultLabel = initialLabel === formatDefaultLabel(initial.expressions);
  const label = createField("candidate.label", isDefaultLabel ? undefined : initialLabel, {
    label: "Label",
    type: "text",
    placeholder: "The equation's text",
  });
  const hiddenStates = createField("task.hidden_states", initial.hidden_states, {
    label: "Its hidden states",
    placeholder: "As in the task",
    help: null,
    parse: null,
  });
  const expressions = createExpressionsEditor("candidate.expressions", initial.expressions);
  const constants = createConstantsEditor("candidate", initial);
  const removeButton = createButton("Remove", () => onRemove(editor), { class: "quiet" });
  const element = h(
    "div",
    { class: "layer", role: "group" },
    createToolbar(title, removeButton),
    createWideGrid(label.element, hiddenStates.element),
    expressions.element,
    constants.element,
  );
  const getOverrides = () =>
    !hiddenStates.element.hidden &&
    hiddenStates.getValue() && { hidden_states: hiddenStates.getValue() };
  const isBlank = () => !Object.keys(expressions.getValue()).length;
  let previewedJson;

  function setTask(task) {
    hiddenStates.element.hidden = !Object.hasOwn(task, "hidden_states");
    expressions.setOutputs(getOutputNames({ ...task, ...getOverrides() }), task.time);
    constants.setHasPerSeries(Boolean(task.series));
  }
  async function preview({ task, ...request }, signal) {
    const run = {
      ...request,
      ...getTaskKind(task).buildTypedRun({ ...task, ...getOverrides() }, expressions.getValue()),
    };
    if (isBlank() || JSON.stringify(run) === previewedJson) return;
    const reply = await fetchPreview(run, signal).catch((error) => {
      if (error.status === 422) error.message = `${title.textContent}: ${error.message}`;
      throw error;
    });
    previewedJson = JSON.stringify(run);
    constants.setNames([...reply.task_constants, ...reply.formula_constants]);
  }
  function getEntry() {
    const texts = expressions.getValue();
    const name = label.getValue() ?? formatDefaultLabel(texts);
    return [name, { expressions: texts, ...constants.getValue(), ...getOverrides() }];
  }
  const setIndex = (index) => (title.textContent = element.ariaLabel = `Equation ${index + 1}`);

  const editor = { element, isBlank, setIndex, setTask, preview, getEntry };
  return editor;
}
