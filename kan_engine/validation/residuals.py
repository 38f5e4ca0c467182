"""A model's predictions beside the observed values, row by row, for every kind of model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from kan_engine.arrays import FloatArray
from kan_engine.data.cells import UNSEEN_CODE, format_label, read_cells
from kan_engine.data.decoding import ClassDecoding
from kan_engine.data.diagnostics import Diagnostic
from kan_engine.data.profile import profile_frame
from kan_engine.data.sources import Source, check_columns, list_columns
from kan_engine.data.trajectory_reader import read_trajectories
from kan_engine.models.base import Model
from kan_engine.models.ode import OdeModel
from kan_engine.models.table import TableModel
from kan_engine.spec.base import InputError
from kan_engine.spec.card import ModelCard
from kan_engine.spec.columns import Column
from kan_engine.spec.dynamics import OdeTask
from kan_engine.spec.metrics import Scores, finite_or_none
from kan_engine.spec.tables import TableTask
from kan_engine.spec.training import SplitSpec
from kan_engine.spec.validation import Moments, PartialScores
from kan_engine.stats.scores import compute_scores

MIN_PROBABILITY = 1e-15
"""Keeps the log loss finite for a class that the model does not know."""


class ColumnResiduals(NamedTuple):
    """One target or state, with a value for each row. A class is text, or None where missing."""

    observed: NDArray[Any]
    predicted: NDArray[Any]
    residual: FloatArray
    """Observed minus predicted. For a classifier, 1 minus the observed class's probability."""


@dataclass(frozen=True)
class Residuals:
    """The comparison of a table's rows with the numbers that a model predicts for them."""

    columns: dict[str, ColumnResiduals]
    weights: FloatArray
    """Each row's weight in the scores. It is 0 for a row that is not scored."""
    diagnostics: Sequence[Diagnostic]

    def score_rows(self, mask: NDArray[np.bool_] | bool = True) -> PartialScores:
        """Score the rows of `mask` that have a positive weight and an observed value."""
        observed = np.stack([each.observed for each in self.columns.values()], axis=1)
        predicted = np.stack([each.predicted for each in self.columns.values()], axis=1)
        rows = mask & (self.weights > 0) & np.isfinite(observed).any(axis=1)
        observed, weights = observed[rows], self.weights[rows]
        moments = {
            name: _compute_moments(values[is_observed], weights[is_observed])
            for name, values in zip(self.columns, observed.T, strict=True)
            if (is_observed := np.isfinite(values)).any()
        }
        scores = compute_scores(observed, predicted[rows], list(self.columns), weights)
        return PartialScores(scores=scores, moments=moments)


@dataclass(frozen=True)
class ClassResiduals(Residuals):
    """The comparison with a classifier."""

    probabilities: FloatArray
    """Of each row's observed class."""

    def score_rows(self, mask: NDArray[np.bool_] | bool = True) -> PartialScores:
        ((name, column),) = self.columns.items()
        rows = mask & (self.weights > 0) & pd.notna(column.observed)
        if not rows.any():
            return PartialScores(scores=Scores(rows=0))
        weights, is_correct = self.weights[rows], (column.observed == column.predicted)[rows]
        losses = -np.log(self.probabilities[rows].clip(min=MIN_PROBABILITY))
        scores = Scores(
            rows=len(weights),
            accuracy=np.average(is_correct, weights=weights),
            log_loss=finite_or_none(float(np.average(losses, weights=weights))),
        )
        return PartialScores(scores=scores, moments={name: Moments(weight=weights.sum())})


def select_columns(card: ModelCard, source: Source) -> list[str]:
    """Return the columns of `source` that `compute_residuals` reads, or raise `InputError`.

    Weights and standard deviations are optional, and so are all but one of a table's targets.
    """
    task, available = card.task, set(list_columns(source))
    optional = list(list_noise_columns(task))
    if isinstance(task, OdeTask):
        required = [name for name in task.columns if name not in optional]
    else:
        targets = [column.name for column in card.columns if column.role == "target"]
        required = [column.name for column in card.columns if column.role == "input"]
        required += [name for name in targets if name in available] or targets
    check_columns(source, required)
    return list(dict.fromkeys([*required, *(name for name in optional if name in available)]))


def compute_residuals(model: Model, frame: pd.DataFrame) -> Residuals:
    """Compare `model` with a parsed table that has the columns of `select_columns`."""
    if isinstance(model, OdeModel):
        return _compare_trajectories(model, frame)
    if isinstance(model, TableModel) and isinstance(model.decoding, ClassDecoding):
        return _compare_classes(model, model.decoding, frame)
    prediction = model.predict(frame)
    names = [c.name for c in model.card.columns if c.role == "target" and c.name in frame]
    columns = {
        name: _subtract_prediction(read_numbers(frame, name), prediction.columns[name])
        for name in names
    }
    return Residuals(columns, _read_weights(model, frame), prediction.diagnostics)


def complete_trajectory_frame(task: OdeTask, frame: pd.DataFrame) -> pd.DataFrame:
    """Add uniform weights and standard deviations where they are absent, and check the types."""
    frame = frame.copy(deep=False)
    for name in set(list_noise_columns(task)).difference(frame.columns):
        frame[name] = 1.0
    task.resolve_columns(profile_frame(frame[list(task.columns)]))
    return frame


def read_numbers(frame: pd.DataFrame, name: str) -> FloatArray:
    return read_cells(frame, [Column(name=name, type="number")])[:, 0]


def list_noise_columns(task: object) -> Sequence[str]:
    weight = task.weight if isinstance(task, TableTask | OdeTask) else None
    return [*getattr(task, "sigma", {}).values(), *filter(None, [weight])]


def _read_weights(model: Model, frame: pd.DataFrame) -> FloatArray:
    task = model.card.task
    if isinstance(task, TableTask) and task.weight and task.weight in frame:
        return np.nan_to_num(read_numbers(frame, task.weight))
    return np.ones(len(frame))


@np.errstate(all="ignore")
def _subtract_prediction(observed: FloatArray, predicted: FloatArray) -> ColumnResiduals:
    return ColumnResiduals(observed, predicted, observed - predicted)


@np.errstate(all="ignore")
def _compute_moments(values: FloatArray, weights: FloatArray) -> Moments:
    mean = float(np.average(values, weights=weights))
    variance = float(np.average((values - mean) ** 2, weights=weights))
    return Moments(
        weight=weights.sum(), mean=finite_or_none(mean), variance=finite_or_none(variance)
    )


def _compare_classes(model: Model, decoding: ClassDecoding, frame: pd.DataFrame) -> Residuals:
    name, labels = decoding.target, tuple(map(format_label, decoding.classes))
    prediction = model.predict(frame)
    cells = frame[name].replace([np.inf, -np.inf], np.nan)
    column = Column(name=name, type="category", categories=labels)
    codes = read_cells({name: cells}, [column])[:, 0]
    probabilities = np.stack([prediction.columns[n] for n in decoding.probability_columns], axis=1)
    is_known, is_unseen = codes >= 0, codes == UNSEEN_CODE
    known_codes, label_array = codes[is_known].astype(int), np.array(labels, object)
    observed = np.full(len(frame), None, object)
    observed[is_known] = label_array[known_codes]
    observed[is_unseen] = [format_label(cell) for cell in cells[is_unseen]]
    observed_probabilities = np.where(is_unseen, 0.0, np.nan)
    observed_probabilities[is_known] = probabilities[is_known, known_codes]
    diagnostics = list(prediction.diagnostics)
    if is_unseen.any():
        message = (
            f"{is_unseen.sum():,} row(s) have a class that the model does not know, such as "
            f"{observed[is_unseen][0]!r}. They count as misclassified."
        )
        diagnostics.append(Diagnostic("unknown_class", name, message))
    predicted = label_array[probabilities.argmax(axis=1)]
    columns = {name: ColumnResiduals(observed, predicted, 1 - observed_probabilities)}
    return ClassResiduals(columns, _read_weights(model, frame), diagnostics, observed_probabilities)


def _compare_trajectories(model: OdeModel, frame: pd.DataFrame) -> Residuals:
    """Simulate each trajectory in open loop. The rows that give its start are not scored."""
    task = model.task
    frame = complete_trajectory_frame(task, frame)
    observations = read_trajectories(frame, task).observations
    replays = model.replay_trajectories(frame, SplitSpec(validation=0))
    simulated = np.concatenate([replay.simulated for replay in replays])
    is_history = np.concatenate([replay.history_mask for replay in replays])
    rows, samples, states = (
        observations.row_indices,
        observations.sample_indices,
        observations.state_indices,
    )
    observed, predicted = np.full((2, len(task.states), len(frame)), np.nan)
    observed[states, rows], predicted[states, rows] = (
        observations.values,
        simulated[samples, states],
    )
    weights = np.zeros(len(frame))
    weights[rows] = ~is_history[samples]
    diagnostics = []
    if stopped_count := sum(not np.isfinite(replay.simulated).all() for replay in replays):
        message = f"The simulation diverged or reached its step limit in {stopped_count:,} series."
        diagnostics.append(Diagnostic("nonfinite_output", None, message))
    columns = dict(zip(task.states, map(_subtract_prediction, observed, predicted), strict=True))
    return Residuals(columns, weights, diagnostics)


def make_no_rows_error(model: Model) -> InputError:
    names = [repr(c.name) for c in model.card.columns if c.role in ("target", "state")]
    return InputError("too_few_rows", f"No row has a value of {' or '.join(names[:20])} to score.")
