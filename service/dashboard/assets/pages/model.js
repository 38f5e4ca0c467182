// A model's page.

import { fetchJson } from "../api.js";
import { createDeleteButton } from "../components/forms.js";
import { createHeading, createLink } from "../components/layout.js";
import { createDatasetLink, fetchModelSeed } from "../components/related.js";
import { formatLocalTime, formatModelType } from "../format.js";
import { renderModelView } from "../model/view.js";
import { formatTaskTitle } from "../task-kinds.js";

export async function renderModelPage({ id, signal }) {
  const model = await fetchJson(`models/${id}`, { signal });
  const [datasetLink, seed] = await Promise.all([createDatasetLink(model), fetchModelSeed(model)]);
  const hasRun = Number.isInteger(seed);
  const title = model.name ?? formatTaskTitle(model.task);
  const details = [
    formatModelType(model),
    hasRun && `Seed ${seed}`,
    datasetLink,
    hasRun && createLink(`runs/${model.run_id}`, "Its run"),
    model.parent_id && createLink(`models/${model.parent_id}`, "Parent model"),
    formatLocalTime(model.created_at),
  ];
  const actions = createDeleteButton(
    "models",
    model.id,
    title,
    "Requests that use its id will fail.",
  );
  return [createHeading(title, { details, actions }), await renderModelView(model, signal)];
}
