// A network's edges as buttons: for each layer, a row for each source and a column for each sum.

import { getExtent } from "../components/chart.js";
import { createButton } from "../components/forms.js";
import { createScrollArea } from "../components/layout.js";
import { h, svg } from "../dom.js";
import { ARCHITECTURE_NAMES, formatIdentifier } from "../format.js";

const [TILE_WIDTH, TILE_HEIGHT, TILE_PADDING] = [76, 54, 7];
const MIN_OPACITY = 0.25;

const findNode = (nodes, index) => nodes.find((node) => node.index === index);

export function getSourceName(diagram, { layer, source }) {
  const input = layer === 1 && findNode(diagram.inputs, source);
  return input ? (input.reads ?? input.label) : `node ${source}`;
}

export function getTargetName(diagram, { layer, target, node }) {
  const name = findNode(diagram.layers[layer - 1].nodes, node)?.label ?? `node ${node}`;
  return target === node ? name : `${name} (sum ${target})`;
}

export const getEdgeName = (diagram, edge) =>
  `Layer ${edge.layer}: ${getSourceName(diagram, edge)} → ${getTargetName(diagram, edge)}`;

export const getCurvePoints = (edge) =>
  edge.x.map((x, index) => [x, edge.y[index]]).filter(([, y]) => y !== null);

function createSparkline(edge, opacity) {
  const points = getCurvePoints(edge);
  const normalize = (axis) => {
    const [low, high] = points.length ? getExtent(points, axis) : [0, 0];
    const isConstant = high - low <= 1e-9 * Math.abs(high);
    return points.map((point) => (isConstant ? 0.5 : (point[axis] - low) / (high - low)));
  };
  const [xs, ys] = [normalize(0), normalize(1)];
  const toPixel = (fraction, size) => TILE_PADDING + fraction * (size - 2 * TILE_PADDING);
  const coordinates = xs.map(
    (x, index) => `${toPixel(x, TILE_WIDTH)},${toPixel(1 - ys[index], TILE_HEIGHT)}`,
  );
  const curve = svg("polyline", { points: coordinates.join(" "), opacity });
  return svg("svg", { width: TILE_WIDTH, height: TILE_HEIGHT, "aria-hidden": "true" }, curve);
}

/** Returns `{ element, tiles }`, where `tiles` maps each edge to its button. */
export function createEdgeGrid(diagram, onSelect) {
  const tiles = new Map();

  function createLayerTable({ layer, kind, edges }) {
    const maxImportance = Math.max(...edges.map((edge) => edge.importance)) || 1;
    const groupEdges = (key) =>
      [...Map.groupBy(edges, (edge) => edge[key])].toSorted((a, b) => a[0] - b[0]);
    const [rows, columns] = [groupEdges("source"), groupEdges("target")];
    function createTile(edge) {
      const opacity = MIN_OPACITY + (1 - MIN_OPACITY) * (edge.importance / maxImportance) ** 0.7;
      const content = [
        createSparkline(edge, opacity),
        edge.function && h("small", {}, formatIdentifier(edge.function)),
      ];
      const name = getEdgeName(diagram, edge);
      const attributes = {
        class: `tile color-${Number(edge.multiplied)}`,
        "aria-label": name,
        title: name,
        "aria-pressed": "false",
      };
      tiles.set(
        edge,
        createButton(content, () => onSelect(edge), attributes),
      );
      return tiles.get(edge);
    }
    const createRow = ([, rowEdges]) =>
      h(
        "tr",
        {},
        h("th", { scope: "row" }, getSourceName(diagram, rowEdges[0])),
        columns.map(([target]) =>
          h("td", {}, rowEdges.filter((edge) => edge.target === target).map(createTile)),
        ),
      );
    const title = `Layer ${layer} · ${ARCHITECTURE_NAMES[kind] ?? kind}`;
    const header = h(
      "tr",
      {},
      h("td"),
      columns.map(([, [edge]]) => h("th", { scope: "col" }, getTargetName(diagram, edge))),
    );
    return createScrollArea(
      title,
      h(
        "table",
        {},
        h("caption", {}, title),
        h("thead", {}, header),
        h("tbody", {}, rows.map(createRow)),
      ),
    );
  }

  return { element: h("div", { class: "edge-grid" }, diagram.layers.map(createLayerTable)), tiles };
}
