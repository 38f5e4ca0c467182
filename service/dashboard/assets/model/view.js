// Everything about one model: scores, formula, plots, a form to use it, aliases and exports.

import { fetchJson } from "../api.js";
import { createSegmentedControl, createSelect } from "../components/controls.js";
import {
  createAlert,
  createCard,
  createColumns,
  createNotices,
  createProperties,
  createStack,
  createTable,
  defineNameColumn,
  defineNumericColumn,
} from "../components/layout.js";
import { loadInto } from "../components/loading.js";
import { createPlotCard } from "../components/plot.js";
import { h } from "../dom.js";
import { formatCount, formatDuration, formatNumber } from "../format.js";
import { createConstantsCard, createSeriesCard } from "./constants.js";
import { isEditable, renderNetworkEditor } from "./edits.js";
import { createExportCard } from "./export.js";
import { createFormulaCard, formatEquations } from "./formula.js";
import { getModelKind } from "./kinds.js";
import { createLikelihoodCard } from "./likelihood.js";
import { createFoldsCard, createScoringCard } from "./scores.js";

const MAX_RANKED_INPUTS = 10;

/** `networkModel` is the network that was trained beside a formula, if that is known. */
export async function renderModelView(model, signal, networkModel = model) {
  const kind = getModelKind(model);
  const [formula, dataset] = await Promise.all([
    !model.network && fetchJson(`models/${model.id}/formula`, { signal }),
    model.dataset_id && fetchJson(`datasets/${model.dataset_id}`, { signal }),
  ]);
  const failure = kind.describeFailure(model);
  const networkTitle =
    networkModel.network && (formula ? "The run's network" : kind.getNetworkTitle(model));
  const curveQuery = {};
  return [
    failure && createAlert(new Error(failure)),
    createProperties({ ...kind.listScores(model), ...listCosts(model) }, "scores"),
    formula ? createFormulaCard(model, formula) : kind.createSummaryCard(model),
    createConstantsCard(model, formula && formatEquations(model.task, formula.templates)),
    createSeriesCard(model),
    createNotices(model.notices.filter((notice) => notice !== failure)),
    kind.createCards({ model, dataset, signal, curveQuery }),
    networkTitle && createNetworkCard(networkTitle, networkModel, signal),
    createColumns(createImportanceCard(model), createLikelihoodCard(model)),
    createColumns(createFoldsCard(model), createScoringCard(model, signal)),
    createExportCard(model, kind.buildExample(model), curveQuery, signal),
  ];
}

const listCosts = ({ metrics, parameters, bytes }) => ({
  Parameters: formatCount(parameters),
  Size: `${formatNumber(bytes / 1000, 2)} kB`,
  "Trained in": formatDuration(metrics.seconds),
});

function createNetworkCard(title, model, signal) {
  const query = { member: 0 };
  function onchange({ target }) {
    query.member = target.value;
    plot.redraw();
  }
  const members = Array.from({ length: model.members }, (_, index) => [
    index,
    `Network ${index + 1} of ${model.members}`,
  ]);
  const memberSelect = createSelect(members, 0, {
    onchange,
    hidden: model.members === 1,
    "aria-label": "Member of the ensemble",
  });
  const editorContainer = createStack();
  function setMode(mode) {
    plot.container.hidden = mode === "edit";
    editorContainer.hidden = mode !== "edit";
    memberSelect.hidden = mode === "edit" || model.members === 1;
    if (!editorContainer.hasChildNodes())
      loadInto(editorContainer, () => renderNetworkEditor(model, signal), { signal });
  }
  const modeSwitch =
    getModelKind(model).supportsEdits &&
    isEditable(model) &&
    createSegmentedControl("View", { diagram: "Diagram", edit: "Edit edges" }, "diagram", setMode);
  const alt = "The network from inputs to outputs, with the curve of each edge.";
  const plot = createPlotCard(title, `models/${model.id}/plots/network`, {
    alt,
    signal,
    query,
    controls: [memberSelect, modeSwitch],
  });
  if (modeSwitch) {
    plot.container.classList.add("clickable");
    plot.container.addEventListener(
      "click",
      ({ target }) =>
        target.localName === "img" && modeSwitch.querySelector("[value=edit]").click(),
    );
  }
  plot.element.append(editorContainer);
  return plot.element;
}

function createImportanceCard({ importance }) {
  const rankedInputs = Object.entries(importance).toSorted((a, b) => b[1] - a[1]);
  function renderFraction([, fraction]) {
    const bar = h("span", { class: "bar" });
    bar.style.setProperty("--fraction", `${100 * fraction}%`);
    return [`${(100 * fraction).toFixed(1)}% `, bar];
  }
  const columns = [
    defineNameColumn("Input"),
    defineNumericColumn("Permutation importance", renderFraction),
  ];
  return (
    rankedInputs.length > 1 &&
    createCard(
      "What matters most",
      [],
      createTable("Importance", columns, rankedInputs.slice(0, MAX_RANKED_INPUTS)),
    )
  );
}
