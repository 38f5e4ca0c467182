// The editor for a simulation's events, which starts from those of a measured trajectory.

import { createDisclosure, createHint } from "../components/layout.js";
import { createRecordList } from "../components/record-list.js";
import { FIELDS } from "../fields.js";
import { formatTimestamp, parseTimestamp } from "../format.js";
import { getOutputNames } from "../task-kinds.js";

/** Returns a trajectory's events in order of time. A regular series of equal ones becomes one. */
export function listMeasuredEvents(task, getMeasurements) {
  const events = task.events.flatMap(({ column, state, kind }) => {
    const merged = [];
    for (const [time, amount] of getMeasurements(column)) {
      if (kind === "bolus" && amount === 0) continue;
      const last = merged.at(-1);
      const every = last?.every ?? time - last?.time;
      const count = last?.count ?? 1;
      if (last?.amount === amount && every > 0 && last.time + count * every === time) {
        Object.assign(last, { every, count: count + 1 });
      } else merged.push({ time, state, kind, amount });
    }
    return merged;
  });
  return events.toSorted((a, b) => a.time - b.time);
}

/** In `setValue` and `getValue`, times are numbers: Unix seconds if the task has timestamps. */
export function createEventsEditor(task, hasTimestamps) {
  const timestampField = { type: "timestamp", className: "wide", parse: parseTimestamp };
  const list = createRecordList({
    path: "events",
    noun: "event",
    fields: {
      time: { label: "Time", type: "number", required: true, ...(hasTimestamps && timestampField) },
      state: { label: "State", options: getOutputNames(task) },
      kind: FIELDS["event.kind"],
      amount: { label: "Amount", type: "number", required: true },
      every: { label: hasTimestamps ? "Every (s)" : "Every", type: "number", placeholder: "once" },
      count: { label: "Count", type: "integer", placeholder: "no limit" },
    },
    createDefault: () => ({ state: task.events[0]?.state }),
  });
  const formatTime = (event) =>
    hasTimestamps ? { ...event, time: formatTimestamp(event.time) } : event;
  const element = createDisclosure(
    FIELDS["task.events"].label,
    task.events.length > 0,
    createHint("A bolus adds its amount to a state, and a reset sets the state to it."),
    list.element,
  );
  return {
    element,
    getValue: list.getValue,
    setValue: (events) => list.setValue(events.map(formatTime)),
  };
}
