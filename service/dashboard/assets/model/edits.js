// The network editor: select edges, queue edits, and submit them as a run on the model.

import { fetchJson, fetchOrThrow, postJson } from "../api.js";
import { createChart } from "../components/chart.js";
import { createCheckbox, createSelect, labelControl } from "../components/controls.js";
import { createButton, createForm } from "../components/forms.js";
import { createHint, createStack, createToolbar } from "../components/layout.js";
import { dispatchInput, h, setChildren, updateChildren } from "../dom.js";
import { formatCount, formatIdentifier, formatNumber } from "../format.js";
import { listColumns } from "./column-inputs.js";
import { createEdgeGrid, getCurvePoints, getEdgeName, getSourceName } from "./edge-grid.js";

const MAX_EDGES = 200;
const SUGGESTION_COUNT = 4;
/** The edits that act on the whole network and train it, with their descriptions. */
const TRAINING_EDITS = {
  sparsify: "Train towards a few strong edges",
  prune: "Remove unimportant edges, nodes and inputs",
  symbolify: "Fix every edge that a function matches",
  retrain: "Train all weights and constants",
};

/** Editing needs the dataset, and a network without convolutions or activations. */
export const isEditable = ({ network, dataset_id: datasetId }) =>
  Boolean(datasetId) &&
  network.layers.every((layer) => layer.kind !== "conv" && (layer.activation ?? "none") === "none");

async function fetchFunctionNames(signal) {
  const { components } = await (await fetchOrThrow("openapi.json", { signal })).json();
  return components.schemas.FixEdge.properties.function.enum;
}

export async function renderNetworkEditor(model, signal) {
  const query = { limit: MAX_EDGES, suggestions: SUGGESTION_COUNT };
  const [diagram, functionNames] = await Promise.all([
    fetchJson(`models/${model.id}/edges`, { query, signal }),
    fetchFunctionNames(signal),
  ]);
  // Maps an edit's subject to `{ edit, description }`. A subject has at most one edit.
  const pendingEdits = new Map();
  const pendingList = h("ol", { class: "pending-edits", "aria-label": "Pending edits" });
  const inspector = h(
    "div",
    { class: "inspector stack" },
    createHint("Select an edge to see its curve, fix it to a function or remove it."),
  );
  const retrainCheckbox = createCheckbox("Retrain after the last edit", true);
  const grid = createEdgeGrid(diagram, selectEdge);

  function renderPendingEdits() {
    const createItem = ([subject, { description }]) =>
      h(
        "li",
        {},
        description,
        createButton("Undo", () => setEdit(subject), {
          class: "quiet",
          "aria-label": `Undo: ${description}`,
        }),
      );
    updateChildren(pendingList, [...pendingEdits].map(createItem));
    for (const [edge, tile] of grid.tiles)
      tile.dataset.edit = pendingEdits.get(edge)?.edit.kind ?? "";
    dispatchInput(pendingList);
  }
  function setEdit(subject, edit, description) {
    pendingEdits.delete(subject);
    if (edit) pendingEdits.set(subject, { edit, description });
    renderPendingEdits();
  }
  function selectEdge(selectedEdge) {
    for (const [edge, tile] of grid.tiles) tile.ariaPressed = `${edge === selectedEdge}`;
    setChildren(
      inspector,
      renderInspector({ model, diagram, functionNames, setEdit }, selectedEdge),
    );
    inspector.scrollIntoView({ block: "nearest" });
  }
  async function onSubmit() {
    const edits = [...pendingEdits.values()].map(({ edit }) => edit);
    if (!edits.length) throw new Error("Choose at least one edit.");
    if (retrainCheckbox.getValue() && !(edits.at(-1).kind in TRAINING_EDITS))
      edits.push({ kind: "retrain" });
    const run = await postJson("runs", { parent_model_id: model.id, edits });
    if (!signal.aborted) location.hash = `#/runs/${run.id}`;
  }

  const trainingButtons = Object.entries(TRAINING_EDITS).map(([kind, title]) => {
    const label = kind[0].toUpperCase() + kind.slice(1);
    return createButton(
      label,
      () => setEdit(Symbol(), { kind }, `${label}: ${title.toLowerCase()}`),
      { title },
    );
  });
  const form = createForm(
    {
      submitLabel: "Apply the edits",
      onSubmit,
      secondaryActions: h("small", {}, "This makes a new model, and keeps this one."),
    },
    createToolbar(h("small", {}, "Whole network:"), trainingButtons),
    pendingList,
    retrainCheckbox.element,
  );
  return [
    h("div", { class: "network-editor" }, grid.element, inspector, form.element),
    diagram.edges > MAX_EDGES &&
      createHint(`The ${MAX_EDGES} most important of ${formatCount(diagram.edges)} edges.`),
    diagram.members > 1 &&
      createHint(
        `This is the best of the ensemble's ${diagram.members} networks. Most edits keep only it.`,
      ),
  ];
}

function renderInspector({ model, diagram, functionNames, setEdit }, edge) {
  const { layer, source, target } = edge;
  const edgeName = getEdgeName(diagram, edge);
  const editEdge = (fields, verb) =>
    setEdit(edge, { layer, source, target, ...fields }, `${edgeName}: ${verb}`);
  const fixEdge = (name) =>
    editEdge({ kind: "fix_edge", function: name }, `fix to ${formatIdentifier(name)}`);

  const chart = createChart({
    label: "The edge's curve",
    xLabel: getSourceName(diagram, edge),
    height: 170,
  });
  chart.setSeries([
    {
      name: edge.expression ?? `Importance ${formatNumber(edge.importance, 2)}`,
      points: getCurvePoints(edge),
    },
  ]);
  const createSuggestion = ({ function: name, expression, r2 }) =>
    h(
      "li",
      {},
      createButton(`Fix to ${formatIdentifier(name)}`, () => fixEdge(name)),
      h("small", {}, `R² ${r2.toFixed(4)} · `, h("code", {}, expression)),
    );
  const functionOptions = [
    ["", "Choose"],
    ...functionNames.map((name) => [name, formatIdentifier(name)]),
  ];
  const functionSelect = createSelect(functionOptions, "", {
    onchange: ({ target: { value } }) => value && fixEdge(value),
  });

  const inputColumn =
    layer === 1 &&
    listColumns(model, "input").length > 0 &&
    diagram.inputs.find((node) => node.index === source).label;
  const removeInput = () =>
    setEdit(
      `input ${inputColumn}`,
      { kind: "remove_input", column: inputColumn },
      `Remove the input ${inputColumn}`,
    );
  const nodeName = `node ${edge.node} of layer ${layer}`;
  const removeNode = () =>
    setEdit(nodeName, { kind: "remove_node", layer, node: edge.node }, `Remove ${nodeName}`);
  return [
    h("h3", {}, edgeName),
    chart.element,
    h("ul", { class: "suggestions" }, edge.suggestions.map(createSuggestion)),
    createStack(labelControl("Fix to another function", functionSelect)),
    createToolbar(
      createButton("Remove the edge", () => editEdge({ kind: "remove_edge" }, "remove")),
      edge.function &&
        createButton("Learn it again", () => editEdge({ kind: "free_edge" }, "learn again")),
      layer < diagram.layers.length && createButton("Remove its node", removeNode),
      inputColumn && createButton("Remove its input", removeInput),
    ),
  ];
}
