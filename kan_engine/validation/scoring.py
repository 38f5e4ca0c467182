"""Score a trained model on a dataset, one batch of rows at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from kan_engine.data.diagnostics import Diagnostic
from kan_engine.data.sources import Source, count_rows, iter_frames, parse_source, read_rows
from kan_engine.models.base import Model
from kan_engine.spec.base import InputError
from kan_engine.spec.metrics import Scores
from kan_engine.spec.validation import PartialScores
from kan_engine.validation.pooling import pool_scores
from kan_engine.validation.residuals import (
    ColumnResiduals,
    compute_residuals,
    make_no_rows_error,
    select_columns,
)

MAX_BATCH_CELLS = 2**22
MAX_UNBATCHED_CELLS = 50_000_000
"""For a model whose trajectories or samples span rows, and which therefore reads all at once."""
TRAINING_ROWS_WARNING = (
    "Some of these rows are in the model's training dataset, so the scores may be optimistic."
)


class ModelScores(NamedTuple):
    """The result of `score_model`."""

    scores: Scores
    residuals: pd.DataFrame
    """The requested rows: `row`, counted from 1, and for each target or state `NAME_observed`,
    `NAME_predicted` and `NAME_residual`."""
    warnings: list[str]


class ResidualScanner:
    """Accumulates the scores and warnings of the batches that `iter_residuals` has yielded."""

    def __init__(self, model: Model, source: Source) -> None:
        self._model, self._source = model, parse_source(source)
        self._names = select_columns(model.card, self._source)
        self._parts: list[PartialScores] = []
        self._warnings: dict[tuple[str, str | None], str] = {}

    @property
    def warnings(self) -> list[str]:
        return list(self._warnings.values())

    def iter_residuals(self) -> Iterator[pd.DataFrame]:
        """Yield consecutive parts of `ModelScores.residuals`, indexed by the row's position."""
        start = 0
        for frame in self._iter_frames():
            prefix = f"Counting from row {start + 1:,} as row 1: " if start else ""
            try:
                residuals = compute_residuals(self._model, frame)
            except InputError as error:
                raise InputError(error.code, prefix + error.detail) from None
            self._parts.append(residuals.score_rows())
            for code, column, message in (*residuals.diagnostics, *self._check_overlap(frame)):
                self._warnings.setdefault((code, column), prefix + message)
            index = pd.RangeIndex(start, start := start + len(frame))
            columns = {
                f"{name}_{field}": values
                for name, column_residuals in residuals.columns.items()
                for field, values in zip(ColumnResiduals._fields, column_residuals, strict=True)
            }
            yield pd.DataFrame({"row": np.asarray(index) + 1, **columns}, index=index)

    def compute_scores(self) -> Scores:
        """Raises `InputError` if no row could be scored."""
        scores = pool_scores(self._parts)
        if not scores.rows:
            raise make_no_rows_error(self._model)
        return scores

    def _iter_frames(self) -> Iterator[pd.DataFrame]:
        model, names = self._model, self._names
        if model.inference_method == "predict" and not model.sample_column:
            row_cells = max(len(names), 3 * model.output_count)
            return iter_frames(self._source, names, max(MAX_BATCH_CELLS // row_cells, 1))
        if (cell_count := count_rows(self._source) * len(names)) > MAX_UNBATCHED_CELLS:
            raise InputError(
                "dataset_too_large",
                f"This is {model.description}, which is scored on up to {MAX_UNBATCHED_CELLS:,} "
                f"cells at once, and the dataset has {cell_count:,}. Score it in parts.",
            )
        return iter([read_rows(self._source, names)])

    def _check_overlap(self, frame: pd.DataFrame) -> list[Diagnostic]:
        if any(each.shares_rows(frame) for each in self._model.provenance):
            return [Diagnostic("training_rows", None, TRAINING_ROWS_WARNING)]
        return []


def score_model(
    model: Model, data: Source, *, after: int = 0, limit: int | None = None
) -> ModelScores:
    """Score `model` on every row of `data` that has a value of a target or state.

    An ODE model is simulated in open loop from the first samples of each trajectory, which are
    therefore not scored.

    Args:
        data: A DataFrame, or a Parquet file, which is read in batches.
        after: The number of rows to skip in the residuals. The scores cover all rows.
        limit: The most rows of residuals to return.
    """
    scanner, stop = ResidualScanner(model, data), None if limit is None else after + limit - 1
    pages = [batch.loc[after:stop].copy() for batch in scanner.iter_residuals()]
    scores = scanner.compute_scores()
    return ModelScores(scores, pd.concat(pages), scanner.warnings)
