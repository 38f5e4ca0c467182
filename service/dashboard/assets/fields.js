// The request fields that forms offer, keyed by their path in the API.
//
// A field has a `label` and one of: `options` (a select, as value-to-text pairs), or a `type` of
// `integer`, `number`, `integers`, `boolean`, `timestamp`, `text`, `names` (separated by commas) or
// `lines`. `parse` converts a value that is not blank. The server validates the values.

import { ARCHITECTURE_NAMES, BASIS_NAMES, FILTER_NAMES } from "./format.js";

const AUTOMATIC = { placeholder: "automatic" };
const DETECT = { placeholder: "Detect" };
const AXIS_SCALES = { auto: "Automatic", linear: "Linear", log: "Logarithmic" };
const COVERAGES = { 0.95: "95%", 0.9: "90%", 0.68: "68%", 0.5: "50%" };
const defineInteger = (label, settings) => ({ label, type: "integer", ...settings });
const defineNumber = (label, settings) => ({ label, type: "number", ...settings });

/** Query parameters of an upload. A blank value is detected from the file. */
export const READ_FIELDS = {
  format: {
    label: "Format",
    options: {
      csv: "Text",
      excel: "Workbook",
      json: "JSON",
      parquet: "Parquet",
      arrow: "Arrow",
      matlab: "MATLAB",
      numpy: "NumPy",
      hdf5: "HDF5",
    },
    ...DETECT,
  },
  sheet: { label: "Sheet", type: "text", ...DETECT },
  encoding: { label: "Encoding", type: "text", ...DETECT },
  separator: {
    label: "Separator",
    options: {
      ",": "Comma",
      ";": "Semicolon",
      "\t": "Tab",
      " ": "Spaces",
      "  ": "Two or more spaces",
      "|": "Bar",
    },
    ...DETECT,
  },
  skip_rows: defineInteger("Rows above", DETECT),
  header: { label: "Header", options: { true: "First row", false: "None" }, ...DETECT },
  units_rows: defineInteger("Rows of units", DETECT),
  footer_rows: defineInteger("Rows below", DETECT),
  decimal: { label: "Decimal mark", options: { ".": "Point", ",": "Comma" }, ...DETECT },
  dates: {
    label: "Dates",
    options: { day_first: "Day first", month_first: "Month first" },
    ...DETECT,
  },
  short_rows: {
    label: "Short rows",
    options: { refuse: "Refuse", pad: "Pad with blanks" },
    ...DETECT,
  },
  missing: {
    label: "Missing marks",
    type: "text",
    help: "Such as -999; n.d. A lone ; means none.",
    ...DETECT,
  },
};

export const FIELDS = {
  ...READ_FIELDS,
  types: { label: "Column types" },

  "task.targets": { label: "Target" },
  "task.inputs": { label: "Inputs" },
  "task.weight": {
    label: "Row weights",
    placeholder: "None",
    help: "Weight 2 counts as two rows.",
  },
  "task.time": { label: "Time" },
  "task.series": {
    label: "Series",
    placeholder: "None",
    help: "The column that tells trajectories apart.",
  },
  "task.states": { label: "States" },
  "task.controls": { label: "Controls", help: "Inputs that change with time." },
  "task.constants": { label: "Constants", help: "Inputs with one value for each trajectory." },
  "task.hidden_states": {
    label: "Hidden states",
    type: "names",
    placeholder: "none",
    help: "A count, or names such as gut, tissue.",
    parse: (names) => (names.length === 1 && /^\d+$/.test(names[0]) ? Number(names[0]) : names),
  },
  "task.events": { label: "Doses and resets" },
  "task.per_series": { label: "Per series" },
  "task.conserved": {
    label: "Conserved quantities",
    type: "lines",
    isCode: true,
    placeholder: "A + B + C",
    help: "Sums of states that the rates keep constant, one on each line.",
  },
  "task.units": { label: "Units" },

  "task.domain": { label: "Coordinates" },
  "task.fields": {
    label: "Fields",
    type: "names",
    required: true,
    help: "The unknown functions, such as u, v.",
  },
  "task.equations": { label: "Equations", type: "lines", isCode: true, required: true },
  "task.conditions": { label: "Conditions" },
  "task.tolerance": defineNumber("Tolerance", {
    ...AUTOMATIC,
    help: "The error to reach, as a fraction of a field's standard deviation.",
  }),

  "task.sample": { label: "Sample", required: true, help: "The column that tells samples apart." },
  "task.coordinates": { label: "Coordinates", help: "One or two." },
  "task.functions": { label: "Input functions", help: "They vary over the coordinates." },
  "task.input_components": defineInteger("Input components", AUTOMATIC),
  "task.output_components": defineInteger("Output components", AUTOMATIC),
  "task.augment": {
    label: "Also train on translated and reflected samples, where they hold",
    type: "boolean",
  },

  "task.interpolation": {
    label: "Between samples",
    options: { linear: "Linear controls", hold: "Held controls" },
  },
  "task.time_dependent": { label: "The rates depend on time", type: "boolean" },
  "task.noise": {
    label: "Noise",
    options: { auto: "Automatic", constant: "Constant", relative: "Relative", poisson: "Poisson" },
  },
  "task.sigma": { label: "Standard deviation" },
  "training.loss": {
    label: "Loss",
    options: { auto: "Automatic", squared: "Squared", huber: "Huber", cauchy: "Cauchy" },
  },
  "task.initial": { label: "Known initial values" },
  "task.bounds": { label: "Bounds" },
  "task.known": { label: "Known terms" },
  "task.learned": { label: "Add a learned term" },
  "task.guesses": { label: "Initial guess" },

  "formula.expressions": { label: "Type an equation" },
  "formula.max_size": defineInteger("Max formula size", { placeholder: 60 }),
  "formula.max_seconds": defineNumber("Max seconds", {
    placeholder: 600,
    help: "Of the formula search.",
  }),

  "event.kind": { label: "Kind", options: { bolus: "Bolus", reset: "Reset" } },

  "network.basis": { label: "Basis", options: BASIS_NAMES },
  "network.grid": defineInteger("Grid", { placeholder: 5 }),
  "network.input_shape": {
    label: "Input shape",
    type: "integers",
    placeholder: "none",
    help: "For a spectrum, its length. For an image: height, width.",
  },
  "layer.kernel": defineInteger("Kernel", { placeholder: 3 }),
  "layer.stride": defineInteger("Stride", { placeholder: 1 }),
  "layer.filter": { label: "Filter", options: FILTER_NAMES },
  "layer.pool": {
    label: "Pool",
    options: { true: "Average", false: "None" },
    placeholder: "Default",
    parse: (text) => text === "true",
  },
  "layer.kind": { label: "Kind", options: ARCHITECTURE_NAMES },
  "layer.width": defineInteger("Width", { required: true }),
  "layer.additive": defineInteger("Additive", { placeholder: "half" }),
  "layer.order": defineInteger("Factors", { placeholder: 2 }),
  "layer.multiplied": defineInteger("Multiplied", { placeholder: "half" }),
  "layer.activation": {
    label: "Activation",
    options: { tanh: "tanh", silu: "SiLU", relu: "ReLU", none: "None" },
    placeholder: "Default",
  },
  "lineup.widths": { label: "Widths", type: "integers", placeholder: 6 },
  "lineup.grids": { label: "Grids", type: "integers", placeholder: 5 },
  "lineup.match": { label: "Equal in", options: { shape: "Shape", parameters: "Parameter count" } },
  seeds: defineInteger("Seeds", { placeholder: 3 }),

  "split.validation": defineNumber("Validation fraction", { placeholder: 0.2 }),
  "split.folds": defineInteger("Folds", { placeholder: "none", help: "To cross-validate." }),
  "split.test": {
    label: "Test rows",
    options: { fraction: "A fraction", marked: "Marked rows" },
    placeholder: "None",
  },
  "split.test.fraction": defineNumber("Test fraction", { required: true }),
  "split.test.column": { label: "Marker column" },
  "split.test.value": { label: "Marker value", type: "text", required: true },
  "split.group": { label: "Group by", placeholder: "None", help: "A group stays on one side." },
  "split.time": { label: "Latest by", placeholder: "None", help: "Hold out the latest rows." },
  "split.auto_group": {
    label: "Keep duplicates and repeated subjects on one side",
    type: "boolean",
  },
  "training.polish": { label: "Also train on the validation rows after scoring", type: "boolean" },

  name: { label: "Name", type: "text" },
  "training.optimizer": {
    label: "Optimiser",
    options: { auto: "Automatic", lm: "Levenberg-Marquardt", lbfgs: "L-BFGS", adam: "Adam" },
  },
  "training.max_seconds": defineNumber("Max seconds", AUTOMATIC),
  "training.max_steps": defineInteger("Max steps", AUTOMATIC),
  "training.max_members": defineInteger("Max ensemble size", AUTOMATIC),
  "training.max_parameters": defineInteger("Max parameters", AUTOMATIC),
  "training.max_centers": defineInteger("Max centres", {
    placeholder: "none",
    help: "Allows a local correction, which stores up to this many training rows in the model.",
  }),
  "training.grids": { label: "Finer grids", type: "integers", placeholder: "none" },
  "training.patience": defineInteger("Patience", AUTOMATIC),
  "training.learning_rate": defineNumber("Learning rate", AUTOMATIC),
  "training.batch_size": defineInteger("Batch size", AUTOMATIC),
  confidence: defineNumber("Confidence", {
    placeholder: 0.95,
    help: "Of the constants' intervals.",
  }),
  seed: defineInteger("Seed", { placeholder: 0 }),
  device: { label: "Device", options: { auto: "Automatic", cpu: "CPU", cuda: "GPU" } },

  "curve.x": { label: "Along", placeholder: "Most important" },
  "curve.y": { label: "Output", placeholder: "All" },
  "curve.xscale": { label: "Horizontal axis", options: AXIS_SCALES },
  "curve.yscale": { label: "Vertical axis", options: AXIS_SCALES },
  "curve.interval": { label: "Bands", options: COVERAGES },

  "optimize.goal": {
    label: "Goal",
    options: { maximize: "Maximise", minimize: "Minimise", match: "Match" },
  },
  "optimize.objective": { label: "Prediction" },
  match: defineNumber("Value to match", { required: true }),
  derivatives: { label: "Add derivatives", type: "boolean" },

  interval: { label: "Interval", options: COVERAGES, placeholder: "None", parse: Number },
  include_noise: { label: "The interval includes the measurement noise", type: "boolean" },
  times: { label: "From" },
  tolerance: defineNumber("Tolerance", { placeholder: "1e-7" }),
};
