"""Shifted variables, such as `year - 2000`, for inputs that lie far from zero."""

import math

from kan_engine.arrays import Array
from kan_engine.symbolic.config import SearchConfig
from kan_engine.symbolic.forms import Form, Input, iter_factors
from kan_engine.symbolic.problem import describe_inputs

MAX_ORIGIN_GAP = 0.02
"""The distance from an origin to the data, as a fraction of the data's span."""
MAX_SHIFT_BONUS = 3.0
"""In nats."""


def propose_input_sets(
    columns: Array, ranges: Array, config: SearchConfig
) -> list[tuple[Input, ...]]:
    """Return the distinct parameterizations to search, starting with the unshifted one.

    A narrow range of temperatures may belong in `exp(-c/T)`, so a shift is only a hypothesis.

    Args:
        ranges: The minimum and maximum of each of `columns`, with shape (inputs, 2).
    """
    origin_sets = [
        tuple(select_origin(low, high, min_ratio) for low, high in ranges.tolist())
        for min_ratio in (math.inf, config.far_offset_ratio, config.min_offset_ratio)
    ]
    return [describe_inputs(columns, origins) for origins in dict.fromkeys(origin_sets)]


def select_origin(low: float, high: float, min_offset_ratio: float) -> float:
    """Return a round number just below `low`, or 0 if the range is within that many spans of 0."""
    span = high - low
    if not 0 < min_offset_ratio * span <= max(low, -high):
        return 0.0
    for digits in range(-math.ceil(math.log10(abs(low))), 400):
        rounded = round(low, digits)
        origin = rounded if rounded <= low else round(rounded - 10.0**-digits, digits)
        if low - origin <= MAX_ORIGIN_GAP * span:
            return origin
    return low


def measure_shifts(form: Form, config: SearchConfig) -> float:
    """Return the length that the form's shifts add: negative for inputs very far from zero."""
    shifted = {factor.input for factor in iter_factors(form) if factor.input.origin}
    # The median of a shifted input is about half of its span.
    ratios = (abs(each.origin) / (2 * each.scale) for each in shifted)
    return sum(max(math.log(config.far_offset_ratio / r), -MAX_SHIFT_BONUS) for r in ratios)
