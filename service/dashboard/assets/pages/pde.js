// The page that sets up a PDE without measurements.

import { createCard, createHeading, createLink } from "../components/layout.js";
import { createSetupForm, restoreRunSettings } from "../setup/form.js";

/** With `?from_run=ID`, the form starts from that run's settings. */
export async function renderPdePage({ query, signal }) {
  await restoreRunSettings(query, signal);
  const details = [
    ["To fit its constants to measurements, ", createLink("", "add a file"), " first."],
  ];
  const card = createCard("Equations and conditions", [], createSetupForm(signal));
  card.classList.add("form-card");
  return [createHeading("Solve a PDE", { details }), card];
}
