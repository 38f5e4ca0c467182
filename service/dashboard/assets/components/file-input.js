// A file input that detects when its file has changed on disk.

import { h } from "../dom.js";
import { labelControl } from "./controls.js";

/** `previousFile` is used, with the input hidden, for as long as the browser can read it. */
export function createFileInput(label, help, previousFile) {
  const input = h("input", { type: "file", required: !previousFile });
  const element = labelControl(label, input, help);
  element.hidden = Boolean(previousFile);

  async function getFile() {
    const file = input.files[0] ?? previousFile;
    // A modified `File` is unreadable, and uploading it would fail like a lost connection.
    await file
      .slice(0, 1)
      .arrayBuffer()
      .catch(() => {
        Object.assign(input, { value: "", required: true });
        element.hidden = false;
        input.focus();
        throw new Error(`${file.name} has changed or moved since it was chosen. Choose it again.`);
      });
    return file;
  }

  return { input, element, getFile };
}
