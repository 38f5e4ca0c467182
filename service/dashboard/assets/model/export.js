// A model's report and files, its aliases, and a curl command that calls it.

import { downloadFile } from "../api.js";
import { createAction, createCopyButton } from "../components/forms.js";
import { createCard, createHint, createToolbar } from "../components/layout.js";
import { h } from "../dom.js";
import { getCredentials } from "../session.js";
import { createAliasEditor } from "./aliases.js";

// If the variable is unset, the shell stops with this message instead of sending an empty key.
const KEY_VARIABLE = "${KANSMITH_API_KEY:?Set it to a key from: kansmith keys create}";

/** `example` is a request from `examples.js`. The report's figure follows `curveQuery`. */
export function createExportCard({ id }, example, curveQuery, signal) {
  const createDownload = (text, path, fileName, query) =>
    createAction(text, () => downloadFile(`models/${id}/${path}`, fileName, { query }));
  const command = buildCurlCommand(id, example, `"Authorization: Bearer ${KEY_VARIABLE}"`);
  const buildCommandWithKey = () =>
    buildCurlCommand(id, example, quoteForShell(`Authorization: Bearer ${getCredentials().key}`));
  const copyButtons = [
    createCopyButton("Copy with my key", buildCommandWithKey),
    createCopyButton("Copy without the key", () => command),
    createCopyButton("Copy the model's id", () => id),
  ];
  return createCard(
    "Use it elsewhere",
    [],
    createToolbar(
      createDownload("HTML report", "report", `${id}.html`, curveQuery),
      createDownload("NumPy module", "export", `${id}.py`, { format: "numpy" }),
      createDownload("ONNX", "export", `${id}.onnx`, { format: "onnx" }),
      createDownload("Kansmith file", "download", `${id}.safetensors`),
    ),
    createHint("Or call it on this server:"),
    h("pre", { tabindex: 0 }, command),
    createToolbar(copyButtons),
    copyButtons[0] &&
      createHint("A command with your key runs as pasted. Share only the one without it."),
    createAliasEditor(id, signal),
  );
}

const quoteForShell = (text) => `'${text.replaceAll("'", String.raw`'\''`)}'`;

function buildCurlCommand(id, { route, body }, quotedAuthorization) {
  const url = new URL(`v1/models/${id}/${route}`, location.href);
  return [
    `curl ${quoteForShell(url.href)}`,
    `-H ${quotedAuthorization}`,
    `-H 'Content-Type: ${body ? "application/json" : "text/csv"}'`,
    body ? `-d ${quoteForShell(JSON.stringify(body))}` : "--data-binary @rows.csv",
  ].join(" \\\n  ");
}
