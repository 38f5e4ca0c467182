"""Split rows into training, validation and test sets."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from kan_engine.arrays import IndexArray
from kan_engine.spec.base import InputError
from kan_engine.spec.training import Marked, SplitSpec

MIN_ROWS_FOR_VALIDATION = 10
"""A smaller table has no rows to spare for validation."""
MAX_MEAN_COPIES = 10
"""Rows that repeat more often are independent draws of a few discrete values, not copies."""
_HASH_MULTIPLIER = np.uint64(1_000_003)


class Split(NamedTuple):
    """Row indices in ascending order."""

    train: IndexArray
    validation: IndexArray
    test: IndexArray

    @property
    def non_test(self) -> IndexArray:
        """The rows that a model may learn from: all but the test rows."""
        return np.sort(np.concatenate([self.train, self.validation]))


def split_rows(
    frame: pd.DataFrame,
    spec: SplitSpec,
    rows: IndexArray,
    classes: NDArray[Any] | None = None,
    key_columns: Sequence[str] = (),
) -> Split:
    """Split the `rows` of `frame`.

    Args:
        classes: One for each row of `frame`. A random split keeps their proportions.
        key_columns: Under `spec.auto_group`, rows that are equal in these stay on one side.
    """
    rng = np.random.default_rng(spec.seed)

    def hold_out(rows: IndexArray, fraction: float) -> tuple[IndexArray, IndexArray]:
        if spec.group or spec.time:
            mask = _select_last_blocks(assign_blocks(frame, spec, rows, rng), fraction)
            return rows[~mask], rows[mask]
        strata = np.zeros(len(rows)) if classes is None else classes[rows]
        mask = _sample_stratified(strata, fraction, rng)
        if spec.auto_group and key_columns and mask.any():
            mask = _group_duplicates(mask, hash_rows(frame, key_columns)[rows], strata)
        return rows[~mask], rows[mask]

    test = rows[:0]
    if isinstance(spec.test, Marked):
        test_mask = select_marked_rows(frame[spec.test.column], spec.test.value)[rows]
        rows, test = rows[~test_mask], rows[test_mask]
    elif spec.test:
        rows, test = hold_out(rows, spec.test)
    if spec.test and not (len(rows) and len(test)):
        raise InputError(
            "empty_split",
            f'"split.test" leaves {len(rows)} rows to train on and {len(test)} to test on. '
            "Both need rows: change it, or the column that it splits by.",
        )
    return Split(
        *hold_out(rows, spec.validation if len(rows) >= MIN_ROWS_FOR_VALIDATION else 0), test
    )


def _sample_stratified(
    classes: NDArray[Any], fraction: float, rng: np.random.Generator
) -> NDArray[np.bool_]:
    """Select a random fraction of each class, leaving at least one row of each."""
    held_out_mask = np.zeros(len(classes), dtype=bool)
    for value in np.unique(classes):
        members = rng.permutation(np.flatnonzero(classes == value))
        held_out_mask[members[: min(round(fraction * len(members)), len(members) - 1)]] = True
    return held_out_mask


def hash_rows(frame: pd.DataFrame, names: Sequence[str]) -> NDArray[np.uint64]:
    """Return a hash of each row's values in `names`, whatever dtype its numbers have."""
    hashes = np.zeros(len(frame), dtype=np.uint64)
    for name in names:
        column = frame[name]
        if pd.api.types.is_numeric_dtype(column):
            column_hashes = pd.util.hash_array(column.to_numpy(float, na_value=np.nan))
        else:
            column_hashes = pd.util.hash_pandas_object(column, index=False).to_numpy()
        hashes = hashes * _HASH_MULTIPLIER + column_hashes
    return hashes


def find_duplicate_groups(hashes: NDArray[np.uint64]) -> tuple[IndexArray, IndexArray] | None:
    """Return each group's first row and each row's group, or None if equal rows are not copies."""
    _, first_rows, groups = np.unique(hashes, return_index=True, return_inverse=True)
    is_discrete = len(first_rows) < max(MIN_ROWS_FOR_VALIDATION, len(hashes) / MAX_MEAN_COPIES)
    return None if is_discrete else (first_rows, groups)


def _group_duplicates(
    mask: NDArray[np.bool_], hashes: NDArray[np.uint64], strata: NDArray[Any]
) -> NDArray[np.bool_]:
    """Move each duplicate to the side of its first occurrence. Other rows keep their side."""
    if not (duplicates := find_duplicate_groups(hashes)):
        return mask
    first_rows, groups = duplicates
    grouped = mask[first_rows][groups]
    grouped &= np.isin(strata, strata[~grouped])  # Every class keeps training rows.
    return grouped if grouped.any() else mask


def assign_blocks(
    frame: pd.DataFrame, spec: SplitSpec, rows: IndexArray, rng: np.random.Generator
) -> IndexArray:
    """Number the rows so that those which stay together tie, and those to hold out come last."""
    if not spec.time:
        groups, names = pd.factorize(frame[spec.group].iloc[rows], use_na_sentinel=False)
        return rng.permutation(len(names))[groups]
    # A row without a time is numbered -1, so it always trains.
    times = pd.factorize(frame[spec.time].iloc[rows], sort=True)[0]
    if not spec.group:
        return times
    groups = pd.factorize(frame[spec.group].iloc[rows], use_na_sentinel=False)[0]
    return pd.Series(times).groupby(groups).transform("max").to_numpy()


def _select_last_blocks(blocks: IndexArray, fraction: float) -> NDArray[np.bool_]:
    """Select the last blocks nearest in size to `fraction`: at least one, and never all."""
    numbers, sizes = np.unique(blocks, return_counts=True)
    if len(numbers) < 2 or not fraction:
        return np.zeros(len(blocks), dtype=bool)
    remaining_fractions = 1 - np.cumsum(sizes)[:-1] / len(blocks)
    return blocks > numbers[np.abs(remaining_fractions - fraction).argmin()]


def select_marked_rows(column: pd.Series, value: str | float) -> NDArray[np.bool_]:
    """Return the mask of the cells that equal `value`, compared as numbers or as text."""
    if pd.api.types.is_numeric_dtype(column) and not pd.api.types.is_bool_dtype(column):
        return (column == pd.to_numeric(value, errors="coerce")).to_numpy(bool, na_value=False)
    text = value if isinstance(value, str) else f"{value:.15g}"
    return (column.astype(str) == text).to_numpy(bool, na_value=False)
