// Forms, buttons and dialogs that display the progress and the errors of their own actions.

import { deleteResource } from "../api.js";
import { createId, h, setChildren } from "../dom.js";
import { findInput } from "../messages.js";
import { createAlert, createToolbar } from "./layout.js";

const COPIED_MILLISECONDS = 1500;

export const createButton = (text, onclick, attributes = {}) =>
  h("button", { type: "button", onclick, ...attributes }, text);

/** Runs `action` unless it is already running. The button stays enabled, to keep the focus. */
async function runAction(button, action, showError) {
  if (button.ariaBusy) return;
  button.ariaBusy = "true";
  showError(null);
  try {
    await action();
  } catch (error) {
    if (error.name !== "AbortError") showError(error);
  } finally {
    button.ariaBusy = null;
  }
}

function revealInput(input) {
  for (let details = input; (details = details.parentElement?.closest("details"));) {
    details.open = true;
  }
}

/**
 * Returns `{ element, showError }`. `output` is the element that shows the result of `onSubmit`:
 * it is marked stale when an input changes, and emptied when a submission fails.
 */
export function createForm({ submitLabel, onSubmit, secondaryActions, output }, ...content) {
  const button = h("button", { class: "primary" }, submitLabel);
  const alertContainer = h("div");
  const element = h(
    "form",
    { class: "stack" },
    content,
    alertContainer,
    createToolbar(button, secondaryActions),
  );

  function showError(error) {
    setChildren(alertContainer, error && createAlert(error, { form: element }));
    for (const input of element.querySelectorAll("[aria-invalid]")) input.ariaInvalid = null;
    for (const input of (error?.fieldErrors ?? []).map(({ path }) => findInput(element, path))) {
      if (!input) continue;
      input.ariaInvalid = "true";
      revealInput(input);
    }
    if (error && output) setChildren(output);
  }
  async function submit() {
    await onSubmit();
    output?.classList.remove("stale");
  }

  element.addEventListener("submit", (event) => {
    event.preventDefault();
    runAction(button, submit, showError);
  });
  // The browser can only focus an invalid input that is visible.
  element.addEventListener("invalid", (event) => revealInput(event.target), { capture: true });
  element.addEventListener("input", () => {
    showError(null);
    output?.classList.add("stale");
  });
  return { element, showError };
}

/** A button that runs an asynchronous `action`, with any error below it. */
export function createAction(text, action, attributes = {}) {
  const alertContainer = h("div");
  const showError = (error) => setChildren(alertContainer, error && createAlert(error));
  const button = createButton(text, () => runAction(button, action, showError), attributes);
  return h("div", { class: "action" }, button, alertContainer);
}

export function createCopyButton(text, getContent) {
  // Browsers expose the clipboard only to HTTPS and loopback pages.
  if (!navigator.clipboard) return null;
  const element = createAction(text, async () => {
    await navigator.clipboard.writeText(getContent());
    setChildren(element.firstChild, "Copied");
    setTimeout(() => setChildren(element.firstChild, text), COPIED_MILLISECONDS);
  });
  return element;
}

/** Opens a modal dialog, which runs `onConfirm` and closes unless that fails. */
export function openConfirmation({ title, description, confirmLabel, onConfirm }) {
  const titleId = createId();
  const cancelButton = createButton("Cancel", () => dialog.close(), { autofocus: true });
  const onSubmit = () => onConfirm().then(() => dialog.close());
  const form = createForm(
    { submitLabel: confirmLabel, onSubmit, secondaryActions: cancelButton },
    h("h2", { id: titleId }, title),
    h("p", {}, description),
  );
  const dialog = h(
    "dialog",
    { "aria-labelledby": titleId, onclose: () => dialog.remove() },
    form.element,
  );
  // As a child of `main`, the dialog is removed on navigation and on sign-out.
  document.querySelector("main").append(dialog);
  dialog.showModal();
}

/** Deletes `collection/id` after a confirmation, and then shows the collection's list. */
export function createDeleteButton(collection, id, name, consequences) {
  const confirmation = {
    title: `Delete “${name}”?`,
    description: `${consequences} This cannot be undone.`,
    confirmLabel: `Delete ${collection.replace(/s$/, "")}`,
    onConfirm: () =>
      deleteResource(`${collection}/${id}`).then(() => location.replace(`#/${collection}`)),
  };
  return createButton("Delete", () => openConfirmation(confirmation), { class: "danger" });
}
