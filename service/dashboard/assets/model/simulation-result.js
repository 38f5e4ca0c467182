// A simulation's charts and its CSV file.

import { saveBlob } from "../api.js";
import { createChart } from "../components/chart.js";
import { createCheckbox } from "../components/controls.js";
import { createButton } from "../components/forms.js";
import { createHint, createNotices } from "../components/layout.js";
import { h } from "../dom.js";
import { formatAssignments } from "../format.js";

const MAX_CHARTED_SERIES = 6;
const MAX_MARKERS = 400;

/** `times` are the requested times as numbers. `getMarkers(name)` returns a state's measurements. */
export function renderSimulation(simulation, options) {
  const { times, timeColumn, controlValues, hiddenNames, getMarkers } = options;
  const stateValues = Object.entries(simulation.states);
  const hasTimestamps = timeColumn.type === "datetime";
  const xLabel = hasTimestamps ? `${timeColumn.name} (UTC)` : timeColumn.name;
  const getBounds = (name) =>
    simulation.lower && Object.hasOwn(simulation.lower, name)
      ? [simulation.lower[name], simulation.upper[name]]
      : [];
  const toSeries = ([name, values]) => {
    const markers = getMarkers(name);
    const stride = Math.ceil(markers.length / MAX_MARKERS);
    const [lower = [], upper] = getBounds(name);
    return {
      name,
      points: values.map((value, index) => [times[index], value]),
      markers: markers.filter((_, index) => index % stride === 0),
      band: lower.map((value, index) => [times[index], value, upper[index]]),
    };
  };
  function drawChart(subject, entries, height) {
    const chart = createChart({ label: `The ${subject} over time`, xLabel, hasTimestamps, height });
    const series = entries.slice(0, MAX_CHARTED_SERIES).map(toSeries);
    chart.setSeries(series);
    return { ...chart, series };
  }
  // A hidden state, such as a dose's depot, is often on another scale than the measured ones.
  const { measured = [], hidden = [] } = Object.groupBy(stateValues, ([name]) =>
    hiddenNames.includes(name) ? "hidden" : "measured",
  );
  const stateChart = drawChart("simulated states", measured, 280);
  const logCheckbox = createCheckbox("Logarithmic scale", false);
  logCheckbox.input.addEventListener("input", () =>
    stateChart.setSeries(stateChart.series, { logarithmic: logCheckbox.getValue() }),
  );

  const boundValues = stateValues.flatMap(([name]) =>
    getBounds(name).map((values, index) => [`${name}_${index ? "upper" : "lower"}`, values]),
  );
  const csvColumns = [
    [timeColumn.name, simulation.times],
    ...stateValues,
    ...boundValues,
    ...controlValues,
  ];
  const csvButton = createButton("Download the path as CSV", () =>
    saveBlob(createCsv(csvColumns), "simulation.csv"),
  );
  return [
    createNotices(simulation.warnings),
    stateChart.element,
    hidden.length > 0 && drawChart("hidden states", hidden, 160).element,
    controlValues.length > 0 && drawChart("controls", controlValues, 140).element,
    createHint(
      stateChart.series.some((series) => series.markers.length) &&
        "Lines are simulated, and dots are measured. ",
      simulation.constants && `Simulated with ${formatAssignments(simulation.constants)}. `,
      [measured, hidden].some((entries) => entries.length > MAX_CHARTED_SERIES) &&
        `A chart shows its first ${MAX_CHARTED_SERIES} states. The CSV has all ${stateValues.length}.`,
    ),
    h("div", { class: "toolbar justified" }, csvButton, logCheckbox.element),
  ];
}

/** `columns` are `[name, values]` pairs. The first determines the number of rows. */
function createCsv(columns) {
  // A spreadsheet would evaluate a name that starts like a formula.
  const formatName = ([name]) =>
    `"${name.replace(/^(?=\s*[=+@-]|[\t\r])/, "'").replaceAll('"', '""')}"`;
  const rows = columns[0][1].map((_, index) => columns.map(([, values]) => values[index]));
  const lines = [columns.map(formatName), ...rows].map((row) => `${row.join(",")}\r\n`);
  return new Blob(lines, { type: "text/csv" });
}
