// Aliases: stable names that point at models.

import { deleteResource, fetchJson, sendRequest } from "../api.js";
import { labelControl } from "../components/controls.js";
import { createButton, createForm, openConfirmation } from "../components/forms.js";
import {
  createCard,
  createDisclosure,
  createLink,
  createStack,
  createTable,
  createToolbar,
} from "../components/layout.js";
import { loadInto } from "../components/loading.js";
import { h } from "../dom.js";
import { formatLocalTime } from "../format.js";

async function fetchAliases(signal) {
  const aliases = [];
  for (let hasMore = true; hasMore;) {
    const page = await fetchJson("aliases", {
      query: { limit: 1000, after: aliases.at(-1)?.id },
      signal,
    });
    aliases.push(...page.data);
    hasMore = page.has_more;
  }
  return aliases;
}

/** Shows `renderAliases(aliases, reload)`, and returns `{ element, reload }`. */
function createAliasView(renderAliases, signal) {
  const element = createStack();
  const render = async () => renderAliases(await fetchAliases(signal), reload);
  const reload = () => loadInto(element, render, { placeholder: null, signal });
  reload();
  return { element, reload };
}

function createRemoveButton({ name }, onRemoved) {
  const confirmation = {
    title: `Remove the alias “${name}”?`,
    description: "Requests that use this name will fail. Its model is kept.",
    confirmLabel: "Remove alias",
    onConfirm: () => deleteResource(`aliases/${name}`).then(onRemoved),
  };
  return createButton("Remove", () => openConfirmation(confirmation), {
    class: "quiet",
    "aria-label": `Remove the alias ${name}`,
  });
}

/** All of the workspace's aliases. It is empty if there are none. */
export function createAliasesCard(signal) {
  function renderAliases(aliases, reload) {
    const columns = [
      {
        title: "Alias",
        className: "name",
        renderCell: (alias) => createLink(`models/${alias.model_id}`, alias.name),
      },
      { title: "Updated", renderCell: (alias) => formatLocalTime(alias.updated_at) },
      { title: "Action", renderCell: (alias) => createRemoveButton(alias, reload) },
    ];
    return (
      aliases.length > 0 &&
      createCard("Aliases", [], createTable("Aliases", columns, aliases, { stacked: true }))
    );
  }
  return createAliasView(renderAliases, signal).element;
}

/** One model's aliases, and a form that points another at it. */
export function createAliasEditor(modelId, signal) {
  const renderAliases = (aliases, reload) =>
    aliases
      .filter((alias) => alias.model_id === modelId)
      .map((alias) =>
        createToolbar("Alias", h("code", {}, alias.name), createRemoveButton(alias, reload)),
      );
  const view = createAliasView(renderAliases, signal);
  const input = h("input", {
    required: true,
    maxlength: 100,
    pattern: String.raw`[A-Za-z0-9][A-Za-z0-9._\-]*`,
    title: "Letters, digits, dots, underscores and hyphens",
  });

  async function onSubmit() {
    const name = input.value;
    async function setAlias() {
      await sendRequest(`aliases/${name}`, { method: "PUT", json: { model_id: modelId } });
      input.value = "";
      await view.reload();
    }
    const existing = (await fetchAliases(signal)).find((alias) => alias.name === name);
    if (!existing || existing.model_id === modelId) return setAlias();
    openConfirmation({
      title: `Move the alias “${name}”?`,
      description: "It points at another model. Requests that use it will get this model instead.",
      confirmLabel: "Move alias",
      onConfirm: setAlias,
    });
  }

  const help = "Use it in place of the id, and move it to a retrained model later.";
  const form = createForm(
    { submitLabel: "Set the alias", onSubmit },
    labelControl("Alias", input, help),
  );
  return [view.element, createDisclosure("Give it an alias", false, form.element)];
}
