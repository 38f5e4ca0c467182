// Cached lookups of the resources that a run, model or comparison refers to.

import { fetchJson } from "../api.js";
import { createSessionCache } from "../session.js";
import { createLink } from "./layout.js";

const cache = createSessionCache();

/** Fetches an immutable field. Resolves to undefined if the resource has been deleted. */
function fetchCached(path, selectField) {
  function handleError(error) {
    if (error.status === 404) return undefined;
    cache.delete(path);
    throw error;
  }
  if (!cache.has(path)) cache.set(path, fetchJson(path).then(selectField, handleError));
  return cache.get(path);
}

export const fetchDatasetName = async ({ dataset_id: id }) =>
  id && fetchCached(`datasets/${id}`, (dataset) => dataset.name);

export const fetchModelSeed = async ({ run_id: id }) =>
  id && fetchCached(`runs/${id}`, (run) => run.spec.seed);

export async function createDatasetLink(resource) {
  const name = await fetchDatasetName(resource);
  return name && createLink(`datasets/${resource.dataset_id}`, name);
}
