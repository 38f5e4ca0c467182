"""The standard errors of fitted constants, and the groups that the data cannot separate."""

from typing import NamedTuple

import numpy as np
from scipy.sparse.csgraph import connected_components

from kan_engine.arrays import Array
from kan_engine.dynamics.equations.estimation import EquationFit
from kan_engine.dynamics.equations.least_squares import (
    compute_normal_equations,
    eliminate_initial_states,
    regularize_state_blocks,
)

MIN_EIGENVALUE = 1e-11
"""Of the information matrix, scaled to a unit diagonal. Smaller ones are rounding error."""
MIN_NULL_COMPONENT = 1e-4
"""A constant with a larger entry in the null space's projector is not identifiable."""


class Uncertainty(NamedTuple):
    """Arrays have one entry for each constant."""

    covariance: Array
    """NaN for a constant that is fixed, at a bound, or not identifiable."""
    has_effect: Array
    is_at_bound: Array
    """Excludes constants that equal bounds fix."""
    confounded_groups: list[list[int]]
    """A group of one is confounded with an estimated initial state."""
    factor: Array
    """(constants, rank): a root of the covariance over the directions that the data determine."""
    state_factors: Array
    """(trajectories, states, rank): how the initial states follow those directions."""
    state_covariances: Array
    """(trajectories, states, states): of the initial states, at fixed constants."""

    @property
    def state_variances(self) -> Array:
        """(trajectories, states), with the constants' uncertainty included."""
        return self.state_covariances.diagonal(0, 1, 2) + np.sum(self.state_factors**2, axis=2)

    @property
    def standard_errors(self) -> Array:
        return np.sqrt(self.covariance.diagonal())


@np.errstate(all="ignore")
def estimate_uncertainty(fit: EquationFit) -> Uncertainty:
    """Invert the constants' Fisher information, with the initial states profiled out."""
    problem, constants = fit.problem, fit.evaluation.parameters.constants
    system, count = problem.system, len(constants)
    hessians, gradients = compute_normal_equations(problem, fit.evaluation, fit.residual_model)
    is_unknown = np.ones(gradients.shape, bool)
    is_unknown[:, count:] = np.isnan(problem.known_initial_states)
    hessians *= is_unknown[:, :, None] & is_unknown[:, None, :]
    information, _, solutions = eliminate_initial_states(hessians, gradients, count, 0.0)
    norms = np.sqrt(hessians[:, :count, :count].sum(axis=0).diagonal())
    is_interior = (constants > system.lower_bounds) & (constants < system.upper_bounds)
    indices = np.flatnonzero(is_interior & (norms > 0))
    block, scales = np.ix_(indices, indices), np.outer(norms[indices], norms[indices])
    eigenvalues, vectors = np.linalg.eigh(information[block] / scales)
    is_null = eigenvalues < MIN_EIGENVALUE
    is_linked = np.abs(vectors[:, is_null] @ vectors[:, is_null].T) > MIN_NULL_COMPONENT
    is_confounded, labels = is_linked.diagonal(), connected_components(is_linked)[1]
    factor = np.zeros((count, int((~is_null).sum())))
    factor[indices] = vectors[:, ~is_null] / np.sqrt(eigenvalues[~is_null]) / norms[indices, None]
    covariance = np.full((count, count), np.nan)
    covariance[block] = np.where(
        is_confounded | is_confounded[:, None], np.nan, (factor @ factor.T)[block]
    )
    groups = [
        indices[(labels == label) & is_confounded].tolist()
        for label in np.unique(labels[is_confounded])
    ]
    is_at_bound = ~is_interior & (system.lower_bounds < system.upper_bounds)
    state_covariances = np.linalg.inv(regularize_state_blocks(hessians, count, 0.0))
    state_covariances *= (hessians != 0).any(axis=2)[:, count:, None]
    state_factors = -solutions[..., :count] @ factor
    return Uncertainty(
        covariance, norms > 0, is_at_bound, groups, factor, state_factors, state_covariances
    )
