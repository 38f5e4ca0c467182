// How well the data singles out a formula's form, and the measurement that would decide it.

import {
  createDisclosure,
  createHint,
  createTable,
  defineNumericColumn,
} from "../components/layout.js";
import { h } from "../dom.js";
import { formatAssignments, formatNumber, formatPercent } from "../format.js";

/** Below this probability, the rivals are listed without a click. */
const CONFIDENT_PROBABILITY = 0.9;

export const renderCertainty = ({ certainty, display }) =>
  Object.entries(certainty).map(([name, { probability, rivals, next_measurement: next }]) => {
    const summary = `The form for ${name} has a probability of ${formatPercent(probability, 2)} among those found`;
    if (!rivals.length) return createHint(`${summary}.`);
    const forms = [{ display: display[name], probability }, ...rivals];
    const columns = [
      { title: "Form", className: "name wide", renderCell: (form) => h("code", {}, form.display) },
      defineNumericColumn("Probability", (form) => formatPercent(form.probability, 2)),
      next &&
        defineNumericColumn("At the next measurement", (form) =>
          formatNumber(next.predictions[forms.indexOf(form)]),
        ),
    ];
    return createDisclosure(
      summary,
      probability < CONFIDENT_PROBABILITY,
      createTable(`Forms for ${name}`, columns.filter(Boolean), forms, { stacked: true }),
      next &&
        h(
          "p",
          {},
          "Measure next at ",
          h("b", {}, formatAssignments(next.inputs)),
          next.is_extrapolation && ", outside the data's range",
          `. There the forms differ by ${formatNumber(next.separation, 2)} standard deviations of the noise.`,
        ),
    );
  });
