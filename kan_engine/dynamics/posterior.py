"""The Laplace approximation to the posterior of a vector field's weights and constants."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from kan_engine.arrays import Array, as_array
from kan_engine.dynamics.prior import MAX_EVIDENCE_WEIGHTS, FieldPrior
from kan_engine.dynamics.schur_complement import SchurQuadratic
from kan_engine.dynamics.trainer import MAX_LM_STAGE_COST, FitState, OdeTrainer, ShootingStage
from kan_engine.spec.bounds import get_limits
from kan_engine.spec.expression import Expression
from kan_engine.stats.noise import NoiseModel

LINEARIZATION_STAGE = ShootingStage(8, 100.0, max_steps=0)
"""Segments short enough for chaos, and joined so tightly that they act as one path."""
MAX_JACOBIAN_ELEMENTS = 30_000_000
MIN_VARIANCE = 1e-16
MIN_EIGENVALUE = 1e-14
"""Of the precision matrix, scaled to a unit diagonal. Smaller ones are rounding error."""


class Posterior(NamedTuple):
    """A multivariate Student's t distribution around the fitted values."""

    constant_names: tuple[str, ...]
    factor: Array
    """A root of the covariance. Its rows are the network's weights, the constants in the user's
    units, and the scaled mean initial state."""
    degrees_of_freedom: float
    initial_stds: Array
    """How far a new trajectory's scaled initial state lies from that mean."""
    noise: NoiseModel
    """Of a measurement, in scaled units."""
    undetermined_names: tuple[str, ...] = ()
    """The constants whose uncertainty `factor` does not hold in full."""
    rates: tuple[Expression, ...] | None = None
    """A searched formula with constants for its rounded numbers. `constant_names` are theirs."""

    @property
    def constant_rows(self) -> slice:
        stop = len(self.factor) - len(self.initial_stds)
        return slice(stop - len(self.constant_names), stop)


def measure_initial_spread(initial_states: Array) -> Array:
    """Return the predictive standard deviation of one more row of (trajectories, states)."""
    count = len(initial_states)
    return initial_states.std(axis=0) * np.sqrt((count + 1) / max(count - 1, 1))


@np.errstate(all="ignore")
def estimate_posterior(trainer: OdeTrainer, fit: FitState) -> Posterior | None:
    """Return the posterior of a fit by shooting, or None if it is too large or not finite."""
    field, data = fit.field, fit.data
    if (
        len(field.weights) > MAX_EVIDENCE_WEIGHTS
        or field.stage_cost > MAX_LM_STAGE_COST
        or data.values.size * len(field.weights) > MAX_JACOBIAN_ELEMENTS
    ):
        return None
    field = field.with_weights(field.weights).cpu().double()
    fit, count = replace(fit, field=field), int(data.observed.sum())
    objective = trainer.build_objective(fit, LINEARIZATION_STAGE)
    quadratic = objective.linearize(objective.initial_unknowns)
    assert isinstance(quadratic, SchurQuadratic)
    reduced = quadratic.eliminate_starts(1e-12)
    if reduced is None or not np.isfinite(reduced.hessian).all():
        return None
    weight_count, size = len(field.weights), field.output_count
    fitted_count = max(fit.effective_parameter_count, weight_count - field.network_weight_count)
    freedom = max(count - fitted_count - (len(data.offsets) - 1) * size, count / 4, 1)
    # The loss that remains once the starts have closed the gaps between the segments.
    gradient = as_array(quadratic.half_gradient)[weight_count:]
    reduction = np.sum(lapack.dtbtrs(reduced.band_factor, gradient, uplo="L")[0] ** 2)
    loss = max(objective.compute_loss(objective.initial_unknowns) - reduction, MIN_VARIANCE)
    information = reduced.hessian * freedom / (loss * fit.correlation_length)
    prior = fit.prior if fit.prior.edge_prior else FieldPrior.from_field(field)
    strength = as_array(prior.build_penalty(1.0, field.weights.detach()).strength)
    precision = information + (strength if strength.ndim == 2 else strength * np.eye(weight_count))
    if known := field.known_rates:
        limits = (get_limits(trainer.bounds, name) for name in known.constant_names)
        fixed = field.network_weight_count + np.flatnonzero([low == high for low, high in limits])
        precision[fixed] = precision[:, fixed] = 0.0
    factor = _compute_inverse_root(precision)
    # The fitted starts follow the weights, as a hidden state's does when its scale changes.
    responses = np.zeros((objective.row_count, size, factor.shape[1]))
    if responses.size:
        solved = lapack.dtbtrs(reduced.band_factor, reduced.coupling @ factor, uplo="L", trans="T")
        responses = -(objective.row_count**0.5) * solved[0].reshape(responses.shape)
    first_intervals = data.offsets[:-1] - np.arange(len(data.offsets) - 1)
    first_segments = objective.rollout.mesh.segment_offsets.searchsorted(first_intervals)
    if known:
        factor[field.network_weight_count :] *= known.constant_scales[:, None]
    factor = np.vstack([factor, responses[first_segments].mean(axis=0)])
    posterior = Posterior(
        constant_names=known.constant_names if known else (),
        factor=factor,
        degrees_of_freedom=float(freedom),
        initial_stds=measure_initial_spread(fit.path[data.offsets[:-1]]),
        noise=fit.noise,
    )
    return posterior if np.isfinite(factor).all() else None


def _compute_inverse_root(precision: Array) -> Array:
    """Return F with `F F' = inverse(precision)`, over the parameters that have an effect."""
    norms = np.sqrt(precision.diagonal())
    scales = np.where(norms > 0, 1 / norms, 0.0)
    eigenvalues, vectors = np.linalg.eigh(precision * scales * scales[:, None])
    return scales[:, None] * vectors / np.sqrt(eigenvalues.clip(min=MIN_EIGENVALUE))
