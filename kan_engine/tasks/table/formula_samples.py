"""A table's number columns in the user's units, as samples for the formula search."""

from collections.abc import Collection, Sequence

import numpy as np

from kan_engine.arrays import Array, IndexArray
from kan_engine.data.cells import read_cells
from kan_engine.data.encoding import Encoding, Feature
from kan_engine.spec.tables import MAX_INDICATORS, RegressionTask
from kan_engine.stats.likelihood import Measurements
from kan_engine.stats.noise import fill_missing_sigma
from kan_engine.symbolic.categories import Category
from kan_engine.symbolic.weighting import TargetSample
from kan_engine.tasks.table.dataset import TableDataset
from kan_engine.tasks.table.preprocessing import fit_encoding, fit_identity_scaling

MAX_CATEGORY_COLUMNS = 4
MIN_ROWS_PER_LEVEL = 2


class FormulaSampler:
    """Reads the rows of one target at a time."""

    def __init__(self, dataset: TableDataset, reads_categories: bool = False) -> None:
        self.dataset = dataset
        self._number_columns = [column for column in dataset.inputs if column.is_numeric]
        self.number_names = tuple(column.name for column in self._number_columns)
        self.input_ranges = np.array([(c.minimum, c.maximum) for c in self._number_columns], float)
        self.categories = _list_categories(dataset) if reads_categories else []
        indicators = [
            Feature(name=name, column=category.column, category=level)
            for category in self.categories
            for name, level in zip(category.indicator_names, category.levels[1:], strict=True)
        ]
        numbers = build_identity_encoding(dataset, self.number_names).features
        self._encoding = Encoding(dataset.inputs, [*numbers, *indicators])
        self.input_names = tuple(feature.name for feature in self._encoding.features)
        """The number columns, then the indicators of `categories`."""

    def build_encoding(self, names: Collection[str]) -> Encoding:
        """Return the encoding that gives the inputs `names`, unscaled."""
        return Encoding(
            self.dataset.inputs, [f for f in self._encoding.features if f.name in names]
        )

    def select_rows(
        self, target: str, rows: IndexArray, drop_incomplete: bool = True
    ) -> IndexArray:
        """Return the `rows` that have `target`.

        With `drop_incomplete`, rows with a missing input are left out, unless most have one.
        """
        rows = rows[np.isfinite(self._read_target(target, rows))]
        if drop_incomplete and len(rows):
            is_complete = np.isfinite(self.dataset.get_cells(self._number_columns, rows)).all(
                axis=1
            )
            return rows[is_complete] if is_complete.mean() > 0.5 else rows
        return rows

    def build_sample(self, target: str, rows: IndexArray) -> TargetSample:
        """Return the sample of `rows`, which come from `select_rows`."""
        job, task = self.dataset.job, self.dataset.task
        assert isinstance(task, RegressionTask)
        columns = self._encoding.encode_cells(self._read_inputs(rows)).T.copy()
        given_weights = self.dataset.get_row_weights(rows)
        row_weights = np.ones(len(rows)) if given_weights is None else np.sqrt(given_weights)
        sigma = None
        if name := task.sigma.get(target):
            cells = read_cells({name: job.frame[name].iloc[rows]}, [job.profile.get_column(name)])
            sigma = fill_missing_sigma(cells[:, 0])
        elif given_weights is not None and task.noise == "auto":
            # The weights may already describe the noise, which must not be counted twice.
            sigma, row_weights = 1 / row_weights, np.ones(len(rows))
        measurements = Measurements(
            self._read_target(target, rows), task.noise, job.spec.training.loss, sigma, columns.T
        )
        return TargetSample(columns, measurements, row_weights)

    def _read_inputs(self, rows: IndexArray) -> Array:
        return self.dataset.get_cells(self._encoding.columns, rows)

    def _read_target(self, target: str, rows: IndexArray) -> Array:
        return self.dataset.get_targets(rows)[:, self.dataset.task.target_names.index(target)]


def _list_categories(dataset: TableDataset) -> list[Category]:
    """Return the category columns with the fewest levels, without their rarest levels."""
    categories = []
    for column in dataset.inputs:
        if column.categories:
            codes = dataset.get_cells([column], dataset.split.train)[:, 0]
            counts = np.bincount(codes[codes >= 0].astype(int))
            order = np.argsort(-counts, kind="stable")[:MAX_INDICATORS]
            levels = tuple(column.categories[k] for k in order if counts[k] >= MIN_ROWS_PER_LEVEL)
            categories.append(Category(column.name, levels))
    usable = [category for category in categories if len(category.levels) > 1]
    return sorted(usable, key=lambda category: len(category.levels))[:MAX_CATEGORY_COLUMNS]


def build_identity_encoding(dataset: TableDataset, names: Sequence[str]) -> Encoding:
    """Return the encoding that passes the number columns `names` through unscaled."""
    encoding = fit_encoding(dataset, fit_identity_scaling, names)
    # A datetime also has sine features for its calendar cycles.
    features = [f for f in encoding.features if f.is_number and f.scaling.nonlinearity != "sin"]
    return Encoding(encoding.columns, features)
