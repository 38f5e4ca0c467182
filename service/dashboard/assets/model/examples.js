// Example requests to a model, as `{ route, body }`. Without a `body`, the request sends a file.

import { formatTimestamp } from "../format.js";
import { getTypicalValue, listColumns } from "./column-inputs.js";

const mapColumns = (columns, getValue = getTypicalValue) =>
  Object.fromEntries(columns.map((column) => [column.name, getValue(column)]));

export const buildFileExample = () => ({ route: "predict" });

export const buildRowExample = (model) => ({
  route: "predict",
  body: { rows: [mapColumns(listColumns(model, "input"))] },
});

export function buildSimulationExample(model) {
  const [{ type, minimum, maximum }] = listColumns(model, "time");
  const times = [minimum, maximum].map((time) =>
    type === "datetime" ? formatTimestamp(time) : time,
  );
  const body = {
    initial: mapColumns(listColumns(model, "state", "constant")),
    times,
    controls: mapColumns(listColumns(model, "control"), (column) =>
      times.map(() => getTypicalValue(column)),
    ),
  };
  return { route: "simulate", body };
}
