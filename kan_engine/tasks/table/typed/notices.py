"""What a user must know before relying on the constants of a typed formula."""

from collections.abc import Collection, Iterator, Sequence

from kan_engine.spec.dynamics import format_names
from kan_engine.spec.expression import Expression, collect_constants, collect_variables
from kan_engine.spec.formula import FormulaSpec
from kan_engine.spec.spelling import find_similar_columns
from kan_engine.tasks.table.typed.estimation import Estimation
from kan_engine.tasks.table.typed.misfit import MIN_R2, compute_weighted_r2, has_residual_trend
from kan_engine.tasks.table.typed.uncertainty import Uncertainty

_MISFIT_REMEDY = (
    "The formula may have the wrong shape, or better constants may exist: plot the residuals, and "
    'try "guesses" or "bounds".'
)


def iter_fit_notices(
    targets: Sequence[str], estimation: Estimation, uncertainty: Uncertainty
) -> Iterator[str]:
    """Yield a notice for each test that the fit of `targets` fails."""
    for group in uncertainty.confounded_groups:
        yield (
            f"The data cannot tell {format_names(group)} apart: other values of them fit as well. "
            'Fix one with equal "bounds", merge them in the formula, or measure a wider range.'
        )
    if uncertainty.undetermined:
        yield (
            f"The data does not determine {format_names(uncertainty.undetermined)}: other values "
            'fit as well. Set "bounds", simplify the formula, or measure a wider range.'
        )
    if uncertainty.at_bound:
        yield (
            f"The fit ended at a bound of {format_names(uncertainty.at_bound)}, which has no "
            "standard error there."
        )
    if uncertainty.degrees_of_freedom < 1:
        yield "There are no more values than constants, so there are no standard errors."
    if not estimation.is_converged:
        yield (
            f"The fit of {format_names(targets)} reached its step limit while the constants were "
            'still changing. The optimum may be infinite: set "bounds", or simplify the formula.'
        )
    for target, likelihood in zip(targets, estimation.likelihoods, strict=True):
        if (r2 := compute_weighted_r2(likelihood)) < MIN_R2:
            yield (
                f"The formula explains {max(r2, 0):.0%} of the variance of {target!r}. Unless the "
                f"rest is noise, it does not fit. {_MISFIT_REMEDY}"
            )
        elif has_residual_trend(likelihood):
            yield (
                f"The residuals of {target!r} follow a trend, so the standard errors are too "
                f"small. {_MISFIT_REMEDY}"
            )


def iter_name_notices(
    spec: FormulaSpec, expressions: Collection[Expression], inputs: Sequence[str]
) -> Iterator[str]:
    """Point out the constants that may be misspelt `inputs`, and the inputs that are not read."""
    constants = spec.list_undeclared_constants(collect_constants(expressions))
    for name, column in find_similar_columns(constants, inputs).items():
        yield (
            f"{name!r} is no column, so it was fitted as a constant. There is a column called "
            f"{column!r}: if that was meant, write `{column}`."
        )
    variables = collect_variables(expressions)
    if constants and (unread := [name for name in inputs if name not in variables]):
        yield (
            f"The typed formula does not read the input(s) {format_names(unread)}. Check that none "
            f"of its constants is a misspelt column: {format_names(constants)}."
        )
