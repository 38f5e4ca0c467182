// The report on a model's fitted constants: intervals, correlations, statistics and subjects.

import {
  createCard,
  createDisclosure,
  createHint,
  createProperties,
  createTable,
  defineNameColumn,
  defineNumericColumn,
} from "../components/layout.js";
import { h } from "../dom.js";
import { formatCount, formatInterval, formatNumber, formatPercent, MISSING } from "../format.js";

const MAX_CORRELATED_CONSTANTS = 30;
const MAX_LISTED_SERIES = 500;
const STRONG_CORRELATION = 0.95;
const DISTRIBUTION_NAMES = {
  lognormal: "Log-normal",
  logitnormal: "Logit-normal",
  normal: "Normal",
};

/** Returns `[name, estimate]` pairs, whichever part of the card has them. */
export const listConstants = ({ formula, dynamics, pde }) =>
  Object.entries({ ...formula?.constants, ...dynamics?.constants, ...pde?.constants });

/** `template` is the text of the equations with the constants' names, if that is known. */
export function createConstantsCard(model, template) {
  const constants = listConstants(model);
  if (!constants.length) return null;
  const statistics = model.fit_statistics;
  const levels = new Map(
    (model.formula?.by_category ?? []).flatMap(({ column, constants }) =>
      Object.entries(constants).map(([level, name]) => [name, `${column} = ${level}`]),
    ),
  );
  const hasAny = (field) => constants.some(([, estimate]) => estimate[field]);
  const renderInterval = ([, { lower, upper, interval_method: method }]) =>
    method
      ? [formatInterval(lower, upper), method === "profile" && h("small", {}, "profile likelihood")]
      : MISSING;
  const columns = [
    defineNameColumn("Constant", ([name]) => levels.get(name)),
    defineNumericColumn("Value", ([, estimate]) => formatNumber(estimate.value, 7)),
    hasAny("unit") && {
      title: "Unit",
      renderCell: ([, { unit }]) => (unit === "1" ? "dimensionless" : (unit ?? MISSING)),
    },
    defineNumericColumn("Standard error", ([, estimate]) =>
      formatNumber(estimate.standard_error, 2),
    ),
    hasAny("interval_method") &&
      defineNumericColumn(
        statistics ? `${formatPercent(statistics.confidence, 4)} interval` : "Interval",
        renderInterval,
      ),
  ];
  return createCard(
    "Fitted constants",
    [],
    template && h("pre", { tabindex: 0 }, template),
    h(
      "div",
      { class: "report" },
      createTable("Fitted constants", columns.filter(Boolean), constants, { stacked: true }),
    ),
    constants.some(([, estimate]) => estimate.standard_error === null) &&
      createHint("A constant without a standard error is fixed, at a bound, or not identifiable."),
    statistics && [createStatistics(statistics), createCorrelations(statistics.correlations)],
  );
}

function createStatistics(statistics) {
  const format = (value, digits) => value !== null && formatNumber(value, digits);
  return createProperties({
    Observations: formatCount(statistics.observations),
    "Degrees of freedom": format(statistics.degrees_of_freedom, 3),
    "χ²": format(statistics.chi_square, 4),
    "Reduced χ²": format(statistics.reduced_chi_square, 3),
    "Log-likelihood": format(statistics.log_likelihood, 5),
    AIC: format(statistics.aic, 5),
    AICc: format(statistics.aicc, 5),
    BIC: format(statistics.bic, 5),
  });
}

function createCorrelations(correlations) {
  const allNames = Object.keys(correlations);
  const names = allNames.slice(0, MAX_CORRELATED_CONSTANTS);
  if (names.length < 2) return null;
  const isStrong = (a, b) => a !== b && Math.abs(correlations[a][b]) >= STRONG_CORRELATION;
  const defineColumn = (name) =>
    defineNumericColumn(name, ([other]) =>
      h(
        isStrong(name, other) ? "b" : "span",
        {},
        correlations[name][other].toFixed(3).replace("-", "−"),
      ),
    );
  const hasStrong = names.some((a) => names.some((b) => isStrong(a, b)));
  const columns = [defineNameColumn("Constant"), ...names.map(defineColumn)];
  return createDisclosure(
    "Correlations",
    hasStrong,
    h(
      "div",
      { class: "report" },
      createTable(
        "Correlations",
        columns,
        names.map((name) => [name]),
      ),
    ),
    hasStrong && createHint("The data determines a pair in bold much better together than apart."),
    allNames.length > names.length &&
      createHint(`The first ${names.length} of ${allNames.length}.`),
  );
}

/** The trajectories that have their own values of the `per_series` constants. */
export const listFittedSeries = ({ dynamics }) =>
  Object.keys(Object.values(dynamics?.per_series ?? {})[0]?.series ?? {});

export function createSeriesCard(model) {
  const labels = listFittedSeries(model);
  if (!labels.length) return null;
  const constants = Object.entries(model.dynamics.per_series);
  const renderEstimate = ({ value, standard_error: error }) => [
    formatNumber(value),
    error !== null && ` ± ${formatNumber(error, 2)}`,
  ];
  const populationColumns = [
    defineNameColumn("Constant"),
    defineNumericColumn("Population", ([, constant]) => renderEstimate(constant)),
    defineNumericColumn("Spread", ([, { spread, relative_spread: fraction }]) => [
      formatNumber(spread, 3),
      fraction !== null && ` (${formatPercent(fraction, 2)})`,
    ]),
    {
      title: "Distribution",
      renderCell: ([, { distribution }]) => DISTRIBUTION_NAMES[distribution],
    },
  ];
  const seriesColumns = [
    defineNameColumn(model.task.series),
    ...constants.map(([name, { series }]) =>
      defineNumericColumn(name, ([label]) => renderEstimate(series[label])),
    ),
  ];
  const rows = labels.slice(0, MAX_LISTED_SERIES).map((label) => [label]);
  return createCard(
    `Constants by ${model.task.series}`,
    [],
    h(
      "div",
      { class: "report" },
      createTable("Population", populationColumns, constants, { stacked: true }),
    ),
    createHint(
      "Values are ± one standard error. The spread is the standard deviation between series.",
    ),
    createDisclosure(
      "Each series",
      false,
      h("div", { class: "report" }, createTable("Each series", seriesColumns, rows)),
      labels.length > rows.length &&
        createHint(`The first ${rows.length} of ${formatCount(labels.length)}.`),
    ),
  );
}
