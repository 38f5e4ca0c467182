// The form that starts a run or a comparison. The server validates it while it is edited.
//
// Its state is the body of the request. That body is saved as the dataset's draft, from which the
// form is rebuilt after a reload or Back.

import { fetchJson, postJson } from "../api.js";
import { createSegmentedControl } from "../components/controls.js";
import { createButton, createForm } from "../components/forms.js";
import { createStack } from "../components/layout.js";
import { setChildren, updateChildren } from "../dom.js";
import { loadDraft, saveDraft } from "../session.js";
import { getOutputNames, getTaskKind } from "../task-kinds.js";
import { createFormulaEditor } from "./equations.js";
import { createModelSection } from "./model-section.js";
import { createNoiseEditor } from "./noise.js";
import { inferOdeTask } from "./ode-defaults.js";
import { createOdeTaskEditor } from "./ode-task.js";
import { createOperatorTaskEditor } from "./operator-task.js";
import { createPdeTaskEditor } from "./pde-task.js";
import { fetchPreview } from "./preview.js";
import { createTableTaskEditor } from "./table-task.js";
import { createBudgetEditor, createSplitEditor } from "./training.js";

const PREVIEW_DEBOUNCE_MILLISECONDS = 200;
/**
 * `create(dataset, initialTask)` returns `{ element, getValue }`. It may add `showPreview(reply)`,
 * `setSigmaColumns(names)`, and `findProblem()`, whose message replaces a request to the server.
 */
const TASK_EDITORS = {
  table: { label: "Predict a column", create: createTableTaskEditor },
  ode: { label: "Learn dynamics", create: createOdeTaskEditor },
  operator: { label: "Learn an operator", create: createOperatorTaskEditor },
  pde: { label: "Fit a PDE", create: createPdeTaskEditor },
};
const NO_DATASET = { columns: [] };

const getDraftName = (datasetId) => `setup/${datasetId ?? "pde"}`;

/** With `?from_run=ID`, makes that run's settings the draft of the current page's form. */
export async function restoreRunSettings(query, signal) {
  if (!query.has("from_run")) return;
  const run = await fetchJson(`runs/${encodeURIComponent(query.get("from_run"))}`, { signal });
  saveDraft(getDraftName(run.dataset_id), { ...run.spec, name: run.name });
  // A reload or Back must show the user's later changes, not the run's settings again.
  history.replaceState(null, "", location.hash.split("?")[0]);
}

/** `dataset.sampleRows` are its first rows, from which the columns' roles are inferred. */
export function createSetupForm(signal, dataset = NO_DATASET) {
  const container = createStack();
  function reset() {
    saveDraft(getDraftName(dataset.id), null);
    updateChildren(container, renderForm(dataset, {}, reset, signal));
  }
  const draft = loadDraft(getDraftName(dataset.id)) ?? {};
  return setChildren(container, renderForm(dataset, draft, reset, signal));
}

function selectInitialEditor(dataset, draft) {
  if (draft.task) return getTaskKind(draft.task).editor;
  if (!dataset.id) return "pde";
  return inferOdeTask(dataset.columns, dataset.sampleRows).isLikely ? "ode" : "table";
}

/** A switch between the task editors. Each is created when it is first selected. */
function createTaskSection(dataset, draft) {
  const initialName = selectInitialEditor(dataset, draft);
  const [editors, container] = [{}, createStack()];
  let current;
  function selectEditor(name) {
    current = editors[name] ??= TASK_EDITORS[name].create(
      dataset,
      name === initialName ? draft.task : undefined,
    );
    setChildren(container, current.element);
  }
  selectEditor(initialName);
  const labels = Object.fromEntries(
    Object.entries(TASK_EDITORS).map(([name, { label }]) => [name, label]),
  );
  const editorSwitch =
    dataset.id && createSegmentedControl("Task", labels, initialName, selectEditor);
  return { elements: [editorSwitch, container], getEditor: () => current };
}

function renderForm(dataset, draft, onReset, signal) {
  const { elements: taskElements, getEditor } = createTaskSection(dataset, draft);
  const model = createModelSection(draft);
  const formula = createFormulaEditor(draft.formula);
  const noise = createNoiseEditor(dataset.columns, draft);
  const split = createSplitEditor(dataset, draft);
  const budget = createBudgetEditor(draft, formula.limitsElement);
  const columnNames = new Set(dataset.columns.map((column) => column.name));
  let previewTimer;
  let previewRequest = new AbortController();

  function updateNoiseOutputs() {
    const task = getEditor().getValue();
    const { hasNoise, listMeasured } = getTaskKind(task);
    noise.setOutputs(hasNoise ? listMeasured(task).filter((name) => columnNames.has(name)) : []);
  }
  function updateVisibility() {
    // A column of standard deviations is no state, so choosing one can change the outputs.
    updateNoiseOutputs();
    getEditor().setSigmaColumns?.(Object.values(noise.getValue().sigma));
    updateNoiseOutputs();
    const task = getEditor().getValue();
    const kind = getTaskKind(task);
    model.setTask(task);
    noise.element.hidden = !kind.hasNoise || !dataset.id;
    split.element.hidden = !kind.hasSplit;
    split.setHasNetwork(model.hasNetwork());
    formula.element.hidden = formula.limitsElement.hidden = !(
      kind.buildTypedRun && model.isOneNetwork()
    );
    formula.setOutputs(getOutputNames(task), task.time);
  }
  const readIfVisible = (editor, read = editor.getValue) =>
    editor.element.hidden ? undefined : read();
  function buildRequest() {
    const { training, ...general } = budget.getValue();
    return {
      dataset_id: dataset.id,
      task: { ...getEditor().getValue(), ...readIfVisible(noise) },
      ...model.getValue(),
      formula: readIfVisible(formula),
      split: readIfVisible(split),
      training: {
        ...training,
        polish: readIfVisible(split, split.getPolish),
        loss: readIfVisible(noise, noise.getLoss),
      },
      ...general,
    };
  }

  async function preview() {
    clearTimeout(previewTimer);
    previewRequest.abort();
    previewRequest = new AbortController();
    const previewSignal = AbortSignal.any([signal, previewRequest.signal]);
    const problem = getEditor().findProblem?.() || model.findProblem();
    if (problem) throw new Error(problem);
    const request = buildRequest();
    if (request.equations) return model.previewEquations(request, previewSignal);
    const reply = await fetchPreview(request, previewSignal).catch((error) => {
      if (error.name !== "AbortError") model.showCount(null);
      throw error;
    });
    getEditor().showPreview?.(reply);
    formula.setConstants(reply.formula_constants);
    model.showCount(reply.count);
  }
  const previewAndReport = () =>
    preview().catch((error) => error.name === "AbortError" || form.showError(error));

  async function onSubmit() {
    await preview();
    const request = buildRequest();
    saveDraft(getDraftName(dataset.id), request);
    const collection = request.lineup || request.equations ? "comparisons" : "runs";
    const job = await postJson(collection, request);
    if (!signal.aborted) location.hash = `#/${collection}/${job.id}`;
  }

  const form = createForm(
    {
      submitLabel: dataset.id ? "Train" : "Solve",
      onSubmit,
      secondaryActions: createButton("Reset the form", onReset, { class: "quiet" }),
    },
    taskElements,
    [model, formula, noise, split, budget].map((section) => section.element),
  );
  form.element.addEventListener("input", () => {
    updateVisibility();
    saveDraft(getDraftName(dataset.id), buildRequest());
    previewRequest.abort();
    clearTimeout(previewTimer);
    previewTimer = setTimeout(previewAndReport, PREVIEW_DEBOUNCE_MILLISECONDS);
  });
  updateVisibility();
  previewAndReport();
  return form.element;
}
