// Forms that predict with a model: for one row, and for a file.

import { fetchJson, postJson, saveBlob, sendRequest } from "../api.js";
import { createCheckbox, createField, createFieldGrid } from "../components/controls.js";
import { createFileInput } from "../components/file-input.js";
import { createForm } from "../components/forms.js";
import { createDisclosure, createHint, createNotices, createOutput } from "../components/layout.js";
import { createReadOptionsEditor } from "../components/read-options.js";
import { setChildren } from "../dom.js";
import { createColumnInput, listColumns } from "./column-inputs.js";
import { renderDerivatives, renderPrediction } from "./prediction-result.js";

const INTERVAL_COVERAGE = 0.9;
/** With more inputs, as in a spectrum, the form for a file comes first. */
const MAX_TYPED_INPUTS = 24;

/** The inputs start from the dataset's first row, if the model still has a dataset. */
export async function renderPredictForm(model, dataset, signal, { hasIntervals } = {}) {
  const path = `models/${model.id}/predict`;
  const firstPage =
    dataset && (await fetchJson(`datasets/${dataset.id}/rows`, { query: { limit: 1 }, signal }));
  const inputs = listColumns(model, "input").map((column) => createColumnInput(column));
  for (const input of inputs) input.setValue(firstPage?.data[0][input.name]);
  const derivativesCheckbox = createField("derivatives");
  const output = createOutput();

  async function onSubmit() {
    const rows = [Object.fromEntries(inputs.map((input) => [input.name, input.getValue()]))];
    const body = { rows, derivatives: derivativesCheckbox.getValue() };
    const interval = hasIntervals ? INTERVAL_COVERAGE : undefined;
    const reply = await postJson(path, { ...body, interval }).catch((error) => {
      if (error.code !== "no_intervals") throw error;
      return postJson(path, body);
    });
    setChildren(
      output,
      renderPrediction(model, reply.predictions[0], interval),
      reply.derivatives && renderDerivatives(reply.derivatives[0]),
      createNotices(reply.warnings),
    );
  }

  const form = createForm(
    { submitLabel: "Predict", onSubmit, output, secondaryActions: derivativesCheckbox.element },
    createFieldGrid(inputs.map((input) => input.element)),
  );
  const [rowForm, fileForm] = [[form.element, output], renderFileForm(model, dataset, signal)];
  return inputs.length > MAX_TYPED_INPUTS
    ? [fileForm, createDisclosure("Predict one row", false, rowForm)]
    : [rowForm, createDisclosure("Predict a whole file", false, fileForm)];
}

export function renderFileForm({ id }, dataset, signal, options = {}) {
  const { help = "Columns are matched by name.", hasDerivatives = true } = options;
  const path = `models/${id}/predict`;
  const fileInput = createFileInput("Rows to predict", help);
  const derivativesCheckbox = createCheckbox("Add a column for each derivative", false);
  const optionsEditor = createReadOptionsEditor();
  const keepCheckbox = createCheckbox("Include the file's own columns", true);
  const output = createOutput();
  async function onSubmit() {
    const query = {
      ...optionsEditor.getValue(),
      keep: keepCheckbox.getValue() ? "*" : null,
      derivatives: derivativesCheckbox.getValue() || null,
      output: "csv",
    };
    const response = await sendRequest(path, {
      method: "POST",
      file: await fileInput.getFile(),
      query,
      signal,
    });
    saveBlob(await response.blob(), "predictions.csv");
    const warnings = JSON.parse(response.headers.get("Kansmith-Warnings") ?? "[]");
    setChildren(output, createHint("Saved as predictions.csv."), createNotices(warnings));
  }
  const form = createForm(
    { submitLabel: "Download predictions", onSubmit, output },
    fileInput.element,
    keepCheckbox.element,
    hasDerivatives && derivativesCheckbox.element,
    createDisclosure("How to read the file", false, optionsEditor.element),
  );
  return [form.element, output];
}
