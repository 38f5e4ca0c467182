// The start page: a drop zone for a file, and the recent runs.

import { createFileInput } from "../components/file-input.js";
import { createButton, createForm } from "../components/forms.js";
import {
  createCard,
  createEmptyState,
  createHeading,
  createHint,
  createLink,
  createStack,
} from "../components/layout.js";
import { createList } from "../components/list.js";
import { createReadOptionsEditor, uploadFile } from "../components/read-options.js";
import { h, setChildren } from "../dom.js";
import { getRunColumns } from "./lists.js";

export function renderStartPage({ signal }) {
  const picker = h("input", {
    type: "file",
    hidden: true,
    onchange: () => acceptFile(picker.files[0]),
  });
  const [progressContainer, retryContainer] = [h("div", { role: "status" }), createStack()];

  async function uploadAndOpen(file, options, correctedNames) {
    const createBar = (verb) => [
      h("progress", { "aria-label": verb }),
      createHint(`${verb} ${file.name}`),
    ];
    setChildren(progressContainer, createBar("Uploading"));
    function onProgress(fraction) {
      if (fraction < 1) progressContainer.firstChild.value = fraction;
      else setChildren(progressContainer, createBar("Reading"));
    }
    const upload = uploadFile(file, options, { correctedNames, onProgress });
    const dataset = await upload.finally(() => setChildren(progressContainer));
    if (!signal.aborted) location.hash = `#/datasets/${dataset.id}`;
  }

  function showRetryForm(file, error) {
    const editor = createReadOptionsEditor();
    const fileInput = createFileInput("The file", null, file);
    const onSubmit = async () =>
      uploadAndOpen(await fileInput.getFile(), editor.getValue(), editor.getCorrectedNames());
    const form = createForm(
      { submitLabel: "Read again", onSubmit },
      error.status === 422 && editor.element,
      fileInput.element,
    );
    form.showError(error);
    setChildren(retryContainer, createCard(`${file.name} was not read`, [], form.element));
  }

  async function acceptFile(file) {
    if (!file) return;
    picker.value = "";
    setChildren(retryContainer);
    await uploadAndOpen(file, {}).catch((error) => showRetryForm(file, error));
  }

  const dropZone = h(
    "div",
    { class: "drop" },
    h("strong", {}, "Drop a table or measured trajectories here"),
    createHint(
      "CSV, Excel, Parquet, JSON, MATLAB, NumPy, HDF5 or an instrument's text file. You will see how it was read.",
    ),
    createButton("Choose a file", () => picker.click(), { class: "primary" }),
    picker,
    progressContainer,
  );
  listenForDrops(dropZone, acceptFile, signal);
  const renderEmpty = () =>
    createEmptyState("No runs yet", "A file and a target are all that a run needs.");
  const recentRuns = createList("runs", {
    pageSize: 5,
    getColumns: getRunColumns,
    renderEmpty,
    signal,
  });
  return [
    createHeading("From data to a formula", {
      details: ["A small, accurate model in your own units, in seconds."],
      actions: h("a", { class: "button", href: "#/pde" }, "Solve a PDE"),
    }),
    dropZone,
    retryContainer,
    createCard("Recent runs", createLink("runs", "All runs"), recentRuns.element),
  ];
}

/** The whole window accepts the file, while `dropZone` is highlighted. */
function listenForDrops(dropZone, onFile, signal) {
  for (const type of ["dragover", "dragleave", "drop"]) {
    addEventListener(type, () => dropZone.classList.toggle("dragging", type === "dragover"), {
      signal,
    });
  }
  addEventListener("drop", (event) => onFile(event.dataTransfer.files[0]), { signal });
}
