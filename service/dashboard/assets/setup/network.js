// Editors for a network's basis and layers, and for a comparison's lineup.

import { createField, createFieldGrid, createFields } from "../components/controls.js";
import { createButton } from "../components/forms.js";
import { createHint, createStack, createToolbar } from "../components/layout.js";
import { dispatchInput, h, setChildren } from "../dom.js";
import { formatQuantity } from "../format.js";

const DEFAULT_WIDTH = 5;
const DEFAULT_LAYERS = [{ kind: "add" }, { kind: "lean" }];
/** The fields of each kind of layer, besides its width. */
const LAYER_FIELDS = {
  add: [],
  mult: ["additive", "order"],
  lean: ["multiplied"],
  dense: ["activation"],
  conv: ["kernel", "stride", "filter", "pool"],
};

/** `showCount` takes the server's parameter count, or null. */
export function createNetworkEditor(initial) {
  const settings = createFields("network.", ["basis", "grid"], initial);
  const layerList = h("div", { class: "stack layers" });
  const total = h("p", { class: "total", role: "status" });
  const addButton = createButton("Add a layer", addLayer);
  const layers = (initial?.layers?.length ? initial.layers : DEFAULT_LAYERS).map((layer) =>
    createLayerEditor(layer, removeLayer),
  );

  function renderLayers() {
    layers.forEach((layer, index) => layer.setPosition(index, index === layers.length - 1));
    setChildren(
      layerList,
      layers.map((layer) => layer.element),
    );
    dispatchInput(layerList);
  }
  function addLayer() {
    layers.splice(-1, 0, createLayerEditor({ kind: "add" }, removeLayer));
    renderLayers();
    layers.at(-2).element.querySelector("select").focus();
  }
  function removeLayer(layer) {
    layers.splice(layers.indexOf(layer), 1);
    renderLayers();
    addButton.focus();
  }
  function showCount(count) {
    layers.forEach((layer, index) => layer.showCount(count?.layers[index]));
    setChildren(
      total,
      count && [
        h("b", {}, formatQuantity(count.parameters, "parameter")),
        ` on ${formatQuantity(count.edges, "edge")}`,
      ],
    );
  }

  renderLayers();
  const element = createStack(
    createFieldGrid(settings.elements),
    layerList,
    h("div", { class: "toolbar justified" }, addButton, total),
  );
  const getValue = () => ({
    ...initial,
    ...settings.getValue(),
    layers: layers.map((layer) => layer.getValue()),
  });
  return { element, getValue, showCount };
}

function createLayerEditor(initial, onRemove) {
  const kind = createField("layer.kind", initial.kind);
  const width = createField("layer.width", initial.width ?? DEFAULT_WIDTH);
  const [title, size, settingsContainer] = [h("b"), h("small"), h("div", { class: "contents" })];
  const removeButton = createButton("Remove", () => onRemove(editor), { class: "quiet" });
  const element = h(
    "div",
    { class: "layer", role: "group" },
    createToolbar(title, size, removeButton),
    createFieldGrid(kind.element, width.element, settingsContainer),
  );
  let settings;
  let layerIndex = 0;

  /** Gives each input its path in the request, by which a validation error finds it. */
  function nameInputs() {
    for (const [name, { input }] of Object.entries({ kind, width, ...settings.fields })) {
      input.name = `network.layers.${layerIndex}.${name}`;
      input.dataset.label = `${input.previousSibling.textContent} (${title.textContent.toLowerCase()})`;
    }
  }
  function renderSettings(values) {
    settings = createFields("layer.", LAYER_FIELDS[kind.getValue()] ?? [], values);
    setChildren(settingsContainer, settings.elements);
    nameInputs();
  }

  renderSettings(initial);
  kind.input.addEventListener("input", () => renderSettings({}));
  const editor = {
    element,
    /** The data determines the last layer's width, and that layer cannot be removed. */
    setPosition(index, isLast) {
      layerIndex = index;
      title.textContent = element.ariaLabel = isLast ? "Output layer" : `Layer ${index + 1}`;
      width.element.hidden = width.input.disabled = removeButton.hidden = isLast;
      nameInputs();
    },
    showCount: (count) =>
      setChildren(
        size,
        count &&
          `${count.inputs} → ${count.width} nodes, ${formatQuantity(count.parameters, "parameter")}`,
      ),
    getValue: () => ({
      kind: kind.getValue(),
      width: width.input.disabled ? undefined : width.getValue(),
      ...settings.getValue(),
    }),
  };
  return editor;
}

export function createLineupEditor(initial) {
  const lineup = createFields("lineup.", ["widths", "grids", "match"], initial.lineup);
  const seeds = createField("seeds", initial.seeds);
  return {
    element: createStack(
      createHint(
        "AddKAN, MultKAN, LeanKAN and an MLP, on one split. Three or more widths make a scaling study.",
      ),
      createFieldGrid(lineup.elements, seeds.element),
    ),
    getValue: () => ({ lineup: lineup.getValue(), seeds: seeds.getValue() }),
  };
}
