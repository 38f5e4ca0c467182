"""Assign a table's rows to the folds of a cross-validation."""

import heapq
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from kan_engine.arrays import IndexArray
from kan_engine.data.splits import assign_blocks, find_duplicate_groups, hash_rows
from kan_engine.data.trajectory_reader import read_floats
from kan_engine.spec.dynamics import OdeTask
from kan_engine.spec.metrics import FoldMethod
from kan_engine.spec.training import SplitSpec

INITIAL_TRAJECTORY_FRACTION = 0.5
"""The part of each trajectory that precedes its first fold. Less seldom determines the rates."""


class Folds(NamedTuple):
    method: FoldMethod
    rows: IndexArray
    """The table's rows that take part, in ascending order."""
    indices: IndexArray
    """The fold of each of `rows`. It is -1 for those that precede every fold in time."""

    def split_fold(self, fold: int) -> tuple[IndexArray, IndexArray]:
        """Return the rows to train on and those to score. By time, later rows are in neither."""
        is_training = self.indices < fold if self.method == "time" else self.indices != fold
        return self.rows[is_training], self.rows[self.indices == fold]


def assign_row_folds(
    frame: pd.DataFrame,
    spec: SplitSpec,
    rows: IndexArray,
    classes: NDArray[Any] | None = None,
    key_columns: Sequence[str] = (),
) -> Folds:
    """Assign independent `rows`: by forward chaining in time, by whole groups, or at random.

    Args:
        classes: One for each row of `frame`. Random folds keep their proportions.
        key_columns: Under `spec.auto_group`, rows that are equal in these share a fold.
    """
    assert spec.folds
    rng = np.random.default_rng(spec.seed)
    if spec.time:
        blocks = assign_blocks(frame, spec, rows, rng)
        spec.check_fold_count(
            len(np.unique(blocks)) - 1, f"value(s) of {spec.time!r} after the first"
        )
        return Folds("time", rows, _chain_blocks(blocks, spec.folds, 1 / (spec.folds + 1)))
    if spec.group:
        groups = assign_blocks(frame, spec, rows, rng)
        spec.check_fold_count(int(groups.max()) + 1, f"value(s) of {spec.group!r}")
        return Folds("group", rows, _balance_groups(groups, spec.folds))
    first_rows = groups = np.arange(len(rows))
    if spec.auto_group and key_columns:
        duplicates = find_duplicate_groups(hash_rows(frame, key_columns)[rows])
        first_rows, groups = duplicates or (first_rows, groups)
    spec.check_fold_count(len(first_rows), "distinct row(s) with a target")
    strata = np.zeros(len(first_rows)) if classes is None else classes[rows[first_rows]]
    ranks = np.lexsort((rng.permutation(len(first_rows)), strata)).argsort()
    return Folds("random", rows, (ranks % spec.folds)[groups])


def assign_trajectory_folds(
    frame: pd.DataFrame, task: OdeTask, spec: SplitSpec, rows: IndexArray
) -> Folds:
    """Assign whole trajectories if each fold can have one, and else chain each one in time."""
    assert spec.folds
    times = read_floats(frame[task.time])
    series = pd.factorize(frame[task.series])[0] if task.series else np.zeros(len(frame), int)
    rows = rows[np.isfinite(times[rows]) & (series[rows] >= 0)]
    rows_by_time = rows[np.argsort(times[rows], kind="stable")]
    labels, first_indices = np.unique(series[rows_by_time], return_index=True)
    trajectories = np.searchsorted(labels, series[rows])
    if spec.group or (len(labels) >= spec.folds and not spec.time):
        by_group = spec.model_copy(update={"group": spec.group or task.series, "time": None})
        rng = np.random.default_rng(spec.seed)
        groups = assign_blocks(frame, by_group, rows_by_time[first_indices], rng)
        spec.check_fold_count(int(groups.max()) + 1, f"value(s) of {by_group.group!r}")
        return Folds("group", rows, _balance_groups(groups[trajectories], spec.folds))
    is_measured = frame[list(task.states)].notna().any(axis=1).to_numpy()[rows]
    indices = np.full(len(rows), -1)
    for members in pd.Series(trajectories).groupby(trajectories).indices.values():
        member_times = times[rows[members]]
        measured_times = np.unique(member_times[is_measured[members]])
        if len(measured_times) > spec.folds + 1:  # A shorter trajectory always trains.
            blocks = _chain_blocks(measured_times, spec.folds, INITIAL_TRAJECTORY_FRACTION)
            # A dose between two measurements belongs to the fold of the next one.
            indices[members] = blocks[np.searchsorted(measured_times[:-1], member_times)]
    spec.check_fold_count(indices.max() + 1, "trajectories long enough for that many forecasts")
    return Folds("time", rows, indices)


def _balance_groups(groups: IndexArray, fold_count: int) -> IndexArray:
    """Put each group, largest first, into the fold that has the fewest rows."""
    sizes = np.bincount(groups)
    folds, heap = np.empty(len(sizes), np.intp), [(0, fold) for fold in range(fold_count)]
    for group in np.argsort(-sizes, kind="stable"):
        row_count, folds[group] = heap[0]
        heapq.heapreplace(heap, (row_count + int(sizes[group]), heap[0][1]))
    return folds[groups]


def _chain_blocks(blocks: NDArray[Any], fold_count: int, initial_fraction: float) -> IndexArray:
    """Cut ordered `blocks` into an initial part (-1) and `fold_count` folds of similar size.

    Equal values stay together, and no part is empty if there are `fold_count + 1` values.
    """
    _, ranks, sizes = np.unique(blocks, return_inverse=True, return_counts=True)
    fractions = np.cumsum(sizes) / len(blocks)
    targets = np.linspace(initial_fraction, 1, fold_count + 1)[:-1]
    offsets = np.arange(fold_count)
    last_ranks = np.array([np.abs(fractions - target).argmin() for target in targets])
    slack = np.maximum.accumulate(last_ranks - offsets).clip(0, len(sizes) - fold_count - 1)
    return np.searchsorted(slack + offsets, ranks) - 1
