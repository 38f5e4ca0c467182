"""Training one vector field: gradient matching, then multiple shooting."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from kan_engine.arrays import Array
from kan_engine.data.trajectories import Trajectories
from kan_engine.dynamics.bounds import BoundPenalty
from kan_engine.dynamics.device_schur_complement import DeviceSchurQuadratic
from kan_engine.dynamics.gauge import Gauge
from kan_engine.dynamics.meshing import count_steps, make_mesh
from kan_engine.dynamics.prior import MAX_EVIDENCE_WEIGHTS, FieldPrior
from kan_engine.dynamics.rollout import Rollout
from kan_engine.dynamics.schur_complement import SchurQuadratic
from kan_engine.dynamics.shooting import SampleTerms, ShootingObjective
from kan_engine.dynamics.state_noise import NOISE_FREE_STD, compute_residual_weights, fit_path_noise
from kan_engine.kernels.tableau import DORMAND_PRINCE, RK4
from kan_engine.losses.registry import LOSSES
from kan_engine.networks.vector_field import VectorField
from kan_engine.optim.graphed_adam import GraphedAdam
from kan_engine.optim.lbfgs import Lbfgs
from kan_engine.optim.lm import LevenbergMarquardt
from kan_engine.optim.loop import StageResult, train
from kan_engine.optim.objective import LeadingWeightsPenalty, Penalty
from kan_engine.optim.optimizer import Optimizer
from kan_engine.optim.progress import Progress
from kan_engine.optim.quadratic import LeastSquares, Quadratic
from kan_engine.optim.rows import Rows
from kan_engine.optim.squared_error import SquaredError
from kan_engine.spec.bounds import Interval
from kan_engine.spec.metrics import StopReason
from kan_engine.spec.noise import NoiseName
from kan_engine.spec.training import OptimizerName, TrainingSpec
from kan_engine.stats.noise import NoiseModel, estimate_scale

GRADIENT_MATCHING_STEPS = 20
CONVERGENCE_TOLERANCE = 1e-3
"""A stage has converged when an LM step reduces its loss by less than this fraction."""
MAX_NOISE_CORRELATION = 2.0
"""Residuals with a `FitState.correlation_length` above this are more than noise."""
STEPS_PER_LM_STEP = {"lm": 1, "lbfgs": 25, "adam": 50}
"""Steps that each optimiser takes for one of LM's."""
MAX_LM_STAGE_COST = 2e6
"""A `VectorField.stage_cost` above which L-BFGS gets further."""


class ShootingStage(NamedTuple):
    """One stage of shooting."""

    segment_length: int
    """Intervals per segment."""
    continuity_weight: float | None
    """The weight of a defect relative to a measurement. None fixes the starts at the samples."""
    max_steps: int


@dataclass(frozen=True)
class FitState:
    """A vector field, with the estimated states and noise of its training trajectories."""

    field: VectorField
    data: Trajectories
    path: Array
    """The states at every sample, hidden ones included."""
    noise: NoiseModel
    prior: FieldPrior
    variance: float
    """Of a typical residual."""
    variance_inflation: float = 1.0
    """Multiplies the variance against which the prior is weighed."""
    loss: float = np.nan
    """The last stage's mean squared residual."""
    covariance: Array | None = None
    """Of the weights, where the field has known terms."""
    effective_parameter_count: float = 0.0
    """The effective number of weights that the data determine."""
    sample_weights: Array | float = 1.0
    """Multiplies the samples' residuals."""
    damping: float = 1e-2
    """LM's, carried from stage to stage."""
    stop_reason: StopReason = "converged"

    @classmethod
    def from_noise_model(
        cls, noise: NoiseModel, field: VectorField, data: Trajectories, path: Array
    ) -> Self:
        """Start with a weak ridge prior, and the residual variance of `noise`."""
        fit = cls(field, data, path, noise, FieldPrior(field.network_weight_count), 1.0)
        variance = np.mean(fit.noise_stds[data.observed.any(axis=0)] ** 2)
        return replace(fit, variance=max(float(variance), 1e-8))

    @property
    def points(self) -> Tensor:
        """The field's inputs along the path."""
        return torch.from_numpy(np.hstack([self.path, self.data.exogenous_inputs])).to(
            self.field.weights
        )

    @property
    def is_noise_free(self) -> bool:
        """Whether every state was measured at every sample, with next to no noise."""
        return bool(self.data.observed.all()) and self.variance < NOISE_FREE_STD**2

    @property
    def solver_tolerance(self) -> float:
        """The tolerance of simulations that score this fit."""
        return float(np.clip(1e-3 * self.variance**0.5, 1e-8, 1e-5))

    @property
    def noise_stds(self) -> Array:
        """Each state's noise."""
        return np.sqrt(
            np.mean(self.noise.compute_std(self.path - self.data.zero_levels) ** 2, axis=0)
        )

    @property
    def path_mse(self) -> float:
        """The weighted mean squared distance of the path from the measurements."""
        residuals = (self.path - self.data.values) * self.data.measurement_weights
        return float(np.mean(residuals[self.data.observed] ** 2))

    @property
    def residual_weights(self) -> Array:
        """Residual weights. A hidden state's are inverse to its orthogonal component."""
        data = self.data
        residual_weights = self.sample_weights * compute_residual_weights(
            self.noise, self.path, data
        )
        measured_count = int(np.flatnonzero(data.observed.any(axis=0)).max()) + 1
        return residual_weights * np.clip(
            Gauge.from_path(self.path, measured_count).matrix.diagonal(), 1.0, 1e3
        )

    @property
    def correlation_length(self) -> float:
        """The integrated autocorrelation time of the residuals under an AR(1) model."""
        if self.is_noise_free:
            return 1.0
        residuals = ((self.path - self.data.values) * self.residual_weights).T[self.data.observed.T]
        autocorrelation = np.clip(
            residuals[1:] @ residuals[:-1] / max(residuals @ residuals, 1e-300), 0.0, 0.99
        )
        return float((1 + autocorrelation) / (1 - autocorrelation))


@dataclass(frozen=True)
class OdeTrainer:
    training: TrainingSpec
    progress: Progress
    seed: int = 0
    loss_scale: float = 1.0
    """Turns a mean squared error of scaled states into the user's units."""
    noise_kind: NoiseName = "auto"
    bounds: Mapping[str, Interval] = MappingProxyType({})

    def build_penalty(
        self, fit: FitState, *penalties: Penalty | None
    ) -> LeadingWeightsPenalty | None:
        """Return the sum of `penalties` and of the bounds' penalty, on the field's weights."""
        parts = [*filter(None, (*penalties, BoundPenalty.from_field(fit.field, self.bounds)))]
        return LeadingWeightsPenalty(len(fit.field.weights), *parts) if parts else None

    def select_optimizer(self, fit: FitState) -> OptimizerName:
        """Return the requested optimizer, else LM, or L-BFGS where the Jacobian is too costly."""
        training, weights = self.training, len(fit.field.weights)
        name = training.select_optimizer(weights, int(fit.data.observed.sum()))
        if training.optimizer != "auto" or training.learning_rate or training.batch_size:
            return name
        return name if name == "lm" and fit.field.stage_cost <= MAX_LM_STAGE_COST else "lbfgs"

    def create_optimizer(self, fit: FitState) -> Optimizer:
        name = self.select_optimizer(fit)
        if name == "lm":
            return LevenbergMarquardt(min(max(fit.damping, 1e-3 * fit.variance), 1e-2))
        if name == "lbfgs":
            return Lbfgs(fit.field.network)
        return GraphedAdam(self.training.learning_rate, self.training.batch_size, self.seed)

    def fit_by_gradient_matching(
        self, fit: FitState, points: Tensor, derivatives: Tensor, variance: float
    ) -> FitState:
        """Fit the rates at `points` to `derivatives`, whose error has this `variance`."""
        optimizer = self.create_optimizer(fit)
        prior = fit.prior.build_penalty(variance / derivatives.numel(), fit.field.weights)
        result = train(
            SquaredError(fit.field, Rows(points, derivatives), loss_scale=self.loss_scale),
            fit.field.weights,
            optimizer,
            self.progress,
            steps=GRADIENT_MATCHING_STEPS * STEPS_PER_LM_STEP[optimizer.name],
            stage="slopes",
            penalty=self.build_penalty(fit, prior),
            tolerance=1e-2 / STEPS_PER_LM_STEP[optimizer.name],
        )
        field = self._with_bounded_weights(fit.field, result.weights)
        return replace(fit, field=field, stop_reason=result.stop_reason)

    def run_shooting_stage(
        self,
        fit: FitState,
        shooting_stage: ShootingStage,
        *,
        stage_name: str = "shooting",
        penalty: Penalty | None = None,
        update_hyperparameters: bool = True,
    ) -> FitState:
        """Train one stage, then update the noise and the prior. `penalty` adds to the prior."""
        optimizer = self.create_optimizer(fit)
        if (
            optimizer.name == "lm"
            and fit.field.network_weight_count > MAX_EVIDENCE_WEIGHTS
            and fit.data.observed.all()
        ):
            shooting_stage = shooting_stage._replace(
                continuity_weight=None
            )  # Only then can LM solve the dual equations.
        objective = self.build_objective(fit, shooting_stage)
        step_multiplier = STEPS_PER_LM_STEP[optimizer.name]
        variance = fit.variance * fit.variance_inflation / fit.data.observed.sum()
        prior = fit.prior.build_penalty(variance, fit.field.weights)
        result = train(
            objective,
            objective.initial_unknowns,
            optimizer,
            self.progress,
            steps=shooting_stage.max_steps * step_multiplier
            if len(objective.initial_unknowns)
            else 0,
            stage=stage_name,
            penalty=self.build_penalty(fit, prior, penalty),
            tolerance=CONVERGENCE_TOLERANCE / step_multiplier,
            target_loss=1e-15,
        )
        trained = self.apply_result(fit, objective, result)
        if (
            not update_hyperparameters
            or trained.stop_reason == "diverged"
            or self.progress.stop_reason == "canceled"
        ):
            return trained
        trained = replace(trained, damping=optimizer.state.get("damping", fit.damping))
        return self._update_hyperparameters(trained, objective, result.weights, shooting_stage)

    def estimate_hyperparameters(self, fit: FitState, shooting_stage: ShootingStage) -> FitState:
        """Update the noise, the prior and the weights' covariance, without training."""
        objective = self.build_objective(fit, shooting_stage)
        return self._update_hyperparameters(
            fit, objective, objective.initial_unknowns, shooting_stage
        )

    def build_objective(
        self, fit: FitState, shooting_stage: ShootingStage, *, freeze_weights: bool = False
    ) -> ShootingObjective:
        """Its steps are short enough that the solver's error stays well under the residuals."""
        data, tolerance = fit.data, float(np.clip(0.03 * fit.variance**0.5, 1e-8, 1e-3))
        tolerance /= min(shooting_stage.segment_length, 16) ** 0.5
        tableau = RK4 if tolerance > 1e-5 else DORMAND_PRINCE
        steps = count_steps(fit.field, tableau, data, fit.path, tolerance)
        rollout = Rollout(fit.field, tableau, make_mesh(data, shooting_stage.segment_length, steps))
        path = data.values if shooting_stage.continuity_weight is None else fit.path
        # Without an anchor, hidden states shrink to zero, since that reduces their defects.
        anchor = (
            fit.variance * (0.01 if freeze_weights else min(shooting_stage.segment_length, 32))
        ) ** 0.5
        terms = SampleTerms(path, fit.residual_weights, anchor, self._compute_robust_weights(fit))
        gradient = self.training.gradient
        objective = ShootingObjective(
            rollout,
            data,
            terms,
            shooting_stage.continuity_weight,
            freeze_weights=freeze_weights,
            gradient_method=gradient,
        )
        objective.loss_scale = self.loss_scale
        return objective

    def apply_result(
        self, fit: FitState, objective: ShootingObjective, result: StageResult
    ) -> FitState:
        """The fit with a stage's weights and path, unless the stage never saw a finite loss."""
        if not np.isfinite(result.loss):
            return replace(fit, loss=np.inf, stop_reason="diverged")
        field = self._with_bounded_weights(
            fit.field, objective.split_unknowns(result.weights)[0].clone()
        )
        path = objective.compute_path(result.weights)
        return replace(
            fit, field=field, path=path, loss=result.loss, stop_reason=result.stop_reason
        )

    def _with_bounded_weights(self, field: VectorField, weights: Tensor) -> VectorField:
        bounds = BoundPenalty.from_field(field, self.bounds)
        return field.with_weights(bounds.clip_weights(weights) if bounds else weights)

    def _compute_robust_weights(self, fit: FitState) -> Array | float:
        """Return the roots of the IRLS weights of a requested robust loss, for one stage."""
        loss, data = LOSSES.get(self.training.loss), fit.data
        if loss is None or not loss.is_robust:
            return 1.0
        weights = fit.residual_weights * data.measurement_weights
        residuals = np.nan_to_num(fit.path - data.values) * weights
        # Short segments start on the measurements, which makes most residuals too small.
        scale = max(estimate_scale(residuals[data.observed]), 0.1 * fit.variance**0.5)
        return np.sqrt(loss.compute_weights(residuals, scale))

    def _update_hyperparameters(
        self,
        fit: FitState,
        objective: ShootingObjective,
        unknowns: Tensor,
        shooting_stage: ShootingStage,
    ) -> FitState:
        data, count = fit.data, fit.data.observed.sum()
        prior, effective_parameter_count, covariance = (
            fit.prior,
            fit.effective_parameter_count,
            None,
        )
        if self.select_optimizer(fit) == "lm" and (
            prior.edge_prior or not prior.network_weight_count
        ):
            hessian = _get_weight_hessian(objective.linearize(unknowns))
            if hessian is not None and hessian.isfinite().all():
                information = hessian * count / (fit.variance * fit.variance_inflation)
                covariance = (
                    prior.compute_covariance(information) if fit.field.known_rates else None
                )
                weights = fit.field.weights.detach()
                prior, effective_parameter_count = prior.update_precisions(
                    weights, information
                ) or (prior, effective_parameter_count)
        degrees_of_freedom = max(
            count - effective_parameter_count - (len(data.offsets) - 1) * fit.field.output_count,
            0.25 * count,
        )
        variance, noise = max(fit.loss * count / degrees_of_freedom, 1e-16), fit.noise
        if shooting_stage.segment_length >= 4:
            noise = fit_path_noise(fit.path, data, self.noise_kind)
            if fit.correlation_length > MAX_NOISE_CORRELATION:
                # Weights from each state's own misfit would sacrifice one state to fit the others.
                state_variances = replace(fit, noise=noise).noise_stds ** 2
                factors = np.sqrt(
                    (1 + state_variances[data.observed.any(axis=0)].mean() / state_variances) / 2
                )
                noise = noise.scale_std(factors)
        fit = replace(
            fit,
            noise=noise,
            prior=prior,
            variance=variance,
            effective_parameter_count=effective_parameter_count,
        )
        return replace(fit, covariance=covariance, variance_inflation=fit.correlation_length)


def _get_weight_hessian(quadratic: Quadratic) -> Tensor | None:
    """Return the Gauss-Newton Hessian of the weights, with the starts eliminated."""
    if isinstance(quadratic, SchurQuadratic | DeviceSchurQuadratic):
        return quadratic.compute_reduced_hessian(1e-12)
    assert isinstance(quadratic, LeastSquares)
    return quadratic.hessian.double().contiguous()
