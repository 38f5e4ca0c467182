"""Convert a trajectory's rows, laid out as in a dataset, to the fields of a simulation request.

This module loads pandas, so other modules import it lazily.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import pandas as pd

from kansmith import dataframes
from kansmith.documents import ModelColumn
from kansmith.errors import RequestRefused
from kansmith.options import JsonObject


class ParsedHistory(NamedTuple):
    history: JsonObject
    events: list[JsonObject]
    constants: dict[str, Any]
    """The values of the task's trajectory constants, which a request has in `initial`."""
    warnings: list[str]


def parse_history(data: Any, task: JsonObject, columns: Sequence[ModelColumn]) -> ParsedHistory:
    frame = dataframes.reset_named_index(dataframes.to_dataframe(data))
    time, states = task.get("time"), [name for name in task.get("states", ()) if name in frame]
    if time not in frame or not states:
        detail = f"`history` needs the time column {time!r} and a state. Got {list(frame)[:20]}."
        raise RequestRefused("missing_column", detail)
    if task["series"] in frame and (count := frame[task["series"]].nunique()) > 1:
        detail = f"`history` must be one trajectory, got {count} values of {task['series']!r}."
        raise RequestRefused("invalid_request", detail)
    frame = frame.dropna(subset=time).sort_values(time, kind="stable", ignore_index=True)
    event_columns = [event for event in task["events"] if event["column"] in frame]
    events: list[JsonObject] = [
        {"time": at, "state": event["state"], "kind": event["kind"], "amount": amount}
        for event in event_columns
        for at, amount in frame.loc[_has_event(frame, event), [time, event["column"]]].to_numpy()
    ]
    warnings = []
    for event in (event for event in event_columns if event["state"] in states):
        # The server takes a measurement at an event's time to precede it, which these may not.
        is_masked = _has_event(frame, event).groupby(frame[time]).cummax()
        if count := frame.loc[is_masked, event["state"]].count():
            frame[event["state"]] = frame[event["state"]].mask(is_masked)
            warnings.append(
                f"`history` has {count} value(s) of {event['state']!r} at the time of its event, "
                "which are not used. Put one that precedes the event in an earlier row."
            )
    controls = [name for name in task["controls"] if name in frame]
    samples = frame.groupby(time)[states + controls].mean()
    # A row without values may hold a future dose, but a history needs at least one time.
    samples = samples.dropna(how="all") if samples.count().any() else samples[:1]
    cells = samples.astype(object).where(samples.notna(), None)
    history = {
        "times": list(samples.index),
        "states": {name: list(cells[name]) for name in states},
        "controls": {name: list(cells[name]) for name in controls},
    }
    constant_names = [c.name for c in columns if c.role == "constant" and c.name in frame]
    constants = {name: value for name in constant_names for value in frame[name].dropna()[:1]}
    return ParsedHistory(history, events, constants, warnings)


def _has_event(frame: pd.DataFrame, event: JsonObject) -> pd.Series:
    amounts = frame[event["column"]]
    return amounts.notna() & ((amounts != 0) | (event["kind"] == "reset"))
