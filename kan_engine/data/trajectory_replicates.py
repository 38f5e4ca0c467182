"""Rows that share a time: replicate measurements, or trajectories that nothing tells apart."""

import numpy as np

from kan_engine.arrays import Array

MIN_TESTED_TIMES = 6
MIN_PERSISTENCE = 0.75
"""The lag-1 autocorrelation of the differences above which rows are separate trajectories."""
MIN_SEPARATION = 0.1
"""Their RMS difference must also exceed this fraction of the state's range."""


def average_replicates(
    values: Array, precisions: Array, first_indices: Array
) -> tuple[Array, Array]:
    """Return the weighted mean and the total precision of each run of rows.

    `values` and `precisions` are (rows, states), and the runs start at `first_indices`. Where a run
    has no measurement, the mean is NaN and the precision is 1.
    """
    precisions = np.where(np.isfinite(values), precisions, 0.0)
    totals = np.add.reduceat(precisions, first_indices)
    run_lengths = np.diff(first_indices, append=len(values))
    with np.errstate(invalid="ignore"):
        fractions = precisions / np.repeat(totals, run_lengths, axis=0)
    means = np.add.reduceat(fractions * np.nan_to_num(values), first_indices)
    return means, np.where(totals > 0, totals, 1.0)


def find_interleaved_run(values: Array, first_indices: Array) -> int | None:
    """Return the first row of a run whose rows belong to different trajectories, if there is one.

    The errors of replicates are independent, whereas the difference between two trajectories
    persists from one time to the next. This compares the first two rows of each run.
    """
    firsts = first_indices[np.diff(first_indices, append=len(values)) > 1]
    for column in values.T if len(firsts) >= MIN_TESTED_TIMES else ():
        differences = column[firsts + 1] - column[firsts]
        indices = np.flatnonzero(np.isfinite(differences))
        if len(indices) < MIN_TESTED_TIMES:
            continue
        differences = differences[indices]
        later, earlier = differences[1:], differences[:-1]
        is_persistent = later @ earlier > MIN_PERSISTENCE * np.sqrt(
            (later @ later) * (earlier @ earlier)
        )
        span = np.nanmax(column) - np.nanmin(column)
        if is_persistent and np.sqrt(np.mean(differences**2)) > MIN_SEPARATION * span:
            return int(firsts[indices[0]])
    return None
