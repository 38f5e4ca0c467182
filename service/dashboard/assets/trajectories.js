// A dataset's rows, grouped into trajectories.

import { parseTimestamp } from "./format.js";

/** Returns a row's time as a number (Unix seconds for a timestamp), or null. */
export const getTime = (row, timeName) =>
  typeof row[timeName] === "string" ? parseTimestamp(row[timeName]) : row[timeName];

/** Maps each series label to its rows, in file order. Rows without a time or a label are dropped. */
export function groupTrajectories(rows, timeName, seriesName) {
  const isComplete = (row) => row[timeName] !== null && (!seriesName || row[seriesName] !== null);
  return Map.groupBy(rows.filter(isComplete), (row) => (seriesName ? `${row[seriesName]}` : ""));
}
