"""Round a formula's numbers for display, keeping the digits that its error depends on."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from kan_engine.arrays import Array
from kan_engine.expressions.printing import DISPLAY_DIGITS
from kan_engine.kernels.tape import compile_tape, run_tape
from kan_engine.spec.expression import (
    PI,
    Constant,
    Expression,
    Number,
    collect_constants,
    iter_nodes,
    map_leaves,
)
from kan_engine.spec.number_text import MAX_DIGITS

type Expressions = Mapping[str, Expression]
type ErrorFunction = Callable[[Expressions], Array]
"""Returns any number of error measures, such as the RMSE of each target or state."""

MAX_ERROR_INCREASE = 0.01
"""Half of the documented 2%, since the error is measured on a sample of the rows."""
MIN_RELATIVE_ERROR = 1e-6
"""An exact fit is displayed as if it had this error, as a fraction of the target's spread."""
MAX_LITERAL_DIGITS = 12
"""A fixed number with at most this many digits was typed or chosen, and is never rounded."""


def round_for_display(expressions: Expressions, compute_errors: ErrorFunction) -> Expressions:
    """Round each number to the fewest digits, at least `DISPLAY_DIGITS`, that keep the errors."""
    leaves = (node for tree in expressions.values() for node in iter_nodes(tree))
    digits = {leaf: DISPLAY_DIGITS for leaf in leaves if _is_roundable(leaf)}
    with np.errstate(all="ignore"):
        limits = (1 + MAX_ERROR_INCREASE) * np.asarray(compute_errors(expressions))

        def keeps_errors(trial: Mapping[Expression, int]) -> bool:
            errors = compute_errors(_round_leaves(expressions, trial))
            return bool(np.all((errors <= limits) | ~np.isfinite(limits)))

        def with_digits(leaves: Sequence[Expression], count: int) -> dict[Expression, int]:
            return digits | dict.fromkeys(leaves, count)

        def minimize_digits(leaves: Sequence[Expression], max_count: int) -> None:
            counts = range(DISPLAY_DIGITS, max_count)
            index = bisect_left(counts, True, key=lambda n: keeps_errors(with_digits(leaves, n)))
            digits.update(with_digits(leaves, DISPLAY_DIGITS + index))

        if not keeps_errors(digits):
            minimize_digits(list(digits), MAX_DIGITS)
            for leaf in list(digits):
                minimize_digits([leaf], digits[leaf])
    return _round_leaves(expressions, digits)


def make_error_function(
    names: Sequence[str], columns: Array, targets: Mapping[str, Array], weights: Mapping[str, Array]
) -> ErrorFunction:
    """Return the function that gives each target's weighted and unweighted RMSE on a table.

    Args:
        columns: The inputs `names`, with shape (inputs, rows).
        weights: The factor on each row's residual. A row with weight 0 is skipped.
    """

    def compute_errors(expressions: Expressions) -> Array:
        errors = []
        for name, expression in expressions.items():
            mask = weights[name] > 0
            observed = targets[name][mask]
            residuals = evaluate_on_columns(expression, names, columns)[mask] - observed
            deviations = observed - np.median(observed)
            for factors in (weights[name][mask], 1.0):
                floor = MIN_RELATIVE_ERROR * compute_rms(deviations * factors)
                errors.append(np.hypot(compute_rms(residuals * factors), floor))
        return np.array(errors)

    return compute_errors


def make_constant_error_function(
    expressions: Expressions, standard_errors: Mapping[str, float | None]
) -> ErrorFunction:
    """Return the error function for use without data: each constant's distance from its value."""
    constants = collect_constants(expressions.values())
    values = np.array(list(constants.values()))
    errors = np.array([standard_errors.get(name) or np.inf for name in constants])
    errors = np.hypot(errors, MIN_RELATIVE_ERROR * values)

    def compute_errors(rounded: Expressions) -> Array:
        return np.hypot(errors, list(collect_constants(rounded.values()).values()) - values)

    return compute_errors


def evaluate_on_columns(expression: Expression, names: Sequence[str], columns: Array) -> Array:
    """Return the value at each row of `columns`, which has shape (inputs, rows)."""
    constants = np.array(list(collect_constants([expression]).values()))
    return run_tape(compile_tape([expression], names), constants, columns)[0]


def compute_rms(values: Array) -> float:
    """Return the root mean square without overflow, or infinity if any value is not finite."""
    peak = float(np.abs(values).max(initial=0))
    if not 0 < peak < np.inf:
        return 0.0 if peak == 0 else np.inf
    return peak * float(np.sqrt(np.mean((values / peak) ** 2)))


def _is_roundable(node: Expression) -> bool:
    if isinstance(node, Number):
        return node != PI and node.value != _round_value(node.value, MAX_LITERAL_DIGITS)
    return isinstance(node, Constant)


def _round_value(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")


def _round_leaves(expressions: Expressions, digits: Mapping[Expression, int]) -> Expressions:
    def round_leaf(leaf: Expression) -> Expression:
        match leaf:
            case Constant(name, value) if leaf in digits:
                return Constant(name, _round_value(value, digits[leaf]))
            case Number(value) if leaf in digits:
                return Number(_round_value(value, digits[leaf]))
        return leaf

    return {name: map_leaves(tree, round_leaf) for name, tree in expressions.items()}
