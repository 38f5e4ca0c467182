// Chart scales. Each maps a `domain` of values to a `range` of pixels, and returns
// `{ toPixel, ticks: [{ value, text }] }` with round ticks about `spacing` pixels apart.

import { formatNumber, formatTimestamp } from "../format.js";

const [MINUTE, HOUR, DAY] = [60, 3600, 86_400];
const MONTH = 30.44 * DAY;
const CLOCK_STEPS = [
  ...[1, 5, 15, 30].flatMap((count) => [count, count * MINUTE]),
  ...[1, 3, 6, 12].map((count) => count * HOUR),
  ...[1, 2, 7, 14].map((count) => count * DAY),
].toSorted((a, b) => a - b);

function createMapping([low, high], [start, end], spacing) {
  if (high - low <= 1e-12 * Math.abs(high)) {
    const padding = Math.abs(high) / 10 || 1;
    [low, high] = [low - padding, high + padding];
  }
  return {
    domain: [low, high],
    targetStep: ((high - low) * spacing) / Math.abs(end - start),
    toPixel: (value) => start + ((value - low) / (high - low)) * (end - start),
  };
}

/** Rounds to 1, 2 or 5 times a power of ten. */
function roundStep(targetStep) {
  const power = 10 ** Math.floor(Math.log10(targetStep));
  return power * [1, 2, 5, 10].find((factor) => factor * power >= 0.75 * targetStep);
}

function listMultiples([low, high], step) {
  const first = Math.ceil(low / step);
  return Array.from(
    { length: Math.floor(high / step) - first + 1 },
    (_, index) => (first + index) * step,
  );
}

export function createLinearScale(...parameters) {
  const { domain, targetStep, toPixel } = createMapping(...parameters);
  const step = roundStep(targetStep);
  // Adding zero turns negative zero into zero.
  const formatTick = (value) =>
    formatNumber(value + 0, Math.max(Math.ceil(Math.log10(Math.abs(value) / step)) + 2, 2));
  return {
    toPixel,
    ticks: listMultiples(domain, step).map((value) => ({ value, text: formatTick(value) })),
  };
}

export function createLogScale([low, high], range, spacing) {
  const exponents = [Math.floor(Math.log10(low)), Math.floor(Math.log10(high)) + 1];
  const { targetStep, toPixel } = createMapping(exponents, range, spacing);
  const values = listMultiples(exponents, roundStep(Math.max(targetStep, 1))).map(
    (exponent) => 10 ** exponent,
  );
  return {
    toPixel: (value) => toPixel(Math.log10(value)),
    ticks: values.map((value) => ({ value, text: formatNumber(value) })),
  };
}

/** For Unix seconds, with labels in UTC. */
export function createTimeScale(...parameters) {
  const { domain, targetStep, toPixel } = createMapping(...parameters);
  const step = CLOCK_STEPS.find((candidate) => candidate >= targetStep);
  if (!step) return { toPixel, ticks: listMonthTicks(domain, targetStep / MONTH) };
  const formatTick = (value, index) => {
    const [date, time] = formatTimestamp(value).split("T");
    if (step >= DAY || time === "00:00:00") return date;
    const clockTime = step < MINUTE ? time : time.slice(0, 5);
    return index === 0 && domain[1] - domain[0] < DAY ? `${date} ${clockTime}` : clockTime;
  };
  return {
    toPixel,
    ticks: listMultiples(domain, step).map((value, index) => ({
      value,
      text: formatTick(value, index),
    })),
  };
}

function listMonthTicks([low, high], targetMonths) {
  const step =
    [1, 3, 6, 12].find((months) => months >= targetMonths) ?? 12 * roundStep(targetMonths / 12);
  const countMonths = (seconds) => 1970 * 12 + seconds / MONTH;
  return listMultiples([countMonths(low) - 1, countMonths(high) + 1], step)
    .map((months) => Date.UTC(1970, months - 1970 * 12) / 1000)
    .filter((value) => value >= low && value <= high)
    .map((value) => ({ value, text: formatTimestamp(value).slice(0, step < 12 ? 7 : 4) }));
}
