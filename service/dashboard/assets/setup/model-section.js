// The part of the setup form that says what to fit: one network, several, or typed equations.

import { createField, createFieldset, createSegmentedControl } from "../components/controls.js";
import { createHint, createStack } from "../components/layout.js";
import { setChildren } from "../dom.js";
import { getTaskKind } from "../task-kinds.js";
import { createWideGrid } from "./columns.js";
import { createLineupEditor, createNetworkEditor } from "./network.js";
import { createRankingEditor } from "./ranking.js";

const MODES = {
  automatic: "Choose for me",
  layers: "Set the layers",
  compare: "Compare architectures",
  rank: "Rank equations",
};

function selectInitialMode({ equations, lineup, network }) {
  if (equations) return "rank";
  if (lineup) return "compare";
  return network?.layers?.length ? "layers" : "automatic";
}

/** `getValue` returns the request's `network`, its `lineup` and `seeds`, or its `equations`. */
export function createModelSection(draft) {
  const editors = {
    automatic: {
      element: createHint("The structure, grid and regularisation are chosen from the data."),
    },
    layers: createNetworkEditor(draft.network),
    compare: createLineupEditor(draft),
    rank: createRankingEditor(draft.equations),
  };
  const inputShape = createField("network.input_shape", draft.network?.input_shape);
  const inputShapeGrid = createWideGrid(inputShape.element);
  const container = createStack();
  let selectedMode = selectInitialMode(draft);
  const modeSwitch = createSegmentedControl("Model", MODES, selectedMode, selectMode);
  const element = createStack(createFieldset("Model", modeSwitch), container, inputShapeGrid);
  const getOption = (mode) => modeSwitch.querySelector(`[value=${mode}]`);
  const getMode = () => (element.hidden ? null : selectedMode);
  const isOneNetwork = () => ["automatic", "layers"].includes(getMode());

  function selectMode(mode) {
    selectedMode = mode;
    getOption(mode).checked = true;
    setChildren(container, editors[mode].element);
  }
  function setTask(task) {
    const kind = getTaskKind(task);
    // Known terms alone leave nothing to choose.
    element.hidden = task.learned?.length === 0 && selectedMode !== "rank";
    getOption("rank").parentElement.hidden = !kind.buildTypedRun;
    if (selectedMode === "rank" && !kind.buildTypedRun) selectMode("automatic");
    if (selectedMode === "rank") editors.rank.setTask(task);
    inputShapeGrid.hidden = inputShape.input.disabled = !(kind.hasInputShape && isOneNetwork());
  }
  function getValue() {
    if (!isOneNetwork()) return editors[getMode()]?.getValue();
    const shape = inputShapeGrid.hidden ? undefined : inputShape.getValue();
    const network = editors[selectedMode].getValue?.();
    return { network: (network || shape) && { ...network, input_shape: shape } };
  }

  selectMode(selectedMode);
  return {
    element,
    setTask,
    getValue,
    isOneNetwork,
    hasNetwork: () => isOneNetwork() || getMode() === "compare",
    findProblem: () => getMode() === "rank" && editors.rank.findProblem(),
    previewEquations: editors.rank.preview,
    showCount: editors.layers.showCount,
  };
}
