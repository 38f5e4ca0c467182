// Asks the server to check a run's settings, and to list the constants of its expressions.

import { postJson } from "../api.js";

/** The constants' settings are checked on submission, when the preview has given each its row. */
export function fetchPreview(
  { dataset_id, task, formula, network, split, training, seed },
  signal,
) {
  const body = {
    dataset_id,
    task: { ...task, per_series: undefined },
    formula,
    network,
    split,
    training,
    seed,
  };
  return postJson("run-previews", { ...body, check_constants: false }, { signal });
}
