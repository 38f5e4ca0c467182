// A line chart drawn in the browser, for data that changes while the page is open.

import { h, setChildren, svg } from "../dom.js";
import { formatNumber } from "../format.js";
import { createLinearScale, createLogScale, createTimeScale } from "./scales.js";

const MARGIN = { top: 10, right: 24, bottom: 40, left: 62 };
const TICK_SPACING = { x: 110, y: 45 };
const COLOR_COUNT = 6;

/**
 * `setSeries` takes `[{ name, points: [[x, y, segment]], markers: [[x, y]], band: [[x, low, high]] }]`.
 * A line breaks where `segment` changes. With `hasTimestamps`, x is in Unix seconds.
 */
export function createChart({ label, xLabel, hasTimestamps = false, height = 260 }) {
  const legend = h("div", { class: "legend" });
  const canvas = svg("svg", { height, role: "img", "aria-label": label });
  const element = h("figure", { class: "chart" }, legend, canvas);
  let lines = [];
  let createYScale = createLinearScale;

  function draw() {
    const points = lines.flatMap((line) => [...line.points, ...line.markers, ...line.outline]);
    const right = element.clientWidth - MARGIN.right;
    const bottom = height - MARGIN.bottom;
    if (!points.length || right <= MARGIN.left) return setChildren(canvas);
    const createXScale = hasTimestamps ? createTimeScale : createLinearScale;
    const x = createXScale(
      getExtent(points, 0),
      [MARGIN.left, right],
      Math.min(TICK_SPACING.x, (right - MARGIN.left) / 3),
    );
    const y = createYScale(getExtent(points, 1), [bottom, MARGIN.top], TICK_SPACING.y);
    const createText = (left, top, anchor, text) =>
      svg("text", { x: left, y: top, "text-anchor": anchor }, text);
    const toPixels = (point) => `${x.toPixel(point[0])},${y.toPixel(point[1])}`;
    // With round caps, the zero-length `h0` draws an isolated point as a dot.
    const moveTo = (point) => `M${toPixels(point)}h0`;
    const toCommand = (point, index, all) =>
      index && point[2] === all[index - 1][2] ? `L${toPixels(point)}` : moveTo(point);
    setChildren(
      canvas,
      y.ticks.map(({ value, text }) => [
        svg("path", { class: "grid", d: `M${MARGIN.left},${y.toPixel(value)}H${right}` }),
        createText(MARGIN.left - 8, y.toPixel(value) + 4, "end", text),
      ]),
      x.ticks.map(({ value, text }) => createText(x.toPixel(value), bottom + 17, "middle", text)),
      createText((MARGIN.left + right) / 2, height - 4, "middle", xLabel),
      lines.map(({ colorClass, points, markers, outline }) => [
        outline.length > 0 &&
          svg("path", { class: `band ${colorClass}`, d: `M${outline.map(toPixels).join("L")}Z` }),
        svg("path", { class: `series ${colorClass}`, d: points.map(toCommand).join("") }),
        markers.length > 0 &&
          svg("path", { class: `markers ${colorClass}`, d: markers.map(moveTo).join("") }),
      ]),
    );
  }

  function setSeries(series, { logarithmic = false, showLastValues = false } = {}) {
    const isDrawable = ([, y]) => y !== null && (y > 0 || !logarithmic);
    createYScale = logarithmic ? createLogScale : createLinearScale;
    lines = series
      .map(({ name, points, markers = [], band = [] }, index) => ({
        name,
        points: points.filter(isDrawable),
        markers: markers.filter(isDrawable),
        outline: traceBand(band).filter(isDrawable),
        colorClass: `color-${index % COLOR_COUNT}`,
      }))
      .filter((line) => line.points.length);
    const createEntry = ({ name, points, colorClass }) =>
      h(
        "span",
        { class: colorClass },
        name,
        showLastValues && h("b", {}, formatNumber(points.at(-1)[1], 3)),
      );
    setChildren(legend, lines.map(createEntry));
    draw();
  }

  new ResizeObserver(draw).observe(element);
  return { element, setSeries };
}

/** Returns the polygon of a band: along its lower bound, and back along its upper bound. */
const traceBand = (band) => [
  ...band.map(([x, low]) => [x, low]),
  ...band.map(([x, , high]) => [x, high]).toReversed(),
];

export function getExtent(points, axis) {
  const reduce = (choose) =>
    points.reduce((extreme, point) => choose(extreme, point[axis]), points[0][axis]);
  return [reduce(Math.min), reduce(Math.max)];
}
