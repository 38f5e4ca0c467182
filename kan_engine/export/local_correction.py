"""A local correction's arithmetic as graph operations."""

import operator
from functools import reduce

from kan_engine.expressions.graph import Value
from kan_engine.networks.local_correction import LocalCorrection


def write_corrections(function: LocalCorrection, x: Value) -> Value:
    """Write the bias plus the kernel sums, from (rows, inputs) to (rows, outputs)."""
    graph, (bias, centers, coefficients) = x.graph, function.split_weights()[1]
    exponents = [graph.to_value(0) for _ in function.kernels]
    # One input at a time, so that no array is larger than (rows, centres).
    for index, coordinates in enumerate(centers):
        distances = graph.apply("abs", graph.take(x, [index]) - coordinates)
        pairs = zip(exponents, function.kernels, strict=True)
        exponents = [total - distances * kernel.scales[index] for total, kernel in pairs]
    sums = (graph.apply("exp", u) @ m.T for u, m in zip(exponents, coefficients, strict=True))
    return reduce(operator.add, sums) + bias
