// A comparison's page: its table and plot, which update as its runs end.

import { downloadFile, fetchJson, postJson } from "../api.js";
import { createAction, createDeleteButton } from "../components/forms.js";
import {
  createBadge,
  createCard,
  createColumns,
  createHeading,
  createHint,
  createLink,
  createNotices,
  createStack,
  createTable,
  defineNumericColumn,
} from "../components/layout.js";
import { isActive } from "../components/list.js";
import { pollUpdates } from "../components/loading.js";
import { createPlotCard } from "../components/plot.js";
import { createDatasetLink } from "../components/related.js";
import { h, setChildren, updateChildren } from "../dom.js";
import {
  ARCHITECTURE_NAMES,
  formatCount,
  formatDuration,
  formatIdentifier,
  formatLocalTime,
  formatNumber,
  formatQuantity,
  formatPercent,
  MISSING,
} from "../format.js";
import { formatTaskTitle, getTaskKind } from "../task-kinds.js";

const POLL_MILLISECONDS = 1000;
const CRITERION_NAMES = { aicc: "AICc", aic: "AIC" };

export async function renderComparisonPage({ id, signal }) {
  const path = `comparisons/${id}`;
  let comparison = await fetchJson(path, { signal });
  const datasetLink = await createDatasetLink(comparison);
  const status = h("span", { role: "status" });
  const cancelButton = createAction("Cancel comparison", () => postJson(`${path}/cancel`));
  const progress = h("progress", { "aria-label": "Runs that have ended" });
  const [alertContainer, plotContainer, scalingContainer] = [h("div"), h("div"), h("div")];
  const resultsContainer = createStack();
  const runsLink = createLink(`runs?comparison_id=${id}`);
  let plot;

  function showComparison() {
    const { queued = 0, running = 0, succeeded = 0 } = comparison.runs;
    const runCount = Object.values(comparison.runs).reduce((sum, count) => sum + count, 0);
    setChildren(status, createBadge(comparison.status));
    setChildren(
      runsLink,
      `${formatCount(succeeded)} of ${formatQuantity(runCount, "run")} succeeded`,
    );
    Object.assign(progress, { max: runCount || 1, value: runCount - queued - running });
    cancelButton.hidden = progress.hidden = !isActive(comparison);
    updateChildren(
      resultsContainer,
      (comparison.ranking ? renderRanking : renderResults)(comparison),
    );
    setChildren(scalingContainer, renderScaling(comparison));
    if (plot) plot.redraw();
    else if (
      !comparison.ranking &&
      comparison.results.some((result) => result.held_out_error !== null)
    ) {
      const alt =
        "Each network's held-out error against its parameters. The table has the figures.";
      plot = createPlotCard("Error against parameters", `${path}/plots/errors`, { alt, signal });
      setChildren(plotContainer, plot.element);
    }
  }

  async function updateComparison() {
    const previousCounts = JSON.stringify(comparison.runs);
    comparison = await fetchJson(path, { signal });
    if (JSON.stringify(comparison.runs) !== previousCounts) showComparison();
    return isActive(comparison);
  }

  showComparison();
  if (isActive(comparison))
    pollUpdates(updateComparison, { interval: POLL_MILLISECONDS, alertContainer, signal });
  const title = comparison.name ?? `Comparison: ${formatTaskTitle(comparison.task)}`;
  const details = [status, datasetLink, runsLink, formatLocalTime(comparison.created_at)];
  const consequences = "Unfinished runs are canceled. Its runs and models are kept.";
  const actions = [cancelButton, createDeleteButton("comparisons", id, title, consequences)];
  const csvButton = createAction(
    "CSV",
    () => downloadFile(`${path}/results.csv`, "comparison.csv"),
    {
      "aria-label": "Download the results as CSV",
    },
  );
  return [
    createHeading(title, { details, actions }),
    alertContainer,
    progress,
    createCard("Results", csvButton, resultsContainer),
    plotContainer,
    scalingContainer,
  ];
}

const describeFailures = (results) =>
  results
    .filter((result) => result.failed)
    .map(
      ({ label, failed, error }) => `${label}: ${formatQuantity(failed, "run")} failed. ${error}`,
    );

/** Typed equations, best first. Those that are not ranked, or not fitted yet, follow. */
function renderRanking({ ranking, results }) {
  const ranks = new Map(ranking.equations.map((rank) => [rank.label, rank]));
  const resultsByLabel = new Map(results.map((result) => [result.label, result]));
  const rows = [...new Set([...ranks.keys(), ...resultsByLabel.keys()])].map((label) => ({
    ...resultsByLabel.get(label),
    ...ranks.get(label),
  }));
  const criterion = CRITERION_NAMES[ranking.criterion];
  const defineStatisticColumn = (title, name, digits) =>
    rows.some((row) => Number.isFinite(row.statistics?.[name])) &&
    defineNumericColumn(title, (row) => formatNumber(row.statistics?.[name], digits));
  const columns = [
    {
      title: "Equation",
      className: "name",
      renderCell: ({ label, model_id: id }) => (id ? createLink(`models/${id}`, label) : label),
    },
    defineNumericColumn("Weight", ({ weight }) =>
      weight === undefined ? MISSING : formatPercent(Math.round(1000 * weight) / 1000),
    ),
    defineNumericColumn(`Δ${criterion}`, (row) => formatNumber(row.delta, 3)),
    defineStatisticColumn(criterion, ranking.criterion, 5),
    defineStatisticColumn("BIC", "bic", 5),
    defineStatisticColumn("Reduced χ²", "reduced_chi_square", 3),
    defineNumericColumn("Training RMSE", (row) => formatNumber(row.train.median, 3)),
    defineStatisticColumn("Parameters", "parameters"),
  ];
  return [
    createTable("Ranking", columns.filter(Boolean), rows, { stacked: true }),
    createHint(
      `A weight is an equation's share of the evidence. A Δ${criterion} under 2 is no evidence against it, and over 10 is decisive. The parameters include those of the noise model.`,
    ),
    createNotices([...describeFailures(results), ...ranking.warnings]),
  ];
}

function renderResults({ task, metric, results }) {
  const metricName = metric === "log_loss" ? "log loss" : getTaskKind(task).errorName;
  const formatSeedRange = ({ held_out: { minimum, maximum } }) =>
    minimum === null ? MISSING : `${formatNumber(minimum, 3)} to ${formatNumber(maximum, 3)}`;
  const renderModelLink = ({ model_id: id, succeeded }) =>
    id && createLink(`models/${id}`, succeeded > 1 ? `Best of ${succeeded} seeds` : "Open");
  const columns = [
    {
      title: "Network",
      className: "name",
      renderCell: ({ label, pareto }) => [label, pareto && h("small", {}, "Pareto front")],
    },
    defineNumericColumn(`Held-out ${metricName}`, (result) =>
      h(result.pareto ? "b" : "span", {}, formatNumber(result.held_out_error, 3)),
    ),
    defineNumericColumn("Over seeds", formatSeedRange),
    defineNumericColumn("Parameters", (result) => formatCount(result.parameters)),
    defineNumericColumn("Edges", (result) => formatCount(result.edges), "secondary"),
    defineNumericColumn("Bytes", (result) => formatCount(result.bytes), "secondary"),
    defineNumericColumn("Time", (result) => formatDuration(result.seconds)),
    { title: "Model", renderCell: renderModelLink },
  ];
  return [
    createTable("Results", columns, results, { stacked: true }),
    createHint(
      "Medians over seeds. No network is both smaller and better than one on the Pareto front.",
    ),
    createNotices([...describeFailures(results), ...results.flatMap(describeIncompleteRuns)]),
  ];
}

function describeIncompleteRuns({ label, cut_short: cutShort, untrained }) {
  const describeStop = ([reason, count]) =>
    `${label}: ${formatQuantity(count, "run")} stopped early (${formatIdentifier(reason)}).`;
  return [
    ...Object.entries(cutShort).map(describeStop),
    ...(untrained
      ? [`${label}: ${formatQuantity(untrained, "run")} did not train, and rank last.`]
      : []),
  ];
}

function renderScaling({ orders, savings }) {
  if (!orders.length) return null;
  const defineKindColumn = (title, field) => ({
    title,
    renderCell: (row) => ARCHITECTURE_NAMES[row[field]] ?? row[field],
  });
  const orderColumns = [
    defineKindColumn("Kind", "kind"),
    defineNumericColumn("Order", (row) => row.order.toFixed(2)),
    defineNumericColumn("Sizes fitted", (row) => formatCount(row.points)),
  ];
  const savingColumns = [
    defineKindColumn("Kind", "kind"),
    defineNumericColumn("Times fewer", (row) => row.factor.toFixed(1)),
    defineKindColumn("Than", "than"),
    defineNumericColumn("At an error of", (row) => formatNumber(row.error, 2)),
  ];
  const hint = createHint("At order 2, twice the parameters give a quarter of the error.");
  return createColumns(
    createCard("How error falls with size", [], createTable("Orders", orderColumns, orders), hint),
    savings.length > 0 &&
      createCard(
        "Parameters needed for the same error",
        [],
        createTable("Savings", savingColumns, savings),
      ),
  );
}
