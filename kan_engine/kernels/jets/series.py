"""The Taylor coefficients of activations and of an edge's features, as (orders, BLOCK_ROWS)."""

import math

from kan_engine.arrays import Array
from kan_engine.kernels import jit_no_alloc
from kan_engine.kernels.elementary import clamp, exp, sigmoid, tanh
from kan_engine.kernels.jets import BLOCK_ROWS
from kan_engine.kernels.jets.algebra import broadcast, read, set_constant, write
from kan_engine.kernels.jets.plan import RELU, SILU, SOFTSIGN, TANH, JetPlan
from kan_engine.nn.bases.rbf import MIN_EXPONENT


@jit_no_alloc
def expand_function(code: int, x: Array, center: float, radius: float, out: Array) -> None:
    """Expand the function `code` of `(x - center) / radius`, where x is the value of a jet."""
    rate = 1 / radius
    set_constant(out, 0.0)
    u = (read(x, 0) + broadcast(x, -center)) * broadcast(x, rate)
    write(out, 0, u)
    if code == TANH:
        for row in range(BLOCK_ROWS):
            out[0, row] = tanh(out[0, row])
        _solve_riccati(out, rate, 0.0, -rate)
    elif code == SILU:
        for row in range(BLOCK_ROWS):
            out[0, row] = sigmoid(out[0, row])
        _solve_riccati(out, 0.0, rate, -rate)
        for order in range(len(out) - 1, 0, -1):
            write(out, order, u * read(out, order) + broadcast(x, rate) * read(out, order - 1))
        write(out, 0, u * read(out, 0))
    elif code == SOFTSIGN:
        for row in range(BLOCK_ROWS):
            inverse = 1 / (1 + abs(out[0, row]))
            out[0, row] *= inverse
            out[1, row] = rate * inverse * inverse
            for order in range(2, len(out)):
                out[order, row] = -out[order - 1, row] * math.copysign(rate * inverse, out[0, row])
    else:
        write(out, 1, broadcast(x, rate))
        if code == RELU:
            for row in range(BLOCK_ROWS):
                if out[0, row] <= 0:
                    out[0, row] = out[1, row] = 0.0


@jit_no_alloc
def expand_features(plan: JetPlan, node: int, x: Array, scratch: Array, out: Array) -> None:
    """Set `out` (features, orders) for the input `x`: the basis functions, then SiLU."""
    basis_size, order_count = len(out) - 1, out.shape[1]
    expand_function(SILU, x, 0.0, 1.0, out[basis_size])
    z = scratch[order_count]
    expand_function(plan.normalizer, x, plan.centers[node], plan.radii[node], z)
    if len(plan.spline_series):
        _expand_splines(plan.spline_series, z, out)
    else:
        _expand_gaussians(plan.gamma, z, out)
    # Faa di Bruno's formula, from series in z to series in x. `scratch[j]` is (z - z[0]) ** j.
    for order in range(1, order_count):
        write(scratch[1], order, read(z, order))
        for power in range(2, order + 1):
            total = broadcast(z, 0.0)
            for lower in range(power - 1, order):
                total = total + read(scratch[power - 1], lower) * read(z, order - lower)
            write(scratch[power], order, total)
    for feature in range(basis_size):
        series = out[feature]
        for order in range(order_count - 1, 0, -1):
            total = broadcast(z, 0.0)
            for power in range(1, order + 1):
                total = total + read(series, power) * read(scratch[power], order)
            write(series, order, total)


@jit_no_alloc
def _solve_riccati(series: Array, constant: float, linear: float, quadratic: float) -> None:
    """Extend a value to the series of y, where y' = constant + linear y + quadratic y^2."""
    for order in range(len(series) - 1):
        square = broadcast(series, 0.0)
        for lower in range(order + 1):
            square = square + read(series, lower) * read(series, order - lower)
        derivative = (
            broadcast(series, 0.0 if order else constant)
            + broadcast(series, linear) * read(series, order)
            + broadcast(series, quadratic) * square
        )
        write(series, order + 1, derivative * broadcast(series, 1 / (order + 1)))


@jit_no_alloc
def _expand_gaussians(gamma: float, z: Array, out: Array) -> None:
    """Use the three-term recurrence of the Hermite functions."""
    basis_size = len(out) - 1
    for feature in range(basis_size):
        series = out[feature]
        distance = read(z, 0) + broadcast(z, 1 - 2 * feature / (basis_size - 1))
        write(series, 0, distance * distance * broadcast(z, -gamma))
        for row in range(BLOCK_ROWS):
            series[0, row] = exp(series[0, row], MIN_EXPONENT)
        previous, current = broadcast(z, 0.0), read(series, 0)
        for order in range(1, len(series)):
            following = (distance * current + previous) * broadcast(z, -2 * gamma / order)
            previous, current = current, following
            write(series, order, current)


@jit_no_alloc
def _expand_splines(spline_series: Array, z: Array, out: Array) -> None:
    degree = spline_series.shape[1] - 1
    grid = len(out) - 1 - degree
    for feature in range(grid + degree):
        set_constant(out[feature], 0.0)
    for row in range(BLOCK_ROWS):
        clamped = clamp(z[0, row], -1.0, 1.0)
        position, overshoot = (clamped + 1) * grid / 2, z[0, row] - clamped
        interval = min(int(position), grid - 1) if position > 0 else 0  # A NaN gives 0 too.
        for spline in range(degree + 1):
            series = out[interval + spline]
            for order in range(len(series) if overshoot == 0 else 2):
                value = 0.0
                for power in range(degree - order, -1, -1):
                    value = value * (position - interval) + spline_series[order, power, spline]
                series[order, row] = value
            series[0, row] += series[1, row] * overshoot
