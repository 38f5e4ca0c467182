"""Group the rows of a table into samples, whatever their order."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from kan_engine.arrays import FloatArray, IndexArray
from kan_engine.data.cells import Columns, format_label, read_cells
from kan_engine.spec.base import InputError
from kan_engine.spec.columns import Column
from kan_engine.spec.operator import OperatorTask


class SampleTable(NamedTuple):
    """The rows that have a sample label and every coordinate, in the user's units."""

    labels: NDArray[Any]
    """(samples,)"""
    rows: IndexArray
    """(rows,): each row's index in the original table."""
    sample_indices: IndexArray
    """(rows,)"""
    coordinates: FloatArray
    """(rows, coordinates)"""
    values: dict[str, FloatArray]
    """Each other column, (rows,). A blank cell is NaN."""
    total_row_count: int
    """The row count of the original table."""

    @property
    def sample_count(self) -> int:
        return len(self.labels)

    def describe_sample(self, index: int) -> str:
        return f"Sample {format_label(self.labels[index])[:60]!r}"

    def select_samples(self, indices: IndexArray) -> Self:
        """Return the rows of these samples, which are renumbered in the order of `indices`."""
        new_indices = np.full(self.sample_count, -1)
        new_indices[indices] = np.arange(len(indices))
        mask = new_indices[self.sample_indices] >= 0
        return self._replace(
            labels=self.labels[indices],
            rows=self.rows[mask],
            sample_indices=new_indices[self.sample_indices[mask]],
            coordinates=self.coordinates[mask],
            values={name: values[mask] for name, values in self.values.items()},
        )

    def read_scalars(self, name: str) -> FloatArray:
        """Return each sample's one value of a column, which may be blank in its other rows."""
        groups = pd.Series(self.values[name]).groupby(self.sample_indices)
        low, high = groups.min().to_numpy(), groups.max().to_numpy()
        if (is_blank := np.isnan(low)).any():
            sample = self.describe_sample(int(is_blank.argmax()))
            raise InputError("missing_input", f"{sample} has no value of {name!r}. Give one.")
        if (is_varying := ~np.isclose(low, high, rtol=1e-9, atol=0)).any():
            index = int(is_varying.argmax())
            raise InputError(
                "input_varies_within_sample",
                f"{self.describe_sample(index)} has values of {name!r} from {low[index]:g} to "
                f'{high[index]:g}, but "inputs" have one value for each sample. Correct the rows, '
                'or list the column in "functions".',
            )
        return low


class Pattern(NamedTuple):
    """Samples that have values at the same keys."""

    samples: IndexArray
    keys: IndexArray
    """Ascending."""
    values: FloatArray
    """(samples, keys)"""


def read_samples(data: Columns, task: OperatorTask, columns: Sequence[Column]) -> SampleTable:
    """Read the sample column and the number `columns`, which begin with the coordinates."""
    if task.sample not in data:
        raise InputError("missing_column", f"The model needs the column {task.sample!r}. Add it.")
    cells, labels = read_cells(data, columns), data[task.sample]
    if not pd.api.types.is_list_like(labels) or len(labels) != len(cells):  # type: ignore[arg-type]
        raise InputError("ragged_columns", "Every column must be a list with one value a row.")
    series, axis_count = pd.Series(labels), len(task.coordinates)
    if series.dtype == object:
        series = series.map(format_label, na_action="ignore")
    is_labeled = (series.notna() & (series != "")).to_numpy(bool)
    rows = np.flatnonzero(is_labeled & np.isfinite(cells[:, :axis_count]).all(axis=1))
    sample_indices, unique_labels = pd.factorize(series.iloc[rows], sort=True)
    values = {column.name: cells[rows, index] for index, column in enumerate(columns)}
    return SampleTable(
        labels=np.asarray(unique_labels, dtype=object),
        rows=rows,
        sample_indices=sample_indices,
        coordinates=cells[rows, :axis_count],
        values={name: values[name] for name in list(values)[axis_count:]},
        total_row_count=len(cells),
    )


def index_points(points: FloatArray) -> tuple[FloatArray, IndexArray]:
    """Return the distinct rows of `points` in lexicographic order, and each row's index there."""
    keys = np.zeros(len(points), np.int64)
    for column in points.T:
        codes, values = pd.factorize(column, sort=True)
        keys = keys * len(values) + codes
    indices, unique_keys = pd.factorize(keys, sort=True)
    unique_points = np.empty((len(unique_keys), points.shape[1]))
    unique_points[indices] = points
    return unique_points, indices


def iter_patterns(
    sample_indices: IndexArray, keys: IndexArray, values: FloatArray
) -> Iterator[Pattern]:
    """Group the samples by the keys at which they have a value. Replicates are averaged.

    A sample without values is in no pattern.
    """
    mask = np.isfinite(values)
    if not mask.any():
        return
    key_count = int(keys.max()) + 1
    cells, inverse = np.unique(sample_indices[mask] * key_count + keys[mask], return_inverse=True)
    means = np.bincount(inverse, values[mask]) / np.bincount(inverse)
    cell_samples, cell_keys = np.divmod(cells, key_count)
    samples, starts, counts = np.unique(cell_samples, return_index=True, return_counts=True)
    groups = defaultdict[bytes, list[int]](list)
    for index, (start, count) in enumerate(zip(starts, counts, strict=True)):
        groups[cell_keys[start : start + count].tobytes()].append(index)
    for members in groups.values():
        cell_indices = starts[members, None] + np.arange(counts[members[0]])
        yield Pattern(samples[members], cell_keys[cell_indices[0]], means[cell_indices])
