// The parts of a model's page that depend on the kind of its task.

import { createCard, createColumns } from "../components/layout.js";
import { createAsyncContent } from "../components/loading.js";
import { createPlotSwitch } from "../components/plot.js";
import { listColumns } from "./column-inputs.js";
import { buildFileExample, buildRowExample, buildSimulationExample } from "./examples.js";
import { createOperatorCard, listOperatorScores } from "./operator.js";
import { createOptimizeCard } from "./optimize.js";
import { createEquationsCard, describeNonconvergence, listPdeScores } from "./pde.js";
import {
  defineConfusionView,
  defineCurveView,
  defineFitView,
  defineSamplesView,
  defineSectionView,
  defineTrajectoriesView,
} from "./plots.js";
import { renderFileForm, renderPredictForm } from "./predict.js";
import { listMainScores } from "./scores.js";
import { renderSimulateForm } from "./simulate.js";

/** With more inputs, a network's curves omit too much to be the first view. */
const MAX_CURVE_FIRST_INPUTS = 3;

const createFormCard = (title, renderForm, { model, dataset, signal }, options) =>
  createCard(
    title,
    [],
    createAsyncContent(() => renderForm(model, dataset, signal, options), { signal }),
  );

// `createCards` takes `{ model, dataset, signal, curveQuery }`, where `dataset` may be null.
const DEFAULTS = {
  listScores: listMainScores,
  /** Returns the message of a failure that the page must show first, if there is one. */
  describeFailure: () => null,
  /** The card that states what the model is, above its constants. */
  createSummaryCard: () => null,
  createCards: (context) => createFormCard("Predict", renderFileForm, context),
  buildExample: buildFileExample,
  /** Returns the title of the network's card, or null if there is no one network to draw. */
  getNetworkTitle: () => "Network",
  supportsEdits: false,
};

const MODEL_KINDS = {
  regression: {
    createCards(context) {
      const { model, dataset, signal, curveQuery } = context;
      const inputs = listColumns(model, "input");
      const views = [defineFitView(model)];
      if (inputs.some((column) => column.type !== "category")) {
        const isFirst = !model.network || inputs.length <= MAX_CURVE_FIRST_INPUTS;
        views.splice(isFirst ? 0 : 1, 0, defineCurveView(model, curveQuery));
      }
      return [
        dataset && createPlotSwitch("Fit", views, signal),
        createColumns(
          createFormCard("Predict", renderPredictForm, context, { hasIntervals: true }),
          createOptimizeCard(model),
        ),
      ];
    },
    buildExample: buildRowExample,
    supportsEdits: true,
  },
  classification: {
    createCards: (context) => [
      createColumns(
        context.dataset &&
          createPlotSwitch("Fit", [defineConfusionView(context.model)], context.signal),
        createFormCard("Predict", renderPredictForm, context),
      ),
      createOptimizeCard(context.model),
    ],
    buildExample: buildRowExample,
    supportsEdits: true,
  },
  ode: {
    createCards(context) {
      const { model, dataset, signal, curveQuery } = context;
      const views = dataset && [
        defineTrajectoriesView(model, dataset),
        defineCurveView(model, curveQuery),
      ];
      return [
        views && createPlotSwitch("Fit", views, signal),
        createFormCard("Simulate", renderSimulateForm, context),
      ];
    },
    buildExample: buildSimulationExample,
    supportsEdits: true,
  },
  pde: {
    listScores: listPdeScores,
    describeFailure: describeNonconvergence,
    createSummaryCard: createEquationsCard,
    createCards(context) {
      const { model, signal } = context;
      const views = [
        defineSectionView(model, "solution", "Solution", "Each field over the domain."),
        defineSectionView(model, "residual", "Residual", "Each equation's relative residual."),
      ];
      return [
        createPlotSwitch("Over the domain", views, signal),
        createColumns(
          createFormCard("Predict", renderPredictForm, context),
          createOptimizeCard(model),
        ),
      ];
    },
    buildExample: buildRowExample,
    getNetworkTitle: ({ pde }) => (pde.windows.length ? null : "Network"),
  },
  operator: {
    listScores: listOperatorScores,
    createSummaryCard: createOperatorCard,
    createCards: (context) => [
      context.dataset &&
        createPlotSwitch("Fit", [defineSamplesView(context.model)], context.signal),
      createFormCard("Predict", renderFileForm, context, {
        help: "One row for each sample and point. A row with blank functions is only a point to predict at.",
        hasDerivatives: false,
      }),
    ],
    getNetworkTitle: () => "Branch network",
  },
};

export const getModelKind = ({ task }) => ({ ...DEFAULTS, ...MODEL_KINDS[task.kind] });
