// Display formats for numbers, times and specs.

const SUPERSCRIPT_DIGITS = "⁰¹²³⁴⁵⁶⁷⁸⁹";
export const MISSING = "–";

export const FILTER_NAMES = { add: "AddKAN", mult: "MultKAN", lean: "LeanKAN", dense: "MLP" };
export const ARCHITECTURE_NAMES = { ...FILTER_NAMES, conv: "Convolution" };
export const BASIS_NAMES = { rbf: "RBF", bspline: "B-spline" };

/** Rounds to significant `digits`, as in 0.0123, 2007 or 7.89×10⁻⁶. Whole digits are all kept. */
export function formatNumber(value, digits = 4) {
  if (value === null || value === undefined) return MISSING;
  const magnitude = Math.abs(value);
  if (magnitude === 0 || (magnitude >= 1e-3 && magnitude < 10 ** Math.max(7, digits))) {
    const wholeDigits = Math.floor(Math.log10(magnitude)) + 1;
    const maximumSignificantDigits = Math.max(digits, wholeDigits);
    const text = value.toLocaleString("en", { maximumSignificantDigits, useGrouping: false });
    return text.replace("-", "−");
  }
  const [mantissa, exponent] = value.toExponential(digits - 1).split("e");
  const power = `${+exponent}`.replace("-", "⁻").replace(/\d/g, (d) => SUPERSCRIPT_DIGITS[d]);
  return `${formatNumber(+mantissa, digits)}×10${power}`.replace(/^(−?)1×/, "$1");
}

/** The significant digits that resolve a thousandth of the interval from `low` to `high`. */
export function countResolvingDigits(low, high) {
  const magnitude = Math.max(Math.abs(low), Math.abs(high));
  const sharedDigits = high > low ? Math.ceil(Math.log10(magnitude / (high - low))) : 12;
  return Math.min(Math.max(sharedDigits + 3, 4), 15);
}

/** A null limit is unbounded. */
export function formatInterval(low, high) {
  if (low === null || high === null) {
    return `${low === null ? "−∞" : formatNumber(low)} to ${high === null ? "∞" : formatNumber(high)}`;
  }
  const digits = countResolvingDigits(low, high);
  return `${formatNumber(low, digits)} to ${formatNumber(high, digits)}`;
}

export const formatPercent = (fraction, digits = 3) => `${formatNumber(100 * fraction, digits)}%`;

/** Formats a number, a category or a date. */
export const formatCell = (value, digits = 6) =>
  typeof value === "number" || value === null ? formatNumber(value, digits) : `${value}`;

/** Such as `t = 0, x = 1.5`. */
export const formatAssignments = (values) =>
  Object.entries(values)
    .map(([name, value]) => `${name} = ${formatCell(value)}`)
    .join(", ");

export const formatCount = (count) => count?.toLocaleString("en") ?? MISSING;

export const formatQuantity = (count, noun) =>
  `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;

export function formatDuration(seconds) {
  if (seconds === null || seconds === undefined) return MISSING;
  if (seconds < 100) return `${formatNumber(seconds, 2)} s`;
  if (seconds < 6000) return `${formatNumber(seconds / 60, 2)} min`;
  return `${formatNumber(seconds / 3600, 2)} h`;
}

export const formatLocalTime = (isoText) =>
  new Date(isoText).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });

/** Formats Unix seconds as ISO 8601 in UTC, without a zone. The service reads that as UTC. */
export const formatTimestamp = (seconds) =>
  new Date(Math.round(seconds * 1000)).toISOString().replace(/(\.000)?Z$/, "");

/** Returns Unix seconds, or NaN. Text without a zone is in UTC. */
export function parseTimestamp(text) {
  const isoText = text.replace(" ", "T");
  return Date.parse(/T[\d:.]+$/.test(isoText) ? `${isoText}Z` : isoText) / 1000;
}

export const formatIdentifier = (identifier) => identifier.replaceAll("_", " ");

export function formatNames(names, limit = 3) {
  const omittedCount = names.length - limit;
  if (omittedCount <= 1) return names.join(", ");
  return `${names.slice(0, limit).join(", ")} and ${omittedCount} more`;
}

/** A column's range, or its first categories. */
export function formatColumnValues({ type, minimum, maximum, categories }) {
  if (categories) return formatNames(categories, 4);
  if (minimum === null) return "";
  if (type !== "datetime") return formatInterval(minimum, maximum);
  const ends = [minimum, maximum].map((seconds) => formatTimestamp(seconds).replace("T", " "));
  const areDates = ends.every((text) => text.endsWith(" 00:00:00"));
  return ends.map((text) => (areDates ? text.slice(0, 10) : text)).join(" to ");
}

/** Such as `LeanKAN, width 6, RBF grid 5`, where the widths are those of the hidden layers. */
export function formatArchitecture({ layers, basis, grid }) {
  const kinds = new Set(layers.map((layer) => layer.kind));
  if (kinds.size > 1 && !kinds.has("dense")) kinds.delete("add");
  const widths = layers.slice(0, -1).map((layer) => layer.width);
  return [
    [...kinds].map((kind) => ARCHITECTURE_NAMES[kind] ?? kind).join(" + "),
    widths.length ? `width ${widths.join("-")}` : "one layer",
    layers.some((layer) => layer.kind !== "dense") && `${BASIS_NAMES[basis] ?? basis} grid ${grid}`,
  ]
    .filter(Boolean)
    .join(", ");
}

export function formatModelType({ formula, members, network }) {
  if (!network) return formula ? "Formula" : "Known terms";
  return members > 1 ? `Ensemble of ${members} networks` : formatArchitecture(network);
}
