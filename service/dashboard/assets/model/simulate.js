// A form that simulates an ODE model, starting from one of its measured trajectories.

import { fetchJson, postJson } from "../api.js";
import {
  createField,
  createFieldGrid,
  createNumberInput,
  createSelect,
  labelControl,
} from "../components/controls.js";
import { createForm } from "../components/forms.js";
import { createStack } from "../components/layout.js";
import { setChildren } from "../dom.js";
import { formatTimestamp, parseTimestamp } from "../format.js";
import { getTaskKind } from "../task-kinds.js";
import { getTime, groupTrajectories } from "../trajectories.js";
import { createColumnInput } from "./column-inputs.js";
import { createControlEditor, interpolateKnots } from "./control-inputs.js";
import { createEventsEditor, listMeasuredEvents } from "./simulation-events.js";
import { renderSimulation } from "./simulation-result.js";
import { createSimulationSettings } from "./simulation-settings.js";

const MAX_FETCHED_CELLS = 100_000;
const MAX_POINTS = 100_000;
const MAX_LISTED_EVENTS = 200;

/** Returns all rows, or of a large dataset the end at which its times start. */
async function fetchEarliestRows(dataset, timeName, signal) {
  const limit = Math.max(Math.floor(MAX_FETCHED_CELLS / dataset.columns.length), 2);
  const fetchRows = async (after) =>
    (await fetchJson(`datasets/${dataset.id}/rows`, { query: { limit, after }, signal })).data;
  const head = await fetchRows(0);
  if (dataset.rows <= limit) return head;
  const tail = await fetchRows(dataset.rows - limit);
  const findEarliest = (rows) =>
    rows.reduce(
      (earliest, row) => Math.min(earliest, getTime(row, timeName) ?? Infinity),
      Infinity,
    );
  return findEarliest(tail) < findEarliest(head) ? tail : head;
}

/** Returns `[time, value]` pairs for the rows that have a value, in order of time. */
const listMeasurements = (rows, timeName, name) =>
  rows
    .filter((row) => row[name] !== null)
    .map((row) => [getTime(row, timeName), row[name]])
    .toSorted((a, b) => a[0] - b[0]);

/** Returns an even grid plus the knots' times, so that no step or corner falls between times. */
function buildTimes(start, end, pointCount, knotTimes, hasTimestamps) {
  const grid = Array.from(
    { length: pointCount - 2 },
    (_, index) => start + ((end - start) * (index + 1)) / (pointCount - 1),
  );
  const resolution = hasTimestamps ? 1e-3 : (end - start) * 1e-9;
  const candidates = [
    ...grid,
    ...knotTimes.filter((time) => time > start && time < end),
    start,
    end,
  ];
  // Of times closer than the resolution, the one listed last is kept.
  const uniqueTimes = new Map(
    candidates.map((time) => [Math.round((time - start) / resolution), time]),
  );
  return [...uniqueTimes.values()].toSorted((a, b) => a - b);
}

/**
 * Returns `{ time, getValue(name) }`. A trajectory starts at its first event, or else at the first
 * time by which every state is known.
 */
function findStart(task, getMeasurements, firstEventTime = Infinity) {
  const sources = new Map(Object.entries(task.initial));
  const [[firstRowTime] = []] = getMeasurements(task.time);
  function listKnots(name) {
    const source = sources.get(name);
    const value = typeof source === "string" ? getMeasurements(source)[0]?.[1] : source;
    if (value === undefined || firstRowTime === undefined) return getMeasurements(name);
    return [
      [firstRowTime, value],
      ...getMeasurements(name).filter(([time]) => time > firstRowTime),
    ];
  }
  const firstTimes = task.states.flatMap((name) => listKnots(name)[0]?.[0] ?? []);
  const time = firstTimes.length ? Math.min(Math.max(...firstTimes), firstEventTime) : undefined;
  function getValue(name) {
    const knots = listKnots(name);
    if (!knots.length) return null;
    // A state's first measurement after a dose says nothing about its value before that dose.
    if (task.states.includes(name) && knots[0][0] > time) return 0;
    return interpolateKnots(knots, [time])[0];
  }
  return { time, getValue };
}

export async function renderSimulateForm(model, dataset, signal) {
  const { id, task, columns } = model;
  const rows = dataset ? await fetchEarliestRows(dataset, task.time, signal) : [];
  const trajectories = groupTrajectories(rows, task.time, task.series);
  const findColumn = (name) => columns.find((column) => column.name === name);
  const timeColumn = findColumn(task.time);
  const hasTimestamps = timeColumn.type === "datetime";
  // A hidden state may start from a column, such as a dose, which only the dataset describes.
  const sourceColumns = Object.entries(task.initial)
    .filter(([state, source]) => !task.states.includes(state) && !task.constants.includes(source))
    .flatMap(([, source]) => dataset?.columns.filter(({ name }) => name === source) ?? []);
  const initialColumns = new Set([
    ...[...task.states, ...task.constants].map(findColumn),
    ...sourceColumns,
  ]);
  const initialInputs = [...initialColumns].map((column) =>
    createColumnInput(column, { required: true }),
  );
  const controls = task.controls.map((name) =>
    createControlEditor(findColumn(name), hasTimestamps, trajectories.size > 0),
  );
  const [startInput, endInput] = ["From", "To"].map((label) =>
    createColumnInput(timeColumn, { label, required: true, showRange: false }),
  );
  const pointCountInput = createNumberInput({
    value: 200,
    step: 1,
    min: 2,
    max: MAX_POINTS,
    required: true,
  });
  const tolerance = createField("tolerance");
  const settings = createSimulationSettings(model);
  const events = createEventsEditor(task, hasTimestamps);
  const seriesSelect = createSelect([...trajectories.keys()], undefined, {
    oninput: loadTrajectory,
  });
  const output = createStack();
  const getMeasurements = (name) =>
    listMeasurements(trajectories.get(seriesSelect.value) ?? [], task.time, name);
  const getInitialValues = () =>
    Object.fromEntries(initialInputs.map((input) => [input.name, input.getValue()]));
  const readTime = (input) => (hasTimestamps ? parseTimestamp(input.getValue()) : input.getValue());
  const serializeStart = () =>
    JSON.stringify([getInitialValues(), startInput.getValue(), events.getValue()]);
  let measuredStart;

  function loadTrajectory() {
    const measuredEvents = listMeasuredEvents(task, getMeasurements);
    const { time: startTime = timeColumn.minimum, getValue } = findStart(
      task,
      getMeasurements,
      measuredEvents[0]?.time,
    );
    for (const input of initialInputs) input.setValue(getValue(input.name));
    for (const control of controls) control.setMeasuredKnots(getMeasurements(control.name));
    events.setValue(measuredEvents.slice(0, MAX_LISTED_EVENTS));
    settings.setSeries(seriesSelect.value);
    startInput.setValue(startTime);
    // The simulation ends before any event that the form omits.
    const endTime = Math.min(
      Math.max(...task.states.flatMap((name) => getMeasurements(name).at(-1)?.[0] ?? [])),
      measuredEvents[MAX_LISTED_EVENTS]?.time ?? Infinity,
    );
    endInput.setValue(endTime > startTime ? endTime : timeColumn.maximum);
    measuredStart = serializeStart();
  }

  async function onSubmit() {
    const [start, end] = [startInput, endInput].map(readTime);
    if (end <= start) throw new Error("“To” must come after “From”.");
    const knots = controls.map((control) => control.getKnots());
    const times = buildTimes(
      start,
      end,
      pointCountInput.valueAsNumber,
      [...knots.flat().map(([time]) => time), ...events.getValue().map(({ time }) => time)],
      hasTimestamps,
    );
    const controlValues = controls.map(({ name }, index) => [
      name,
      interpolateKnots(knots[index], times, task.interpolation),
    ]);
    const formatTime = (time) => (hasTimestamps ? `${formatTimestamp(time)}Z` : time);
    const body = {
      initial: getInitialValues(),
      controls: Object.fromEntries(controlValues),
      times: times.map(formatTime),
      events: events.getValue().map((event) => ({ ...event, time: formatTime(event.time) })),
      ...settings.getValue(),
      tolerance: tolerance.getValue(),
    };
    const simulation = await postJson(`models/${id}/simulate`, body, { signal });
    // The measurements are comparable only with a simulation from their own start.
    const isMeasuredStart = serializeStart() === measuredStart;
    const getMarkers = (name) =>
      isMeasuredStart && task.states.includes(name)
        ? getMeasurements(name).filter(([time]) => time >= start && time <= end)
        : [];
    const hiddenNames = getTaskKind(task).listHidden(task);
    setChildren(
      output,
      renderSimulation(simulation, { times, timeColumn, controlValues, hiddenNames, getMarkers }),
    );
  }

  loadTrajectory();
  const form = createForm(
    { submitLabel: "Simulate", onSubmit, output },
    createFieldGrid(
      trajectories.size > 1 && labelControl(`Start from ${task.series}`, seriesSelect),
      settings.seriesElement,
      initialInputs.map((input) => input.element),
    ),
    createFieldGrid(
      startInput.element,
      endInput.element,
      labelControl("Points", pointCountInput),
      tolerance.element,
      settings.intervalElement,
    ),
    settings.noiseElement,
    controls.map((control) => control.element),
    events.element,
    settings.constantsElement,
  );
  return [form.element, output];
}
