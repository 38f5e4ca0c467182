// A run's loss chart and training statistics, updated live.

import { h, setChildren } from "../dom.js";
import { formatCount, formatDuration, formatIdentifier } from "../format.js";
import { getTaskKind } from "../task-kinds.js";
import { createChart } from "./chart.js";
import {
  createCard,
  createHint,
  createProperties,
  createSpinner,
  createStack,
  createToolbar,
} from "./layout.js";
import { isActive } from "./list.js";
import { createPlotDownloads } from "./plot.js";

const REDRAW_MILLISECONDS = 250;
const QUEUED_MESSAGE =
  "Waiting for a free worker. A newly installed one first compiles its kernels, once.";
const FOLDS_MESSAGE = "The folds train first, and then the model on all rows.";
const STOP_REASONS = {
  converged: "Convergence",
  early_stop: "Early stopping",
  max_steps: "The step limit",
  max_seconds: "The time limit",
  canceled: "Cancellation",
  diverged: "Divergence",
};

export function createLossCard({ id, spec }, signal) {
  const lossName = getTaskKind(spec.task).lossName;
  const chart = createChart({ label: `The ${lossName} at each step`, xLabel: "Step" });
  const series = ["Training loss", "Validation loss"].map((name) => ({ name, points: [] }));
  const [statistics, spinnerContainer] = [h("div"), h("div")];
  const caption = createHint(
    `The ${lossName} of the candidate being trained at each step; the lines break between stages. `,
    "The held-out score is that of the selected model, so it differs.",
  );
  const results = createStack(statistics, chart.element, caption);
  const downloads = createToolbar(createPlotDownloads("Loss", `runs/${id}/plots/loss`));
  const element = createCard("Training", downloads, spinnerContainer, results);
  let run, lastStep, lastStepTime, redrawTimer;

  function redraw() {
    clearTimeout(redrawTimer);
    redrawTimer = null;
    element.hidden = !lastStep && !isActive(run);
    results.hidden = downloads.hidden = !lastStep;
    spinnerContainer.hidden = Boolean(lastStep);
    if (!lastStep) return;
    // A typed fit may report a single step, which makes no curve.
    chart.element.hidden = caption.hidden = series[0].points.length < 2;
    const { steps, seconds, optimizer, stop_reason: stopReason } = run.metrics ?? {};
    const secondsSinceStep = isActive(run) ? (performance.now() - lastStepTime) / 1000 : 0;
    chart.setSeries(series, { logarithmic: true, showLastValues: isActive(run) });
    const properties = {
      Stage: isActive(run) && formatIdentifier(lastStep.stage),
      Steps: formatCount(steps ?? lastStep.step),
      Time: formatDuration(seconds ?? lastStep.seconds + secondsSinceStep),
      Optimiser: optimizer?.toUpperCase(),
      "Stopped by": STOP_REASONS[stopReason],
    };
    setChildren(statistics, createProperties(properties));
    // The elapsed time also advances during stages that report no steps.
    if (isActive(run) && !signal.aborted) redrawTimer = setTimeout(redraw, REDRAW_MILLISECONDS);
  }

  function addStep(step) {
    [lastStep, lastStepTime] = [step, performance.now()];
    series[0].points.push([step.step, step.train_loss, step.stage]);
    series[1].points.push([step.step, step.held_out_loss, step.stage]);
    redrawTimer ??= setTimeout(redraw, REDRAW_MILLISECONDS);
  }

  function setRun(updatedRun) {
    run = updatedRun;
    const queuedMessage = spec.split.folds ? FOLDS_MESSAGE : QUEUED_MESSAGE;
    setChildren(
      spinnerContainer,
      createSpinner(run.status === "queued" ? queuedMessage : "Preparing the data"),
    );
    redraw();
  }

  return { element, addStep, setRun };
}
