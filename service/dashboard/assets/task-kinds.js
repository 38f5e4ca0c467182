// What lists, run pages and the setup form need to know about each kind of task.
//
// A new kind is one entry here, one in `model/kinds.js`, and its editor in `setup/form.js`.

import { formatIdentifier, formatNames, formatNumber, MISSING } from "./format.js";

const MAX_LISTED_HIDDEN_STATES = 100;

const DEFAULTS = {
  formatTitle: ({ kind }) => formatIdentifier(kind),
  /** The columns that the task fits. */
  listMeasured: ({ targets }) => targets ?? [],
  /** The unmeasured quantities that also have an equation. */
  listHidden: () => [],
  /** The names of `metrics.held_out.rmse`, and of a step's loss. */
  errorName: "RMSE",
  lossName: "mean squared error",
  /** The key of its editor in the setup form. */
  editor: "table",
  /** The page that sets up a run without a dataset, if that is possible. */
  setupPath: null,
  /** Returns the run's fields that fit typed `expressions` alone. Null if it has no formulas. */
  buildTypedRun: null,
  hasInputShape: false,
  hasNoise: true,
  hasSplit: true,
};

const TASK_KINDS = {
  regression: {
    formatTitle: ({ targets }) => `Predict ${formatNames(targets)}`,
    buildTypedRun: (task, expressions) => ({ task, formula: { expressions } }),
    hasInputShape: true,
  },
  classification: {
    formatTitle: ({ target }) => `Classify ${target}`,
    listMeasured: ({ target }) => [target],
    lossName: "log loss",
    hasInputShape: true,
    hasNoise: false,
  },
  ode: {
    formatTitle: ({ states }) => `Dynamics of ${formatNames(states)}`,
    listMeasured: ({ states }) => states,
    listHidden: ({ hidden_states: hidden = 0 }) =>
      Array.isArray(hidden)
        ? hidden
        : Array.from(
            { length: Math.min(hidden, MAX_LISTED_HIDDEN_STATES) },
            (_, index) => `hidden_${index + 1}`,
          ),
    editor: "ode",
    buildTypedRun: (task, expressions) => ({
      task: { ...task, known: { ...task.known, ...expressions }, learned: [] },
    }),
  },
  pde: {
    formatTitle: ({ fields }) => `PDE for ${formatNames(fields)}`,
    listMeasured: ({ fields }) => fields ?? [],
    errorName: "Residual",
    lossName: "relative residual",
    editor: "pde",
    setupPath: "pde",
    hasSplit: false,
  },
  operator: {
    formatTitle: ({ functions, inputs, targets }) =>
      `Operator from ${formatNames([...functions, ...inputs])} to ${formatNames(targets)}`,
    editor: "operator",
    hasNoise: false,
  },
};

export const getTaskKind = ({ kind }) => ({ ...DEFAULTS, ...TASK_KINDS[kind] });

export const formatTaskTitle = (task) => getTaskKind(task).formatTitle(task);

/** The names of the targets or fields, or of all states. */
export function getOutputNames(task) {
  const { listMeasured, listHidden } = getTaskKind(task);
  return [...listMeasured(task), ...listHidden(task)];
}

/** The single held-out score that a list shows. */
export function formatMainScore(task, metrics) {
  const scores = metrics?.held_out;
  if (!scores) return MISSING;
  if (scores.accuracy !== null) return `Accuracy ${formatNumber(100 * scores.accuracy, 3)}%`;
  return `${getTaskKind(task).errorName} ${formatNumber(scores.rmse, 3)}`;
}
