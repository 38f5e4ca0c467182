"""The held-out samples: whole trajectories if there are several, else each one's end."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from kan_engine.arrays import Array
from kan_engine.data.splits import select_marked_rows
from kan_engine.data.trajectories import Trajectories
from kan_engine.data.trajectory_reader import (
    ParsedTrajectories,
    check_measurement_counts,
    list_min_measurement_counts,
    read_trajectories,
)
from kan_engine.spec.base import InputError
from kan_engine.spec.dynamics import OdeTask
from kan_engine.spec.training import Marked, SplitSpec

MIN_GROUP_COUNT = 4
"""With fewer trajectories, one is too much to lose."""


class SampleSplit(NamedTuple):
    """Masks of the samples."""

    validation: Array
    test: Array

    @property
    def train(self) -> Array:
        return ~(self.validation | self.test)


def read_and_split(
    frame: pd.DataFrame, task: OdeTask, split: SplitSpec
) -> tuple[ParsedTrajectories, SampleSplit]:
    marked = None
    if isinstance(split.test, Marked):
        marked = select_marked_rows(frame[split.test.column], split.test.value)
    parsed = read_trajectories(frame, task, marked)
    data, groups = parsed.data, _assign_groups(frame, parsed, split)
    test = np.zeros(len(data), bool) if marked is None else marked[parsed.row_indices]
    if isinstance(split.test, float):
        test = _select_held_out(data, ~test, split.test, groups, split.seed)
    if split.test is not None and not (test & data.observed.any(axis=1)).any():
        raise InputError("too_few_points", 'No measurement is left for the test. Change "test".')
    check_measurement_counts(data.select_samples(~test), task)
    validation = _select_held_out(data, ~test, split.validation, groups, split.seed)
    remaining_counts = (
        data.select_samples(~(test | validation)).observed[:, : len(task.states)].sum(axis=0)
    )
    is_sufficient = (remaining_counts >= list_min_measurement_counts(data, task)).all()
    return parsed, SampleSplit(validation & is_sufficient, test)


def _assign_groups(
    frame: pd.DataFrame, parsed: ParsedTrajectories, split: SplitSpec
) -> Array | None:
    """The group of each sample, where whole groups are to be held out."""
    data = parsed.data
    if split.group:
        first_indices = frame[split.group].iloc[parsed.row_indices[data.offsets[:-1]]]
        return data.repeat_per_sample(
            pd.factorize(first_indices, sort=True, use_na_sentinel=False)[0]
        )
    count = len(data.offsets) - 1
    return (
        None if split.time or count < MIN_GROUP_COUNT else data.repeat_per_sample(np.arange(count))
    )


def _select_held_out(
    data: Trajectories, is_eligible: Array, fraction: float, groups: Array | None, seed: int
) -> Array:
    is_held_out = np.zeros(len(data), bool)
    if not fraction:
        return is_held_out
    if groups is not None and len(names := np.unique(groups[is_eligible])) > 1:
        count = min(max(round(fraction * len(names)), 1), len(names) - 1)
        return is_eligible & np.isin(groups, np.random.default_rng(seed).permutation(names)[:count])
    measured = is_eligible & data.observed.any(axis=1)
    for span in data.slices:
        samples = span.start + np.flatnonzero(measured[span])
        if (count := min(round(fraction * len(samples)), len(samples) - 2)) > 0:
            is_held_out[samples[-count:]] = True
    return is_held_out
