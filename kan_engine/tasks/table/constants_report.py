"""The report on the constants of a table's formulas, typed or searched."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kan_engine.arrays import Array, IndexArray
from kan_engine.models.table import TableModel
from kan_engine.spec.estimates import Estimate
from kan_engine.spec.expression import Expression, collect_constants
from kan_engine.stats.estimates import build_fit_statistics, merge_correlations
from kan_engine.stats.least_squares_profile import ResidualFunction
from kan_engine.stats.least_squares_report import estimate_least_squares
from kan_engine.stats.likelihood import Likelihood
from kan_engine.symbolic.estimation.problem import ConstantProblem
from kan_engine.symbolic.weighting import TargetSample


class ConstantsFit(NamedTuple):
    """The constants of expressions that were fitted together. Sequences have an entry a target."""

    estimates: dict[str, Estimate]
    correlations: dict[str, dict[str, float]]
    parameter_count: int
    likelihoods: Sequence[Likelihood]
    row_weights: Sequence[Array]


def collect_standard_errors(fits: Sequence[ConstantsFit]) -> dict[str, float | None]:
    return {name: each.standard_error for fit in fits for name, each in fit.estimates.items()}


def make_residual_function(problem: ConstantProblem, weights: Array) -> ResidualFunction:
    def linearize_residuals(constants: Array) -> tuple[Array, Array]:
        predicted, jacobian = problem.linearize(constants)
        return (predicted - problem.observed) * weights, jacobian * weights

    return linearize_residuals


def describe_searched_constants(
    expression: Expression,
    variables: Sequence[str],
    sample: TargetSample,
    likelihood: Likelihood,
    fitted_indices: IndexArray,
    confidence: float,
) -> ConstantsFit:
    """Report on a searched formula as if its form had been given.

    Args:
        fitted_indices: The rows of `sample` that its constants were fitted to.
    """
    sample = sample.select_rows(fitted_indices)
    likelihood = likelihood._replace(
        measurements=sample.measurements,
        predicted=likelihood.predicted[fitted_indices],
        outlier_mask=likelihood.outlier_mask[fitted_indices],
    )
    weights = sample.compute_weights(likelihood) * ~likelihood.outlier_mask
    constants, mask = collect_constants([expression]), weights > 0
    estimates: dict[str, Estimate] = {}
    correlations: dict[str, dict[str, float]] = {}
    if constants and mask.any():
        columns, targets = sample.columns[:, mask], sample.observed[None, mask]
        problem = ConstantProblem([expression], variables, columns, targets, {})
        estimates, correlations = estimate_least_squares(
            problem.names,
            np.array([*constants.values()]),
            make_residual_function(problem, weights[mask]),
            confidence,
        )
    return ConstantsFit(estimates, correlations, len(constants), [likelihood], [sample.row_weights])


@np.errstate(all="ignore")
def attach_constants_report(
    model: TableModel, fits: Sequence[ConstantsFit], confidence: float
) -> TableModel:
    """Add the intervals to the constants of the card's formula, and add the fit's statistics."""
    formula = model.card.formula
    if not (formula and fits):
        return model
    estimates = {name: each for fit in fits for name, each in fit.estimates.items()}
    constants = {
        name: estimates.get(name, each).model_copy(update={"value": each.value, "unit": each.unit})
        for name, each in formula.constants.items()
    }
    statistics = build_fit_statistics(
        [likelihood for fit in fits for likelihood in fit.likelihoods],
        sum(fit.parameter_count for fit in fits),
        confidence,
        merge_correlations([fit.correlations for fit in fits]),
        row_weights=[weights for fit in fits for weights in fit.row_weights],
    )
    formula = formula.model_copy(update={"constants": constants})
    return model.with_card(formula=formula, fit_statistics=statistics)
