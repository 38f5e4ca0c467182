// Editors for the request's `split`, and for its name, optimiser and budget.

import { createField, createFieldGrid, createFields } from "../components/controls.js";
import { createDisclosure, createHint } from "../components/layout.js";
import { getColumnNames } from "./columns.js";

const DEFAULT_VALIDATION_FRACTION = 0.2;
const TRAINING_FIELDS = [
  "optimizer",
  "max_seconds",
  "max_steps",
  "max_members",
  "max_parameters",
  "max_centers",
  "grids",
  "patience",
  "learning_rate",
  "batch_size",
];

export function createSplitEditor({ columns }, { split = {}, training = {} }) {
  const settings = createFields("split.", ["validation", "folds", "group", "time"], split, {
    group: { options: getColumnNames(columns) },
    time: { options: getColumnNames(columns, "number", "datetime") },
  });
  const initialMode = { number: "fraction", object: "marked" }[typeof (split.test ?? undefined)];
  const testMode = createField("split.test", initialMode);
  const testFraction = createField(
    "split.test.fraction",
    initialMode === "fraction" ? split.test : 0.2,
  );
  const marker = createFields("split.test.", ["column", "value"], split.test, {
    column: { options: getColumnNames(columns) },
  });
  const autoGroup = createField("split.auto_group", split.auto_group ?? true);
  const polish = createField("training.polish", training.polish ?? true);
  // In the request, the fraction is `split.test` itself.
  [testFraction.input.name, testMode.input.name] = ["split.test", ""];

  function updateVisibility() {
    const setVisible = (field, isVisible) =>
      (field.element.hidden = field.input.disabled = !isVisible);
    setVisible(testFraction, testMode.getValue() === "fraction");
    for (const field of Object.values(marker.fields))
      setVisible(field, testMode.getValue() === "marked");
  }
  function getValue() {
    const test = { fraction: testFraction, marked: marker }[testMode.getValue()]?.getValue();
    return {
      ...split,
      ...settings.getValue(),
      test,
      auto_group: autoGroup.getValue() ? undefined : false,
    };
  }

  testMode.input.addEventListener("input", updateVisibility);
  updateVisibility();
  const { validation, folds, group, time } = settings.fields;
  const isCustomized =
    Boolean(initialMode || split.folds || split.group || split.time) ||
    (split.validation ?? DEFAULT_VALIDATION_FRACTION) !== DEFAULT_VALIDATION_FRACTION;
  const element = createDisclosure(
    "Held-out rows",
    isCustomized,
    createHint("Validation rows guide the choice of model. Test rows only score it."),
    createFieldGrid(validation.element, folds.element, group.element, time.element),
    createFieldGrid(testMode.element, testFraction.element, marker.elements),
    autoGroup.element,
    polish.element,
  );
  // Without a network there is no model to select, so by default all rows are fitted.
  const setHasNetwork = (hasNetwork) =>
    (validation.input.placeholder = hasNetwork ? DEFAULT_VALIDATION_FRACTION : 0);
  return { element, getValue, setHasNetwork, getPolish: polish.getValue };
}

/** `extraContent` is shown below the budget's own fields. */
export function createBudgetEditor(initial, extraContent) {
  const general = createFields("", ["name", "confidence", "seed", "device"], initial);
  const training = createFields("training.", TRAINING_FIELDS, initial.training);
  const { name, confidence, seed, device } = general.fields;
  const grid = createFieldGrid(
    name.element,
    training.elements,
    confidence.element,
    seed.element,
    device.element,
  );
  return {
    element: createDisclosure("Name and budget", false, grid, extraContent),
    getValue: () => ({
      ...general.getValue(),
      training: { ...initial.training, ...training.getValue() },
    }),
  };
}
