"""What a user must know about a fit of typed equations. Each statement follows from a test."""

from collections.abc import Iterator

import numpy as np

from kan_engine.arrays import Array
from kan_engine.dynamics.equations.estimation import EquationFit
from kan_engine.dynamics.equations.identifiability import Uncertainty
from kan_engine.dynamics.equations.residual_tests import list_correlated_states
from kan_engine.spec.base import InputError
from kan_engine.spec.dynamics import OdeTask, format_names
from kan_engine.tasks.ode.problem import OdeProblem

MIN_MISFIT_FRACTION = 1e-3
"""A smaller RMS residual, as a fraction of a state's range, is not reported as a misfit."""
MIN_ALTERNATIVE_SCORE, MIN_ALTERNATIVE_FRACTION = 4.0, 0.25
"""A second solution differs by this many standard errors, and by this fraction, in a constant."""


def check_usable_fit(problem: OdeProblem, fit: EquationFit) -> None:
    """Raise `InputError` if the equations cannot be integrated, or no constant affects them."""
    estimation, system = fit.problem, fit.problem.system
    if not fit.likelihoods:
        observations = estimation.observations
        is_reached = np.isfinite(estimation.gather_observed(fit.evaluation.integration.path))
        remedy = (
            'Check "known" for signs, and for roots, logarithms and divisions that leave their '
            'domain, or give "guesses".'
        )
        if reason := problem.job.progress.stop_reason:
            remedy = f"The search was stopped ({reason}). Give it a larger budget."
        raise InputError(
            "undefined_rate",
            f"The equations could not be integrated as far as row "
            f"{observations.row_indices[~is_reached][0] + 1} with any constants that were tried: "
            f"the rates are undefined or the solution diverges. {remedy}",
        )
    is_free = system.lower_bounds < system.upper_bounds
    sensitivities = estimation.gather_observed(fit.evaluation.integration.sensitivities)
    if is_free.any() and not sensitivities[:, : len(is_free)][:, is_free].any():
        raise InputError(
            "no_usable_model",
            f"No constant ({format_names(system.constant_names)}) affects the measured states, so "
            'none could be fitted. Check "known", "initial" and "guesses".',
        )


def build_fit_notices(task: OdeTask, fit: EquationFit, uncertainty: Uncertainty) -> list[str]:
    notices = [*_describe_constants(fit, uncertainty), *_describe_alternative(fit, uncertainty)]
    if names := _list_misfitted_states(task, fit):
        notices.append(
            f"The residuals of {format_names(names)} are correlated in time, so they are not "
            "measurement noise, and the standard errors are too small. The equations lack "
            'a term, or the trajectories differ in constants that "per_series" does not list, or '
            'the search missed the best constants, which "guesses" can supply.'
        )
    if not fit.evaluation.is_converged:
        notices.append(
            "The constants were still changing when the fit stopped, so they may not be the best. "
            'Give "guesses" or "bounds", or a larger budget if one was set.'
        )
    if fit.perturbation_growth:
        notices.append(
            f"The fitted system multiplies a perturbation by {fit.perturbation_growth:.0e} over a "
            "trajectory, as a chaotic or unstable one does. Its constants were fitted on "
            f"{len(fit.problem.data.offsets) - 1} windows, and a long simulation will leave "
            "the data."
        )
    return notices


def _describe_constants(fit: EquationFit, uncertainty: Uncertainty) -> Iterator[str]:
    system, values = fit.problem.system, fit.evaluation.parameters.constants

    def format_constants(selection: Array | list[int]) -> str:
        return format_names(tuple(np.array(system.constant_names)[selection].tolist()))

    for group in uncertainty.confounded_groups:
        partner = "each other" if len(group) > 1 else "an initial value"
        yield (
            f"The data cannot separate {format_constants(group)} from {partner}: other values fit "
            'equally well. Fix one with equal "bounds", or give known "initial" values.'
        )
    if (mask := ~uncertainty.has_effect & (system.lower_bounds < system.upper_bounds)).any():
        yield (
            f"The measured states do not depend on {format_constants(mask)}, so the value is "
            "arbitrary."
        )
    if (mask := uncertainty.standard_errors > np.abs(values)).any():
        yield (
            f"The data hardly determine {format_constants(mask)}: the standard error exceeds the "
            "value."
        )
    if (mask := uncertainty.is_at_bound).any():
        yield (
            f'The fit stopped at the "bounds" of {format_constants(mask)}, which has no standard '
            "error there."
        )


def _describe_alternative(fit: EquationFit, uncertainty: Uncertainty) -> Iterator[str]:
    """Describe another optimum that differs by more than signs, such as swapped rate constants."""
    values, names = fit.evaluation.parameters.constants, fit.problem.system.constant_names
    for other in fit.alternatives:
        distances = np.abs(np.abs(other) - np.abs(values))
        is_different = distances > MIN_ALTERNATIVE_SCORE * uncertainty.standard_errors
        is_different &= distances > MIN_ALTERNATIVE_FRACTION * np.abs(values)
        is_different &= uncertainty.standard_errors < np.abs(values)
        if is_different.any():
            listed = ", ".join(
                f"{names[k]} = {other[k]:.3g}" for k in np.flatnonzero(is_different)[:20]
            )
            yield (
                f'A second solution fits about as well: {listed}. Choose one with "guesses" or '
                '"bounds".'
            )
            return


def _list_misfitted_states(task: OdeTask, fit: EquationFit) -> tuple[str, ...]:
    problem, observations = fit.problem, fit.problem.observations
    errors = problem.gather_observed(fit.evaluation.integration.path) - observations.values
    fractions = (errors / problem.scales.ranges[observations.state_indices]) ** 2
    return tuple(
        task.states[state]
        for state in list_correlated_states(observations, fit.evaluation.residuals)
        if fractions[observations.state_indices == state].mean() > MIN_MISFIT_FRACTION**2
    )
