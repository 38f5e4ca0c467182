"""How certain a selected form is, and the inputs at which its rivals differ most from it."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from kan_engine.arrays import Array
from kan_engine.expressions.printing import to_text
from kan_engine.spec.expression import Expression, collect_variables
from kan_engine.spec.formula import FormCertainty, NextMeasurement, RivalFormula
from kan_engine.spec.number_text import MAX_DIGITS
from kan_engine.spec.parsing import assign_symbols
from kan_engine.symbolic.display import evaluate_on_columns, make_error_function, round_for_display

MAX_RIVALS = 4
MIN_RIVAL_PROBABILITY = 0.02
TEMPERATURE = 1.5
"""Divides differences of description length, since the prior over forms is only approximate."""
RANGE_MARGIN = 0.25
"""A measurement may lie this fraction of an input's range beyond either end of it."""
MIN_LOG_RANGE_RATIO = 20.0
"""A positive input whose maximum is this multiple of its minimum has a logarithmic range."""
PROBE_COUNT = 512
EQUIVALENCE_TOLERANCE = 0.05
"""Formulas that differ by less at every probe, in noise standard deviations, count as one."""


@np.errstate(all="ignore")
def assess_certainty(
    scores: Mapping[Expression, float],
    selected: Expression,
    names: Sequence[str],
    columns: Array,
    compute_noise_stds: Callable[[Array], Array],
) -> FormCertainty:
    """Return the posterior over forms, and the measurement that maximizes their disagreement.

    Args:
        scores: The description length in nats of each formula and its residuals. It has `selected`.
        columns: The data's inputs `names`, with shape (inputs, rows).
        compute_noise_stds: Maps predicted values to the standard deviations of their noise.
    """
    ranked = sorted(scores, key=lambda each: (each != selected, scores[each]))
    probes = _sample_probes(columns)
    predictions = np.array([evaluate_on_columns(each, names, probes) for each in ranked])
    stds = compute_noise_stds(predictions[0])
    distinct = _select_distinct_rows(predictions / stds)
    lengths = np.array([scores[ranked[index]] for index in distinct])
    weights = np.exp((lengths.min() - lengths) / TEMPERATURE)
    probability, *others = (weights / weights.sum()).tolist()
    pairs = zip(distinct[1:], others, strict=True)
    rivals = dict([pair for pair in pairs if pair[1] >= MIN_RIVAL_PROBABILITY][:MAX_RIVALS])
    if not rivals:
        return FormCertainty(probability=probability)

    compared, weights = predictions[[0, *rivals]], np.array([probability, *rivals.values()])
    deviations = (compared - np.average(compared, axis=0, weights=weights)) / stds
    best = int(np.nan_to_num(weights @ deviations**2, nan=-1, posinf=-1).argmax())
    used = collect_variables([ranked[index] for index in (0, *rivals)])
    is_outside = (probes[:, best] < columns.min(axis=1)) | (probes[:, best] > columns.max(axis=1))
    measurement = NextMeasurement(
        inputs={name: probes[names.index(name), best] for name in names if name in used},
        predictions=tuple(np.nan_to_num(compared[:, best]).tolist()),
        separation=float(np.nan_to_num(np.ptp(compared[:, best]) / stds[best])),
        is_extrapolation=any(is_outside[names.index(name)] for name in used),
    )
    fitted = evaluate_on_columns(selected, names, columns)
    # Against values with this noise, a rival is rounded as if it were the selected formula.
    fitted_stds = compute_noise_stds(fitted)
    noisy = fitted + fitted_stds * np.resize([1.0, -1.0], len(fitted))
    compute_errors = make_error_function(names, columns, {"": noisy}, {"": 1 / fitted_stds})
    symbols = assign_symbols(names)

    def describe_rival(index: int) -> RivalFormula:
        rounded = round_for_display({"": ranked[index]}, compute_errors)[""]
        return RivalFormula(
            expression=to_text(ranked[index], symbols),
            display=to_text(rounded, symbols, digits=MAX_DIGITS),
            probability=rivals[index],
        )

    return FormCertainty(
        probability=probability,
        rivals=tuple(map(describe_rival, rivals)),
        next_measurement=measurement,
    )


def build_certainty_notices(certainties: Mapping[str, FormCertainty]) -> list[str]:
    """Return a notice for each formula that is less than three times as probable as a rival."""
    notices = []
    for name, certainty in certainties.items():
        measurement = certainty.next_measurement
        if measurement and certainty.probability < 3 * certainty.rivals[0].probability:
            point = ", ".join(f"{key!r} = {value:.6g}" for key, value in measurement.inputs.items())
            notices.append(
                f"Several forms fit {name!r} about equally well, such as "
                f"{certainty.rivals[0].display}. They differ most at {point}, by "
                f"{measurement.separation:.2g} standard deviations of the noise. "
                'See the formula\'s "certainty".'
            )
    return notices


def _sample_probes(columns: Array) -> Array:
    """Return (inputs, probes) over the widened ranges. An input keeps its sign."""
    rng, probes = np.random.default_rng(0), []
    rows = rng.integers(columns.shape[1], size=PROBE_COUNT)
    for column in columns:
        low, high, levels = column.min(), column.max(), np.unique(column)
        # The arcsine distribution favors the ends of a range, where forms usually differ most.
        fractions = np.round(rng.beta(0.5, 0.5, PROBE_COUNT), 2) * (1 + 2 * RANGE_MARGIN)
        fractions -= RANGE_MARGIN
        if len(levels) <= 2:
            values = column[rows]  # Whole rows, so that the indicators of a category stay valid.
        elif 0 < MIN_LOG_RANGE_RATIO * low <= high:
            values = low * (high / low) ** fractions
        else:
            limits = low / 2 if low >= 0 else -np.inf, high / 2 if high <= 0 else np.inf
            values = np.clip(low + (high - low) * fractions, *limits)
        probes.append(values)
    return np.array(probes)


def _select_distinct_rows(values: Array) -> list[int]:
    """Return the indices of the rows that differ from all earlier ones where both are defined."""
    distinct: list[int] = []
    for index, row in enumerate(values):
        if all(np.any(np.abs(row - values[other]) > EQUIVALENCE_TOLERANCE) for other in distinct):
            distinct.append(index)
    return distinct
