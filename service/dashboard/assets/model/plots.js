// The plots of a model against its data, as views for `createPlotSwitch`.

import {
  createField,
  createFieldGrid,
  createNumberInput,
  labelControl,
} from "../components/controls.js";
import { createButton } from "../components/forms.js";
import { createToolbar } from "../components/layout.js";
import { formatInterval } from "../format.js";
import { listColumns } from "./column-inputs.js";

const SERIES_PER_PLOT = 6;
const PLOTTED_COORDINATE_COUNT = 2;

export const defineFitView = ({ id }) => ({
  title: "Predicted against actual",
  path: `models/${id}/plots/fit`,
  alt: "Predictions against actual values, and their residuals.",
});

export const defineConfusionView = (model) => ({
  ...defineFitView(model),
  title: "Confusion matrix",
  alt: "How often each class is predicted for each actual class.",
});

export const defineSamplesView = ({ id }) => ({
  title: "Best, median and worst samples",
  path: `models/${id}/plots/samples`,
  alt: "The operator's predictions against the data, for three samples.",
});

/** The options are written to `query`, which the report's download shares. */
export function defineCurveView(model, query) {
  const listNames = (...roles) =>
    listColumns(model, ...roles)
      .filter((column) => column.type !== "category")
      .map((column) => column.name);
  const choices = { x: listNames("input"), y: listNames("target", "state") };
  function createOptions(redraw) {
    const createOption = (name) => {
      const field = createField(
        `curve.${name}`,
        query[name],
        choices[name] && { options: choices[name] },
      );
      field.input.addEventListener("change", () => {
        query[name] = field.getValue();
        redraw();
      });
      return field.element;
    };
    const axes = ["x", "y"].filter((axis) => choices[axis].length > 1);
    return createFieldGrid([...axes, "xscale", "yscale", "interval"].map(createOption));
  }
  const alt = "The data with the fitted curve, its bands and the residuals.";
  return { title: "Curve", path: `models/${model.id}/plots/curve`, alt, query, createOptions };
}

export function defineTrajectoriesView({ id, task }, dataset) {
  const seriesColumn = dataset.columns.find((column) => column.name === task.series);
  // `distinct` is null above 1,000.
  const seriesCount = seriesColumn ? (seriesColumn.distinct ?? Infinity) : 1;
  const query = { series_offset: 0 };
  function createOptions(redraw) {
    const createPageButton = (text, step) =>
      createButton(text, () => {
        query.series_offset += step;
        updateButtons();
        redraw();
      });
    const buttons = [
      createPageButton("Previous series", -SERIES_PER_PLOT),
      createPageButton("Next series", SERIES_PER_PLOT),
    ];
    function updateButtons() {
      buttons[0].disabled = query.series_offset === 0;
      buttons[1].disabled = query.series_offset + SERIES_PER_PLOT >= seriesCount;
    }
    updateButtons();
    return seriesCount > SERIES_PER_PLOT && createToolbar(buttons);
  }
  const alt = "The measurements, with the model's simulation and forecast.";
  return {
    title: "Trajectories",
    path: `models/${id}/plots/trajectories`,
    alt,
    query,
    createOptions,
  };
}

/** A PDE's `solution` or `residual`, on a section that fixes any of its coordinates. */
export function defineSectionView(model, name, title, alt) {
  const coordinates = listColumns(model, "input");
  const query = { at: [] };
  function createOptions(redraw) {
    const placeholder = coordinates.length > PLOTTED_COORDINATE_COUNT ? "automatic" : "all";
    const inputs = coordinates.map(() => createNumberInput({ placeholder, onchange }));
    function onchange() {
      query.at = inputs.flatMap(({ value }, index) =>
        value ? `${coordinates[index].name}:${value}` : [],
      );
      redraw();
    }
    const labelInput = (column, index) =>
      labelControl(
        `At ${column.name}`,
        inputs[index],
        formatInterval(column.minimum, column.maximum),
      );
    return coordinates.length > 1 && createFieldGrid(coordinates.map(labelInput));
  }
  return { title, path: `models/${model.id}/plots/${name}`, alt, query, createOptions };
}
