"""Rounding of fitted constants to simple numbers, for tables and ODEs alike."""

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

from kan_engine.spec.expression import Expression, collect_constants, with_constants
from kan_engine.symbolic.simple_numbers import find_most_likely_number

MAX_SNAP_Z_SCORE = 3.0
"""A constant never moves by more than this many standard errors."""


@dataclass(frozen=True)
class SnapProposal[Key: Hashable]:
    """A constant that is more likely a simple number than not."""

    key: Key
    """Identifies the constant. A key whose proposal was rejected is not tried again."""
    snapped_value: float
    log_odds: float


def propose_snap[Key: Hashable](
    key: Key, value: float, standard_error: float
) -> SnapProposal[Key] | None:
    """Return the proposal for an estimate, or None if no simple number is likely."""
    log_odds, snapped_value = compute_snap_odds(value, standard_error)
    return SnapProposal(key, snapped_value, log_odds) if log_odds > 0 else None


def snap_greedily[Fit, Key: Hashable](
    fit: Fit,
    propose_snaps: Callable[[Fit], Iterable[SnapProposal[Key] | None]],
    apply_snap: Callable[[Fit, SnapProposal[Key]], tuple[Fit, float] | None],
    is_interrupted: Callable[[], bool] = lambda: False,
) -> Fit:
    """Apply the most probable proposal that passes a likelihood ratio test, until none is left.

    Args:
        apply_snap: Fixes the constant and refits the others. Returns the new fit and its loss of
            log likelihood, or None if the refit fails.
    """
    rejected: set[Key] = set()
    while not is_interrupted():
        proposals = [each for each in propose_snaps(fit) if each and each.key not in rejected]
        if not proposals:
            break
        proposal = max(proposals, key=lambda each: each.log_odds)
        result = apply_snap(fit, proposal)
        if result and result[1] < MAX_SNAP_Z_SCORE**2 / 2:
            fit = result[0]
        else:
            rejected.add(proposal.key)
    return fit


def compute_snap_odds(value: float, standard_error: float) -> tuple[float, float]:
    """Return the log odds that an estimate is of a simple number, and the most probable one."""
    if not 0 < standard_error < abs(value) < math.inf:
        return -math.inf, value
    simple, length = find_most_likely_number(abs(value), standard_error)
    if abs(simple.value - abs(value)) > MAX_SNAP_Z_SCORE * standard_error:
        return -math.inf, value
    # Long simple numbers are dense, so one is often near by chance: their cost counts extra.
    log_precision = math.log(abs(value) / standard_error)
    log_odds = log_precision - length - 0.5 * simple.cost - 0.3 - bool(simple.pi_power)
    return log_odds, math.copysign(simple.value, value)


def round_constants(expression: Expression) -> Expression:
    """Remove floating-point error from short decimals: 9.809999999999999 becomes 9.81."""
    values = collect_constants([expression])
    rounded = {name: float(f"{value:.8g}") for name, value in values.items()}
    close = {n: v for n, v in rounded.items() if abs(v - values[n]) < 1e-11 * abs(values[n])}
    return with_constants(expression, close)
