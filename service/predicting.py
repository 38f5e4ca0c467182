"""Predictions for rows that are already parsed, in batches of bounded size."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from kan_engine.data.columns.inference import list_time_columns
from kan_engine.spec.base import InputError
from kan_engine.spec.card import ModelColumn
from service.ingest.limits import compute_batch_size
from service.problems import Problem

if TYPE_CHECKING:
    from kan_engine.models.base import Derivatives, Model, Prediction

MAX_BATCH_CELLS = 2**22
"""Output values that are computed at once."""
DERIVATIVES_FIELD = ""
"""The column of a batch that holds the derivatives, as a struct. No dataset has this name."""

type Columns = Mapping[str, Any]


def get_input_columns(model: Model) -> Sequence[ModelColumn]:
    """Return the columns that `predict` reads, or raise `InputError` if there is no `predict`."""
    if model.inference_method != "predict":
        raise model.make_wrong_kind_error("predict")
    return model.input_columns


def count_outputs(model: Model, interval: float | None, derivatives: bool = False) -> int:
    """Return the number of columns in a prediction, to within two for each input."""
    derivative_count = len(model.input_columns) if derivatives else 0
    return model.output_count * ((3 if interval else 1) + derivative_count)


def convert_derivatives(derivatives: Derivatives, row_count: int) -> pa.Array:
    """Return a struct by output, of structs by input."""
    empty = pa.array([{}] * row_count, pa.struct([])) if not all(derivatives.values()) else None
    structs = [
        pa.StructArray.from_arrays([*each.values()], [*each]) if each else empty
        for each in derivatives.values()
    ]
    return pa.StructArray.from_arrays(structs, [*derivatives])


def predict_missing_row(model: Model) -> Prediction:
    """Predict for one row whose values are all missing."""
    return model.predict({column.name: [None] for column in get_input_columns(model)})


def transpose_records(model: Model, rows: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """Return the model's input columns. The model itself reports one that every row lacks."""
    columns = {}
    for name in (column.name for column in model.input_columns):
        try:
            columns[name] = [row[name] for row in rows]
        except KeyError:
            row_numbers = [number for number, row in enumerate(rows, 1) if name not in row]
            if len(row_numbers) < len(rows):
                raise InputError(
                    "missing_column",
                    f"Row {row_numbers[0]} lacks the column {name!r}. Give it, or null if unknown.",
                ) from None
    for name in list_time_columns(model.input_columns):
        columns.setdefault(name, [row.get(name) for row in rows])
    return columns


def check_output_size(cell_count: int, max_cells: int) -> None:
    if cell_count > max_cells:
        raise Problem(
            413,
            "response_too_large",
            f"The predictions would hold more than {max_cells:,} values, the limit for this "
            "response format. Send fewer rows in each request.",
        )


class BatchPredictor:
    """Predicts one batch at a time. Each warning is kept once, from the first batch that has it."""

    def __init__(
        self,
        model: Model,
        interval: float | None,
        notices: Sequence[str] = (),
        *,
        derivatives: bool = False,
    ) -> None:
        self._model, self._interval, self._notices = model, interval, notices
        self._derivatives = derivatives
        self._warnings: dict[tuple[str, str | None], tuple[range, str]] = {}
        self._row_count = 0

    @property
    def output_count(self) -> int:
        return count_outputs(self._model, self._interval, self._derivatives)

    def predict_columns(self, columns: Columns, row_count: int) -> Iterator[pa.RecordBatch]:
        """Yield at least one batch, each with up to `MAX_BATCH_CELLS` output values.

        A model whose samples span rows gets all rows at once.
        """
        if self._model.sample_column:
            return self.predict_batches([columns])
        batch_size = compute_batch_size(self.output_count, MAX_BATCH_CELLS)
        return self.predict_batches(
            {name: values[start : start + batch_size] for name, values in columns.items()}
            for start in range(0, max(row_count, 1), batch_size)
        )

    def predict_batches(self, batches: Iterable[Columns]) -> Iterator[pa.RecordBatch]:
        for columns in batches:
            prediction = self._predict_batch(columns)
            batch = pa.RecordBatch.from_pydict(prediction.columns)
            if prediction.derivatives is not None:
                nested = convert_derivatives(prediction.derivatives, len(batch))
                batch = batch.append_column(DERIVATIVES_FIELD, nested)
            rows = range(self._row_count, self._row_count + len(batch))
            for code, column, message in prediction.diagnostics:
                self._warnings.setdefault((code, column), (rows, message))
            self._row_count = rows.stop
            yield batch

    @property
    def warnings(self) -> list[str]:
        """Complete once `predict_batches` is exhausted."""
        return [*self._notices, *(self._format_warning(*each) for each in self._warnings.values())]

    def _predict_batch(self, columns: Columns) -> Prediction:
        try:
            return self._model.predict(
                columns, interval=self._interval, derivatives=self._derivatives
            )
        except InputError as error:
            if not self._row_count:
                raise
            detail = f"Counting from row {self._row_count + 1:,} as row 1: {error.detail}"
            raise InputError(error.code, detail) from None

    def _format_warning(self, rows: range, message: str) -> str:
        if len(rows) == self._row_count:
            return message
        return f"Rows {rows.start + 1:,} to {rows.stop:,}, and perhaps later ones: {message}"
