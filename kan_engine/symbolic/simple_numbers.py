"""The simple numbers that a constant may snap to, with their description lengths."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from kan_engine.arrays import Array

_PI_POWERS = {0.0: 0.0, 1.0: 1.8, -1.0: 1.8, 2.0: 3.5, -2.0: 3.5}
_MAX_FRACTION_PART = 32
_MAX_INTEGER = 100


class SimpleNumber(NamedTuple):
    """`numerator / denominator * pi**pi_power`, or its square root if `is_square_root`."""

    value: float
    cost: float
    """In nats."""
    numerator: int
    denominator: int
    pi_power: float
    is_square_root: bool


def _measure_integer(number: int) -> float:
    return (
        0.0 if number == 1 else 0.4 + (1.0 if number.bit_count() == 1 else 1.5) * math.log(number)
    )


@cache
def _build_number_table() -> tuple[list[SimpleNumber], Array, Array]:
    parts = range(1, _MAX_FRACTION_PART + 1)
    ratios = {(p, q) for p in parts for q in parts if math.gcd(p, q) == 1 and min(p, q) <= 5}
    ratios |= {(p, 1) for p in range(1, _MAX_INTEGER + 1)}
    numbers = []
    for p, q in sorted(ratios):
        for pi_power, extra in _PI_POWERS.items():
            value = p / q * math.pi**pi_power
            cost = 0.5 + _measure_integer(p) + _measure_integer(q) + extra
            numbers.append(SimpleNumber(value, cost, p, q, pi_power, is_square_root=False))
            if p * q <= 3 and abs(pi_power) < 2 and value != 1:
                numbers.append(
                    SimpleNumber(math.sqrt(value), cost + 3, p, q, pi_power, is_square_root=True)
                )
    numbers.sort()
    return numbers, np.array([n.value for n in numbers]), np.array([n.cost for n in numbers])


def find_most_likely_number(magnitude: float, error: float) -> tuple[SimpleNumber, float]:
    """Return the most probable simple number for an estimate, and its negative log posterior."""
    numbers, values, costs = _build_number_table()
    total = costs + 0.5 * ((values - magnitude) / error) ** 2
    best = int(np.argmin(total))
    return numbers[best], float(total[best])


def recognize_number(magnitude: float) -> SimpleNumber | None:
    """Return the simple number that equals `magnitude` up to rounding, if there is one."""
    numbers, values, _ = _build_number_table()
    number = numbers[min(int(values.searchsorted(magnitude * (1 - 1e-14))), len(numbers) - 1)]
    return number if math.isclose(number.value, magnitude, rel_tol=1e-14) else None
