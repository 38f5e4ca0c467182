// Uploading a file, displaying how it was read, and reading it again with corrections.

import { deleteResource, fetchJson, uploadDataset } from "../api.js";
import { FIELDS, READ_FIELDS } from "../fields.js";
import { createSessionCache, loadDraft, saveDraft } from "../session.js";
import {
  createCheckbox,
  createFieldGrid,
  createFields,
  createFieldset,
  createSelect,
  labelControl,
} from "./controls.js";
import { createFileInput } from "./file-input.js";
import { createAction, createForm } from "./forms.js";
import { createProperties } from "./layout.js";

const COLUMN_TYPES = ["number", "category", "datetime", "text"];
const OPTION_NAMES = Object.keys(READ_FIELDS);
// The server detects these in order, so each detected value depends on those before it.
const DETECTION_ORDER = OPTION_NAMES.slice(0, OPTION_NAMES.indexOf("short_rows"));
const SHEET_LAYOUT_OPTIONS = ["skip_rows", "header", "units_rows", "footer_rows"];

// The server stores only the parsed table, so this tab keeps each dataset's `File`.
const uploadedFiles = createSessionCache();

/** `correctedNames` lists the options that the user set, as opposed to detected ones. */
export async function uploadFile(file, options, { correctedNames = [], onProgress } = {}) {
  const dataset = await uploadDataset(file, options, onProgress);
  uploadedFiles.set(dataset.id, file);
  saveDraft(`corrections/${dataset.id}`, correctedNames);
  return dataset;
}

const formatMissingMarks = (marks) => (marks ? marks.join("; ") || ";" : undefined);

export function createReadSummary({ read_as: readAs }) {
  const values = { ...readAs, missing: readAs.missing?.join("; ") };
  const entries = OPTION_NAMES.filter(
    (name) => ![null, undefined, 0, "refuse"].includes(values[name]),
  ).map((name) => {
    const { label, options } = READ_FIELDS[name];
    return [label, options?.[values[name]] ?? `${values[name]}`];
  });
  return createProperties({ ...Object.fromEntries(entries), Compression: readAs.compression });
}

/** Inputs for the read options, starting from `readAs`. */
export function createReadOptionsEditor(readAs = {}, correctedNames = []) {
  const corrected = new Set(correctedNames);
  const initialValues = { ...readAs, missing: formatMissingMarks(readAs.missing) };
  const { fields, elements, getValue } = createFields("", OPTION_NAMES, initialValues, {
    sheet: { options: readAs.sheets },
  });

  /** Resets to "Detect" the values that were detected under the previous value of `name`. */
  function resetDependents(name) {
    corrected.add(name);
    if (name === "sheet") SHEET_LAYOUT_OPTIONS.forEach((option) => corrected.delete(option));
    if (!DETECTION_ORDER.includes(name)) return;
    for (const dependent of DETECTION_ORDER.slice(DETECTION_ORDER.indexOf(name) + 1)) {
      if (!corrected.has(dependent)) fields[dependent].input.value = "";
    }
  }
  function getOptions() {
    const { missing, ...options } = getValue();
    if (missing === initialValues.missing && readAs.missing?.length)
      return { ...options, missing: readAs.missing };
    return { ...options, missing: missing?.split(";").map((mark) => mark.trim()) };
  }

  const element = createFieldGrid(elements);
  element.addEventListener("input", (event) => resetDependents(event.target.name));
  return { element, getValue: getOptions, getCorrectedNames: () => [...corrected] };
}

function createTypesEditor({ columns, read_as: readAs }) {
  // A time of day that was joined to its date is no longer a column, but can be split off by type.
  const joinedColumns = columns
    .filter((column) => column.written_as?.time_column)
    .map((column) => ({ name: column.written_as.time_column, type: "joined" }));
  const selects = [...columns, ...joinedColumns].map(({ name, type }) => {
    const isCorrected = readAs.types?.includes(`${name}:${type}`);
    const detect = ["", isCorrected ? "Detect" : `Detect (${type})`];
    return [name, createSelect([detect, ...COLUMN_TYPES], isCorrected ? type : "")];
  });
  const grid = createFieldGrid(selects.map(([name, select]) => labelControl(name, select)));
  return {
    element: createFieldset(FIELDS.types.label, grid),
    /** Returns `[name, type]` pairs. */
    getValue: () =>
      selects.map(([name, select]) => [name, select.value]).filter(([, type]) => type),
  };
}

/** Another sheet or header can rename the columns. Only the types of those that remain apply. */
async function uploadWithTypes(file, options, types, settings) {
  const upload = (pairs) =>
    uploadFile(file, { ...options, types: pairs.map((pair) => pair.join(":")) }, settings);
  try {
    return await upload(types);
  } catch (error) {
    if (error.code !== "unknown_column" || !types.length) throw error;
  }
  const untyped = await upload([]);
  const remainingTypes = types.filter(([name]) =>
    untyped.columns.some((column) => column.name === name),
  );
  if (!remainingTypes.length) return untyped;
  await deleteResource(`datasets/${untyped.id}`);
  return upload(remainingTypes);
}

const incrementName = (name) =>
  name.slice(-190).replace(/(?: \((\d+)\))?$/, (_, number = 1) => ` (${Number(number) + 1})`);

export async function isDatasetUsed(datasetId, signal) {
  const query = { dataset_id: datasetId, limit: 1 };
  const pages = await Promise.all(
    ["runs", "models"].map((path) => fetchJson(path, { query, signal })),
  );
  return pages.some((page) => page.data.length > 0);
}

export function createRereadForm(dataset, isUsed) {
  const optionsEditor = createReadOptionsEditor(
    dataset.read_as,
    loadDraft(`corrections/${dataset.id}`) ?? [],
  );
  const typesEditor = createTypesEditor(dataset);
  const help = "Only the table is stored, so its file is needed again.";
  const fileInput = createFileInput("The file", help, uploadedFiles.get(dataset.id));
  const replaceCheckbox = createCheckbox("Replace this dataset", !isUsed);
  // A file with another name may hold other data, so it replaces nothing by default.
  const isSameFile = (file) =>
    [dataset.name, dataset.name.replace(/ \(\d+\)$/, "")].includes(file.name);
  fileInput.input.addEventListener("change", ({ target: { files } }) => {
    if (files[0] && !isSameFile(files[0])) replaceCheckbox.input.checked = false;
  });

  async function reread(options, types, correctedNames) {
    const file = await fileInput.getFile();
    const shouldReplace = replaceCheckbox.getValue() && !(await isDatasetUsed(dataset.id));
    const keptName = isSameFile(file) ? incrementName(dataset.name) : file.name;
    const name = shouldReplace ? dataset.name : keptName;
    const created = await uploadWithTypes(file, { ...options, name }, types, { correctedNames });
    if (shouldReplace) await deleteResource(`datasets/${dataset.id}`);
    location.replace(`#/datasets/${created.id}`);
  }

  const onSubmit = () =>
    reread(optionsEditor.getValue(), typesEditor.getValue(), optionsEditor.getCorrectedNames());
  const clearCorrections = async () => fileInput.input.reportValidity() && reread({}, [], []);
  return createForm(
    {
      submitLabel: "Read again",
      onSubmit,
      secondaryActions: createAction("Clear corrections", clearCorrections),
    },
    optionsEditor.element,
    typesEditor.element,
    fileInput.element,
    !isUsed && replaceCheckbox.element,
  ).element;
}
