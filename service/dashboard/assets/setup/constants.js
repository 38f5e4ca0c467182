// The editor for the settings of the constants that the server finds in typed expressions.

import { createNumberInput, readNumber } from "../components/controls.js";
import { createTable } from "../components/layout.js";
import { h, setChildren } from "../dom.js";
import { FIELDS } from "../fields.js";
import { createKeyedRows, getOwn } from "./keyed-rows.js";

const FITTED_SETTINGS = {
  guess: { label: FIELDS["task.guesses"].label, field: "guesses", placeholder: "auto" },
  lower: { label: "Lower bound", field: "bounds", placeholder: "none" },
  upper: { label: "Upper bound", field: "bounds", placeholder: "none" },
};
/** In the request, equal bounds fix a constant. */
const FIXED_SETTINGS = { lower: { label: "Value", field: "bounds", required: true } };

/**
 * A table of each constant's settings. `getValue` returns the fields of the API's `prefix`. With
 * `isFixed`, there is no data to fit to, so each constant takes a value.
 */
export function createConstantsEditor(prefix, initial, { isFixed = false } = {}) {
  const element = h("div", { class: "constants" });
  const settings = Object.entries(isFixed ? FIXED_SETTINGS : FITTED_SETTINGS);
  const perSeriesLabel = FIELDS["task.per_series"].label;
  let hasPerSeries = false;
  const rows = createKeyedRows((name) => {
    const [lower, upper] = getOwn(initial.bounds, name) ?? [];
    const values = { guess: getOwn(initial.guesses, name), lower, upper };
    const createInput = ([key, { label, field, ...attributes }]) => {
      const labels = { "aria-label": `${label} of ${name}`, "data-label": `${label} of ${name}` };
      return [
        key,
        createNumberInput({
          name: `${prefix}.${field}.${name}`,
          value: values[key],
          ...attributes,
          ...labels,
        }),
      ];
    };
    const perSeries = h("input", {
      type: "checkbox",
      checked: initial.per_series?.includes(name),
      "aria-label": `${perSeriesLabel}: ${name}`,
    });
    return { ...Object.fromEntries(settings.map(createInput)), perSeries };
  });

  function renderTable() {
    const columns = [
      { title: "Constant", renderCell: ([name]) => h("code", {}, name) },
      ...settings.map(([key, { label }]) => ({ title: label, renderCell: ([, row]) => row[key] })),
      ...(hasPerSeries ? [{ title: perSeriesLabel, renderCell: ([, row]) => row.perSeries }] : []),
    ];
    const entries = rows.getEntries();
    setChildren(
      element,
      entries.length > 0 &&
        createTable(isFixed ? "Constants" : "Constants to fit", columns, entries),
    );
  }
  const setNames = (names) => rows.setNames(names) && renderTable();
  /** Offers to let each constant differ between an ODE's trajectories. */
  function setHasPerSeries(value) {
    if (value === hasPerSeries) return;
    hasPerSeries = value;
    renderTable();
  }
  function readBounds({ lower, upper = lower }) {
    const bounds = [lower, upper].map((input) => readNumber(input) ?? null);
    return bounds.some((bound) => bound !== null) ? bounds : undefined;
  }
  const readAll = (readRow) =>
    Object.fromEntries(rows.getEntries().map(([name, row]) => [name, readRow(row)]));
  const getValue = () => ({
    guesses: readAll(({ guess }) => guess && readNumber(guess)),
    bounds: readAll(readBounds),
    ...(hasPerSeries && {
      per_series: rows.getEntries().flatMap(([name, row]) => (row.perSeries.checked ? [name] : [])),
    }),
  });

  setNames([
    ...new Set([
      ...Object.keys({ ...initial.guesses, ...initial.bounds }),
      ...(initial.per_series ?? []),
    ]),
  ]);
  return { element, setNames, setHasPerSeries, getValue };
}
