// A run's page: its loss while it trains, and then its model.

import { fetchJson, postJson } from "../api.js";
import { createSegmentedControl } from "../components/controls.js";
import { createAction, createDeleteButton } from "../components/forms.js";
import {
  createAlert,
  createBadge,
  createEmptyState,
  createHeading,
  createLink,
  createNotices,
  createStack,
  createToolbar,
} from "../components/layout.js";
import { isActive } from "../components/list.js";
import { createAsyncContent, loadInto, pollUpdates } from "../components/loading.js";
import { createLossCard } from "../components/loss-card.js";
import { createDatasetLink } from "../components/related.js";
import { h, setChildren, updateChildren } from "../dom.js";
import { streamRunEvents } from "../events.js";
import { formatArchitecture, formatLocalTime, formatQuantity } from "../format.js";
import { renderModelView } from "../model/view.js";
import { formatTaskTitle, getTaskKind } from "../task-kinds.js";

const FOLD_POLL_MILLISECONDS = 1000;

export async function renderRunPage({ id, signal }) {
  let run = await fetchJson(`runs/${id}`, { signal });
  const datasetLink = await createDatasetLink(run);
  const title = run.name ?? formatTaskTitle(run.spec.task);
  const status = h("span", { role: "status" });
  const cancelButton = createAction("Cancel run", () => postJson(`runs/${id}/cancel`));
  const resultContainer = createStack();
  const lossCard = createLossCard(run, signal);

  function showRun() {
    setChildren(status, createBadge(run.status));
    // A fold is canceled and deleted with its parent.
    cancelButton.hidden = !isActive(run) || Boolean(run.parent_run_id);
    lossCard.setRun(run);
    if (!isActive(run)) updateChildren(resultContainer, renderResult(run, signal));
  }

  async function followEvents() {
    for await (const [type, data] of streamRunEvents(id, signal)) {
      if (type === "offline") setChildren(status, createBadge("reconnecting"));
      else if (type === "step") lossCard.addStep(data);
      else if (isActive(run)) {
        run = data;
        showRun();
      } else setChildren(status, createBadge(run.status));
    }
  }

  showRun();
  const details = [
    status,
    datasetLink,
    run.spec.network?.layers.length > 0 && formatArchitecture(run.spec.network),
    `Seed ${run.spec.seed}`,
    run.parent_model_id && createLink(`models/${run.parent_model_id}`, "Parent model"),
    run.comparison_id && createLink(`comparisons/${run.comparison_id}`, "Part of a comparison"),
    run.parent_run_id
      ? createLink(`runs/${run.parent_run_id}`, `Fold ${run.fold + 1} of a run`)
      : run.spec.split.folds && createFoldsLink(run, signal),
    formatLocalTime(run.created_at),
  ];
  const setupPath = run.dataset_id
    ? `datasets/${run.dataset_id}`
    : getTaskKind(run.spec.task).setupPath;
  const actions = [
    cancelButton,
    setupPath &&
      h("a", { class: "button", href: `#/${setupPath}?from_run=${id}` }, "Set up another run"),
    // The server refuses to delete a run while its comparison exists.
    !run.comparison_id &&
      !run.parent_run_id &&
      createDeleteButton("runs", id, title, "Its models are kept."),
  ];
  return [
    createHeading(title, { details, actions }),
    createAsyncContent(followEvents, { placeholder: null, signal }),
    resultContainer,
    lossCard.element,
  ];
}

/** A link to the run's folds, which counts those that are done. */
function createFoldsLink({ id, spec }, signal) {
  const { folds: foldCount } = spec.split;
  const link = createLink(`runs?parent_run_id=${id}`, `${foldCount} folds`);
  async function updateCount() {
    const { data: folds } = await fetchJson("runs", {
      query: { parent_run_id: id, limit: foldCount },
      signal,
    });
    const doneCount = folds.filter((fold) => fold.status === "succeeded").length;
    setChildren(link, `${doneCount} of ${foldCount} folds done`);
    return folds.some(isActive);
  }
  // The run's status already reports a lost connection, so these alerts are not shown.
  pollUpdates(updateCount, { interval: FOLD_POLL_MILLISECONDS, alertContainer: h("div"), signal });
  return link;
}

function renderResult(run, signal) {
  if (run.error) return createAlert(new Error(run.error.detail));
  const recommendedId = run.model_id ?? run.network_model_id ?? run.formula_model_id;
  if (!recommendedId) {
    const title =
      run.status === "canceled"
        ? `Canceled after ${formatQuantity(run.step, "step")}`
        : run.parent_run_id
          ? "A fold keeps only its scores"
          : "Its model was deleted";
    return h("div", { class: "card" }, createEmptyState(title));
  }
  // Someone who typed an equation wants to see its fit first, even if the network scores better.
  const hasTypedFormula = Object.keys(run.spec.formula.expressions ?? {}).length > 0;
  const initialId = (hasTypedFormula && run.formula_model_id) || recommendedId;
  const container = createStack();
  const fetchModel = (id) => id && fetchJson(`models/${id}`, { signal });
  async function renderModel(id) {
    const [model, network] = await Promise.all([id, run.network_model_id].map(fetchModel));
    return renderModelView(model, signal, network ?? model);
  }
  const showModel = (id) => loadInto(container, () => renderModel(id), { signal });
  showModel(initialId);
  return [createModelSwitch(run, initialId, showModel), container];
}

function createModelSwitch(run, initialId, onChange) {
  const { formula_model_id: formulaId, network_model_id: networkId } = run;
  if (!formulaId)
    return run.spec.formula && createNotices(["No formula fits well, so the model is a network."]);
  if (!networkId) return null;
  const isTyped = Object.keys(run.spec.formula.expressions ?? {}).length > 0;
  const advice =
    run.model_id === formulaId
      ? "Use the formula: it does as well as the network on held-out rows."
      : "The network does better than the formula on held-out rows.";
  const options = { [formulaId]: "Formula", [networkId]: "Network" };
  return createToolbar(
    createSegmentedControl("Model", options, initialId, onChange),
    // A typed formula is the run's model whatever the network scores.
    h("small", {}, isTyped ? "Compare your formula's scores with the network's." : advice),
  );
}
