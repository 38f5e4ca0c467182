"""Estimate a simulation's start, and a subject's constants, from earlier measurements."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from kan_engine.arrays import Array
from kan_engine.data.ode_scaling import OdeScaling
from kan_engine.data.trajectories import Observations, Trajectories
from kan_engine.dynamics.equations.initial_states import estimate_map_path
from kan_engine.dynamics.equations.least_squares import StatePrior
from kan_engine.dynamics.equations.problem import FLOOR_FRACTION, EstimationProblem, StateScales
from kan_engine.dynamics.equations.random_effects import append_columns, augment_trajectories
from kan_engine.dynamics.posterior import Posterior
from kan_engine.dynamics.state_estimation import estimate_states
from kan_engine.models.ode_events import make_simulation_error
from kan_engine.models.ode_subject import Subject
from kan_engine.stats.noise import NoiseModel

MAX_HISTORY_COST = 1e7
"""A history counts only as far back as samples x `stage_cost` stays within this."""
MIN_INITIAL_STD = 1e-3
"""Of the prior on a new subject's scaled initial state."""
MAX_RMS_SCORE = 4.0
"""A history whose residuals exceed the noise by this factor adds a warning."""


class HistoryEstimate(NamedTuple):
    """Everything is in the user's units."""

    data: Trajectories
    path: Array
    subject: Subject
    """With the estimated deviations. Its covariance is still the prior's."""
    initial_variances: Array
    """Of the prior on the first state, in scaled units. Infinite where the prior is flat."""
    warnings: list[str]


@dataclass(frozen=True)
class HistoryEstimator:
    scaling: OdeScaling
    noise: NoiseModel
    mean_initial_state: Array
    posterior: Posterior | None
    has_population: bool

    def estimate_history(self, subject: Subject, data: Trajectories) -> HistoryEstimate:
        known = subject.fitted_field.known_rates
        floors = known.error_floors if known and self.posterior else None
        if floors is not None and (self.has_population or data.has_events.any()):
            return self._fit_equations(subject, data, floors)
        max_samples = max(int(MAX_HISTORY_COST / subject.field.stage_cost), 10)
        data = data.take_slices([slice(max(len(data) - max_samples, 0), len(data))])
        scaled = subject.apply_bolus_factors(data).apply_scaling(self.scaling)
        path = estimate_states(subject.field, scaled, self.noise, self.mean_initial_state)
        variances = np.where(np.isnan(data.get_known_states(slice(1))[0]), np.inf, 0.0)
        return HistoryEstimate(data, self.scaling.invert_values(path), subject, variances, [])

    def _fit_equations(
        self, subject: Subject, data: Trajectories, floors: Array
    ) -> HistoryEstimate:
        """Fit by single shooting, which also estimates the subject's deviations."""
        assert self.posterior
        size, count = self.scaling.state_count, len(subject.effects)
        means = self.scaling.invert_values(self.mean_initial_state)
        scales, variances = self.scaling.compute_state_scales(means), np.full(size, np.inf)
        if self.has_population:
            variances = self.posterior.initial_stds.clip(min=MIN_INITIAL_STD) ** 2
        prior = StatePrior(
            np.append(means, subject.deviations),
            1 / np.append(variances * scales**2, subject.covariance.diagonal()),
        )
        ranges = np.where(floors > 0, [2 * scales, floors / FLOOR_FRACTION, scales], np.nan)
        augmented = augment_trajectories(data, count)
        problem = EstimationProblem(
            subject.build_system(),
            augmented,
            Observations.from_trajectories(augmented),
            StateScales(*append_columns(ranges, count, 1.0)),
        )
        noise = self.posterior.noise
        unscaled = np.array([noise.floor * scales, noise.relative, noise.poisson * scales])
        noise = NoiseModel(*append_columns(unscaled, count, 0.0))
        path = estimate_map_path(problem, prior, noise)
        if not np.isfinite(path).all():
            raise make_simulation_error(
                'The equations cannot be integrated over "history". Check it and "events".'
            )
        scores = problem.gather_observed((path - augmented.values) / noise.compute_std(path))
        warnings = []
        if (rms_score := np.sqrt(np.mean(scores**2))) > MAX_RMS_SCORE:
            warnings.append(
                f'The model misses "history" by {rms_score:.3g} times the noise. Check that '
                '"events" lists every dose since the trajectory began.'
            )
        variances[np.isfinite(data.get_known_states(slice(1))[0])] = 0.0
        subject = replace(subject, deviations=path[0, size:])
        return HistoryEstimate(data, path[:, :size], subject, variances, warnings)
