// Infers an ODE task from the names of a dataset's columns and its first rows.

import { getTime, groupTrajectories } from "../trajectories.js";

const MAX_CANDIDATES = 12;
const MIN_MEAN_SAMPLE_COUNT = 3;

// Underscores and camel case also separate words, as in `time_h` or `ElapsedTime`.
const splitWords = (name) =>
  name
    .replace(/([a-z])([A-Z])/g, "$1 $2")
    .toLowerCase()
    .match(/\p{L}+/gu) ?? [];
const hasWord = (name, pattern) => splitWords(name).some((word) => pattern.test(word));

const isNamedTime = ({ name }) => /^t($|[\W_])/.test(name) || hasWord(name, /^(time|elapsed)$/);
const isTimeLike = (column) =>
  column.type === "datetime" ||
  hasWord(column.name, /^(t|date|(year|month|week|day|hour|minute|second)s?)$/);
const isNamedSeries = ({ name }) =>
  hasWord(name, /^(id|series|subject|patient|run|batch|trial|trajectory|experiment|replicate)$/);
const isNamedIndex = ({ name }) => hasWord(name, /^(id|index|idx|unnamed)$/);

const rankColumns = (columns, getScore) =>
  columns.toSorted((a, b) => getScore(b) - getScore(a)).slice(0, MAX_CANDIDATES);

/** Returns `{ task, isLikely }`, where `isLikely` is true if the rows look like trajectories. */
export function inferOdeTask(columns, rows) {
  const { time, series, isVerified } = findTimeAndSeries(columns, rows);
  const trajectories = time ? [...groupTrajectories(rows, time.name, series?.name).values()] : [];
  const names = columns
    .filter(
      (column) => column.type === "number" && column.distinct !== 1 && column.minimum !== null,
    )
    .filter((column) => column !== time && column !== series && !isNamedIndex(column))
    .filter((column) => !isSecondClock(column, time, trajectories[0] ?? []))
    .map((column) => column.name);
  const isConstant = (name) =>
    trajectories.every(
      (trajectory) =>
        new Set(trajectory.map((row) => row[name] ?? null)).difference(new Set([null])).size <= 1,
    );
  // In system identification, `u` is the input of a system whose output is `y`.
  const isControl = (name) =>
    hasWord(name, /^(input|control|forcing)$/) || (name === "u" && names.includes("y"));
  const getRole = (name) => {
    if (series && isConstant(name)) return "constants";
    return isControl(name) ? "controls" : "states";
  };
  const roles = { states: [], controls: [], constants: [], ...Object.groupBy(names, getRole) };
  const isLikely =
    isVerified &&
    roles.states.length > 0 &&
    isNamedTime(time) &&
    (time === columns[0] || series !== undefined);
  return { task: { kind: "ode", time: time?.name, series: series?.name, ...roles }, isLikely };
}

/** Whether a column restates the time, as `day` does beside `date`, or a sample counter does. */
function isSecondClock(column, time, trajectory) {
  const isCounter = hasWord(column.name, /^(sample|step|frame|row)$/);
  if (!(isCounter || isNamedTime(column) || isTimeLike(column)) || trajectory.length < 3)
    return false;
  const [first, ...others] = trajectory;
  const slopes = others.map(
    (row) =>
      (row[column.name] - first[column.name]) /
      (getTime(row, time.name) - getTime(first, time.name)),
  );
  return slopes.every((slope) => Math.abs(slope / slopes.at(-1) - 1) < 0.01);
}

/** Finds the best-named pair of columns under which each trajectory has distinct times. */
function findTimeAndSeries(columns, rows) {
  const timeCandidates = rankColumns(
    columns.filter(({ type, distinct }) => ["number", "datetime"].includes(type) && distinct !== 1),
    (column) => 2 * isNamedTime(column) + isTimeLike(column),
  );
  const seriesCandidates = rankColumns(
    columns.filter(({ distinct }) => distinct !== 1),
    (column) => 2 * isNamedSeries(column) + (column.type === "category"),
  );
  for (const time of timeCandidates) {
    // Trajectories with disjoint times would also pass as one, so a named series is tried first.
    const [named, others] = [true, false].map((flag) =>
      seriesCandidates.filter((c) => c !== time && isNamedSeries(c) === flag),
    );
    for (const series of [...named, undefined, ...others]) {
      if (formsTrajectories(rows, time, series)) return { time, series, isVerified: true };
    }
    // A column that is named as the time stays the time, and the preview reports its repeats.
    if (isNamedTime(time)) return { time, series: named[0], isVerified: false };
  }
  return { time: timeCandidates[0], isVerified: false };
}

function formsTrajectories(rows, time, series) {
  const trajectories = [...groupTrajectories(rows, time.name, series?.name).values()];
  if (!trajectories.length || rows.length < MIN_MEAN_SAMPLE_COUNT * trajectories.length)
    return false;
  const requiresOrder = !isNamedTime(time) && !isTimeLike(time);
  return trajectories.every((trajectory) => {
    const times = trajectory.map((row) => getTime(row, time.name));
    const directions = new Set(
      times.slice(1).map((value, index) => Math.sign(value - times[index])),
    );
    return new Set(times).size === times.length && (!requiresOrder || directions.size <= 1);
  });
}
