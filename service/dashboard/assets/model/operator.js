// An operator model's error over whole samples, and its parts.

import { createCard, createProperties } from "../components/layout.js";
import { h } from "../dom.js";
import { formatArchitecture, formatCount, formatNumber, formatQuantity } from "../format.js";
import { listMainScores } from "./scores.js";

export function listOperatorScores(model) {
  const describeError = ([name, error]) => [
    `Relative error of ${name}`,
    error !== null && [formatNumber(error, 3), h("small", {}, "mean L2 over held-out samples")],
  ];
  const errors = Object.entries(model.operator.relative_error).map(describeError);
  return { ...Object.fromEntries(errors), ...listMainScores(model) };
}

export function createOperatorCard({ operator, network }) {
  const joinEntries = (object, formatEntry) => Object.entries(object).map(formatEntry).join(", ");
  const properties = {
    Samples: formatCount(operator.samples),
    Sensors: joinEntries(
      operator.sensors,
      ([name, count]) => `${name} at ${formatQuantity(count, "point")}`,
    ),
    Transforms: joinEntries(operator.transforms, ([name, transform]) => `${transform} of ${name}`),
    Components: `${operator.input_components} in, ${operator.output_components} out`,
    Branch: operator.is_linear ? "Linear map" : formatArchitecture(network),
    Trunk: `${formatArchitecture(operator.trunk)}; ${formatQuantity(operator.trunk_parameters, "parameter")}`,
    Symmetries: operator.symmetries.join(", "),
  };
  return createCard("Operator", [], createProperties(properties));
}
