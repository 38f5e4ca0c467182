// The editor for a task's `noise` and `sigma`, and for the training `loss`.

import { createField, createFieldGrid } from "../components/controls.js";
import { createDisclosure, createHint } from "../components/layout.js";
import { h, setChildren } from "../dom.js";
import { createKeyedRows, getOwn, MAX_VISIBLE_ROWS } from "./keyed-rows.js";

const SIGMA_NAME =
  /^(?:(?:sd|std|sigma)[_ ](?<suffix>.+)|(?<prefix>.+)[_ ](?:sd|std|stdev|sigma))$/i;

const canBeSigma = (column) => column.type === "number" && column.minimum > 0;

/** Maps each column such as `y` to a column named like `y_sd` or `sigma_y`, if there is one. */
export function inferSigmaColumns(columns) {
  const names = new Set(columns.map((column) => column.name));
  const entries = columns.filter(canBeSigma).map(({ name }) => {
    const { prefix, suffix } = name.match(SIGMA_NAME)?.groups ?? {};
    return [prefix ?? suffix, name];
  });
  return Object.fromEntries(entries.filter(([output]) => names.has(output)));
}

/** `getValue` returns the task's fields, and `getLoss` the training loss. */
export function createNoiseEditor(columns, { task, training }) {
  const initialSigma = task?.sigma ?? inferSigmaColumns(columns);
  const options = columns.filter(canBeSigma).map((column) => column.name);
  const noise = createField("task.noise", task?.noise);
  const loss = createField("training.loss", training?.loss);
  const sigmaContainer = h("div", { class: "contents" });
  const sigmaFields = createKeyedRows((output) =>
    createField(`task.sigma.${output}`, getOwn(initialSigma, output), {
      label: `Standard deviation of ${output}`,
      placeholder: "Unknown",
      options: options.filter((name) => name !== output),
    }),
  );

  function setOutputs(names) {
    if (!sigmaFields.setNames(names)) return;
    const fields = sigmaFields.getEntries().slice(0, MAX_VISIBLE_ROWS);
    setChildren(
      sigmaContainer,
      fields.map(([, field]) => field.element),
    );
  }
  function getValue() {
    const entries = sigmaFields.getEntries().map(([output, field]) => [output, field.getValue()]);
    return {
      noise: noise.getValue(),
      sigma: Object.fromEntries(entries.filter(([, name]) => name)),
    };
  }

  const isCustomized = [noise, loss].some((field) => field.getValue() !== "auto");
  const element = createDisclosure(
    "Noise and outliers",
    isCustomized || Object.keys(initialSigma).length > 0,
    createHint(
      "By default, the noise model is chosen from the residuals, and isolated outliers are down-weighted.",
    ),
    createFieldGrid(noise.element, loss.element, sigmaContainer),
  );
  return { element, setOutputs, getValue, getLoss: loss.getValue };
}
