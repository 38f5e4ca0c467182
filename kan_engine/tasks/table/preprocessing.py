"""Fit the input encoding and the target decoding to the non-test rows."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from kan_engine.arrays import FloatArray
from kan_engine.data.column_scaling import ColumnScaling
from kan_engine.data.decoding import Decoding, RegressionDecoding
from kan_engine.data.encoding import Encoding, Feature
from kan_engine.data.transforms.registry import TRANSFORMS
from kan_engine.spec.card import ModelColumn
from kan_engine.spec.tables import (
    CYCLE_PERIODS,
    count_indicators,
    find_calendar_cycles,
    needs_missing_flag,
)
from kan_engine.tasks.table.dataset import TableDataset, compute_std, subsample_rows

SAMPLE_ROWS = 20_000
MAX_SKEWNESS = 0.5
STDS_PER_UNIT = 2.0
"""Standard deviations to one unit of input, which keeps tanh nearly linear over most rows."""

type Scaler = Callable[[FloatArray], ColumnScaling]
"""Chooses a column's scaling from its values."""


def fit_identity_scaling(values: FloatArray) -> ColumnScaling:
    return ColumnScaling()


def fit_standard_scaling(
    values: FloatArray,
    nonlinearity: ColumnScaling | None = None,
    stds_per_unit: float = STDS_PER_UNIT,
) -> ColumnScaling:
    nonlinearity = nonlinearity or ColumnScaling()
    transformed = nonlinearity.transform_values(values)
    return nonlinearity.with_shift_and_scale(
        transformed.mean(), stds_per_unit * compute_std(transformed)
    )


def fit_log_scaling(values: FloatArray) -> ColumnScaling:
    """Take the logarithm of a column of one sign, which turns products of powers into sums."""
    return fit_standard_scaling(values, _make_log_scaling(values))


def fit_deskewed_scaling(values: FloatArray) -> ColumnScaling:
    """Apply the transform that best reduces a column's skewness, so that it spans the grid."""
    skewness = _compute_skewness(values)
    if abs(skewness) < MAX_SKEWNESS or len(np.unique(values)) < 4:
        return fit_standard_scaling(values)
    slope, winsorized = np.sign(skewness), _winsorize(values)
    minimum, width = (slope * values).min(), compute_std(winsorized)
    # The floor holds the input still soon after it leaves the rows' range on the steep side.
    candidates = [
        ColumnScaling(nonlinearity=name, slope=slope, offset=gap - minimum, floor=gap / 3)
        for name, transform in TRANSFORMS.items()
        if transform.reduces_skewness
        for gap in width * np.array([0.03, 0.1, 0.3, 1.0, 3.0, 10.0])
    ]
    if (
        (unshifted := _make_log_scaling(values))
        and unshifted.slope == slope
        and minimum < 0.03 * width
    ):
        candidates.append(unshifted)
    return fit_standard_scaling(
        winsorized,
        min(
            candidates,
            key=lambda nonlinearity: abs(
                _compute_skewness(nonlinearity.transform_values(winsorized))
            ),
        ),
    )


def fit_standard_target_scaling(values: FloatArray) -> ColumnScaling:
    return fit_standard_scaling(values, stds_per_unit=1.0)


def fit_log_target_scaling(values: FloatArray) -> ColumnScaling:
    return fit_standard_scaling(values, _make_log_scaling(values), stds_per_unit=1.0)


def fit_uncentered_target_scaling(values: FloatArray) -> ColumnScaling:
    """Scale without centring, since a product minus its mean is no longer a product."""
    standard = fit_standard_target_scaling(values)
    is_far_from_zero = abs(standard.shift) > 10 * standard.scale
    return (
        standard
        if is_far_from_zero
        else standard.with_shift_and_scale(0.0, math.hypot(standard.shift, standard.scale))
    )


def _make_log_scaling(values: FloatArray) -> ColumnScaling | None:
    """Return a logarithmic scaling, or None if the values have both signs or a zero."""
    if not (values.min() > 0 or values.max() < 0):
        return None
    return ColumnScaling(
        nonlinearity="log", slope=np.sign(values[0]), floor=np.abs(values).min() / 1000
    )


def _winsorize(values: FloatArray) -> FloatArray:
    """Clip to the 1st and 99th percentiles, so that a few extreme cells cannot set the scale."""
    low, high = np.quantile(values, [0.01, 0.99])
    return values.clip(low, high) if high > low else values


def _compute_skewness(values: FloatArray) -> float:
    return float((((values - values.mean()) / (compute_std(values) or 1.0)) ** 3).mean())


def fit_encoding(
    dataset: TableDataset, scaler: Scaler = fit_standard_scaling, names: Sequence[str] | None = None
) -> Encoding:
    """Return the encoding of the inputs, with as many features as `get_network_shape` counts."""
    rows, features = subsample_rows(dataset.split.non_test, SAMPLE_ROWS), []
    for column in dataset.inputs:
        if names is None or column.name in names:
            cells = dataset.get_cells([column], rows)[:, 0]
            values = cells[~np.isnan(cells)]
            if column.type == "category":
                features += _build_indicator_features(dataset, column, values)
            else:
                features += _build_number_features(dataset, column, values, scaler)
    return Encoding(dataset.inputs, features)


def fit_decoding(dataset: TableDataset, scaler: Scaler = fit_standard_target_scaling) -> Decoding:
    if dataset.classes:
        return dataset.classes
    targets = [
        column[~np.isnan(column)] for column in dataset.get_targets(dataset.split.non_test).T
    ]
    return RegressionDecoding(
        targets=dataset.task.target_names, scalings=tuple(map(scaler, targets))
    )


def _build_indicator_features(
    dataset: TableDataset, column: ModelColumn, codes: FloatArray
) -> list[Feature]:
    categories, profiled_column = (
        column.categories or (),
        dataset.job.profile.get_column(column.name),
    )
    counts = dict(
        zip(categories, np.bincount(codes.astype(int), minlength=len(categories)), strict=True)
    )
    by_frequency = sorted(profiled_column.categories or (), key=lambda name: -counts.get(name, 0))
    count = count_indicators(profiled_column)
    # Of two categories the rarer gets the input, so that an unseen one counts as the commoner.
    chosen = by_frequency[-1:] if count == 1 else sorted(by_frequency[:count])
    return [
        Feature(
            name=f"{column.name} = {category}",
            column=column.name,
            category=category,
            scaling=ColumnScaling(shift=counts.get(category, 0) / max(len(codes), 1)),
        )
        for category in chosen
    ]


def _build_number_features(
    dataset: TableDataset, column: ModelColumn, values: FloatArray, scaler: Scaler
) -> list[Feature]:
    name, profile = column.name, dataset.job.profile
    fill_value = float(np.median(values)) if len(values) else column.minimum or 0.0
    # A sample may lack the extremes, which decide whether a logarithm is possible.
    values = np.append(values, np.setdiff1d([column.minimum or 0.0, column.maximum or 0.0], values))
    is_standardized = column.type == "datetime" and scaler is not fit_identity_scaling
    scaling = (fit_standard_scaling if is_standardized else scaler)(values)
    features = [Feature(name=name, column=name, fill_value=fill_value, scaling=scaling)]
    for cycle in find_calendar_cycles(profile.get_column(name), profile.rows):
        for wave, phase in (("sine", 0.0), ("cosine", math.pi / 2)):
            scaling = ColumnScaling(
                nonlinearity="sin", slope=2 * math.pi / CYCLE_PERIODS[cycle], offset=phase
            )
            feature_name = f"{name}: {wave} of the {cycle}"
            features.append(
                Feature(name=feature_name, column=name, fill_value=fill_value, scaling=scaling)
            )
    if needs_missing_flag(profile.get_column(name), profile.rows):
        features.append(Feature(name=f"{name} is missing", column=name, is_missing_flag=True))
    return features
