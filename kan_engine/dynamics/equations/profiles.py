"""The profile likelihood of an equation fit, over its constants and unknown initial values."""

import numpy as np

from kan_engine.arrays import Array
from kan_engine.dynamics.equations.estimation import EquationFit
from kan_engine.dynamics.equations.identifiability import Uncertainty
from kan_engine.dynamics.equations.multistart import FITTING_SETTINGS
from kan_engine.dynamics.equations.problem import Parameters
from kan_engine.spec.estimates import Estimate
from kan_engine.stats.estimates import build_estimates
from kan_engine.stats.least_squares_profile import LeastSquaresProfile

MAX_PROFILED_ENTRIES = 500_000
"""Constants x unknowns x observations. A larger fit keeps its Wald intervals."""


@np.errstate(all="ignore")
def estimate_constants(
    fit: EquationFit, uncertainty: Uncertainty, degrees_of_freedom: float, confidence: float
) -> dict[str, Estimate]:
    """Return each constant's interval, by profile likelihood where the Wald interval misleads."""
    problem, (constants, states) = fit.problem, fit.evaluation.parameters
    system, observations, count = problem.system, problem.observations, len(constants)
    trajectories, state_indices = np.nonzero(np.isnan(problem.known_initial_states))
    names, bounds = system.constant_names, (system.lower_bounds, system.upper_bounds)
    size = count * (count + len(trajectories)) * len(observations.values)
    if fit.effects or size > MAX_PROFILED_ENTRIES:
        return build_estimates(
            names, constants, uncertainty.covariance, degrees_of_freedom, confidence, bounds=bounds
        )
    owners = problem.data.repeat_per_sample(np.arange(len(states)))[observations.sample_indices]
    columns = np.append(np.arange(count), count + state_indices)
    factors = fit.residual_model.weights * np.vstack(
        [np.ones((count, len(owners))), trajectories[:, None] == owners]
    )

    def linearize(batch: Array) -> tuple[Array, Array]:
        residuals = np.empty((len(batch), len(owners)))
        jacobians, initial_states = np.empty((len(batch), *factors.shape)), states.copy()
        for index, row in enumerate(batch):
            initial_states[trajectories, state_indices] = row[count:]
            path, sensitivities, *_ = problem.integrate(
                Parameters(row[:count], initial_states),
                fit.tolerance,
                FITTING_SETTINGS.count_max_steps(problem)
                + 3 * fit.evaluation.integration.step_count,
                with_sensitivities=True,
            )
            residuals[index] = problem.gather_observed(path)
            jacobians[index] = problem.gather_observed(sensitivities).T[columns]
        return (residuals - observations.values) * fit.residual_model.weights, jacobians * factors

    root = np.vstack([uncertainty.factor, uncertainty.state_factors[trajectories, state_indices]])
    root[:count][np.isnan(uncertainty.standard_errors)] = np.nan
    open_ends = np.full(len(trajectories), np.inf)
    bounds = np.append(bounds[0], -open_ends), np.append(bounds[1], open_ends)
    return build_estimates(
        names,
        np.append(constants, states[trajectories, state_indices]),
        root @ root.T,
        degrees_of_freedom,
        confidence,
        bounds=bounds,
        profile=LeastSquaresProfile(linearize, fit.evaluation.loss * len(owners), bounds),
    )
