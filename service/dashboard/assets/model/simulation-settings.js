// The settings of a simulation that concern the fitted constants and their uncertainty.

import { createField, createFieldGrid, createFields } from "../components/controls.js";
import { createDisclosure, createHint } from "../components/layout.js";
import { formatNumber } from "../format.js";
import { listConstants, listFittedSeries } from "./constants.js";

/** `getValue` returns the request's `series`, `constants`, `interval` and `include_noise`. */
export function createSimulationSettings(model) {
  const fittedSeries = listFittedSeries(model);
  const series = createField("series", undefined, {
    label: "Constants of",
    placeholder: "The population",
    options: fittedSeries,
  });
  const uncertainty = createFields("", ["interval", "include_noise"]);
  const { interval, include_noise: includeNoise } = uncertainty.fields;
  const constants = listConstants(model).map(([name, { value }]) => ({
    name,
    value,
    field: createField(`constants.${name}`, undefined, { label: name, type: "number" }),
  }));
  const seriesConstants = new Map(Object.entries(model.dynamics?.per_series ?? {}));

  function update() {
    includeNoise.element.hidden = !interval.getValue();
    for (const { name, value, field } of constants) {
      const label = series.getValue();
      const seriesValue = label && seriesConstants.get(name)?.series[label].value;
      field.input.placeholder = formatNumber(seriesValue ?? value);
    }
  }
  /** A trajectory that was not fitted has the population's constants. */
  function setSeries(label) {
    series.input.value = fittedSeries.includes(label) ? label : "";
    update();
  }
  const getValue = () => ({
    series: series.getValue(),
    constants: Object.fromEntries(constants.map(({ name, field }) => [name, field.getValue()])),
    ...(interval.getValue() && uncertainty.getValue()),
  });

  for (const { input } of [series, interval]) input.addEventListener("input", update);
  update();
  return {
    seriesElement: fittedSeries.length > 0 && series.element,
    intervalElement: interval.element,
    noiseElement: includeNoise.element,
    constantsElement:
      constants.length > 0 &&
      createDisclosure(
        "Change constants",
        false,
        createHint("A blank constant keeps its fitted value."),
        createFieldGrid(constants.map(({ field }) => field.element)),
      ),
    setSeries,
    getValue,
  };
}
