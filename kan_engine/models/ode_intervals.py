"""The interval around a simulated path, from the stored posterior."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy.linalg import block_diag
from scipy.special import ndtri, stdtrit

from kan_engine.arrays import Array, as_array
from kan_engine.data.ode_scaling import OdeScaling
from kan_engine.data.trajectories import Trajectories
from kan_engine.dynamics.equations.radau import ErrorControl
from kan_engine.dynamics.equations.random_effects import append_columns, augment_trajectories
from kan_engine.dynamics.equations.system import EquationSystem, SampleMesh
from kan_engine.dynamics.posterior import Posterior
from kan_engine.dynamics.uncertainty_propagation import (
    TOLERANCE,
    IntervalMaps,
    StateError,
    filter_history,
    linearize_field,
    linearize_system,
    propagate_stds,
)
from kan_engine.models.ode_history import HistoryEstimate
from kan_engine.models.ode_subject import Subject
from kan_engine.stats.estimates import compute_critical_value

DRAW_COUNTS = (200, 500)
"""The fewest and the most subjects that are drawn from a population."""
MAX_DRAWN_SAMPLES = 1_000_000
"""Draws x samples, over one request."""
BASE_STEPS, STEPS_PER_SAMPLE = 1_000_000, 5
FLAT_PRIOR_STD = 100.0
"""A multiple of a state's largest scaled magnitude."""
MAX_POSITIVITY_POINTS = 50


@dataclass(frozen=True)
class IntervalEstimator:
    """Paths are in the user's units, and hold the states before each sample's events."""

    posterior: Posterior
    scaling: OdeScaling
    subject: Subject
    subject_count: int
    """Of the fitted population."""
    history: HistoryEstimate | None
    start_count: int
    """The request's starts, which share its budget of steps and draws."""

    @np.errstate(all="ignore")
    def compute_stds(self, data: Trajectories, path: Array, is_given: Array) -> Array:
        """Return the scaled standard deviations (samples, states) of the linearized path.

        Args:
            is_given: Marks the states whose initial value the request sets, and which are exact.
        """
        posterior, subject, size = self.posterior, self.subject, self.scaling.state_count
        responses = append_columns(posterior.factor[-size:].T, len(subject.effects), 0.0).T
        if subject.responses is not None:
            responses[size:] = subject.responses
        variances = posterior.initial_stds**2
        if history := self.history:
            scaled = self.scaling.transform_values(history.path)
            flat_variances = (FLAT_PRIOR_STD * np.abs(scaled).max(axis=0).clip(min=1)) ** 2
            variances, responses[:size] = np.fmin(history.initial_variances, flat_variances), 0.0
        covariance = subject.covariance * (not self.draws_subjects)
        start = StateError(responses, block_diag(np.diag(variances), covariance)[: len(responses)])
        if history:
            stds = np.where(history.data.observed, self._compute_noise(history.path), np.nan)
            stds = append_columns(stds, len(subject.effects), np.nan)
            start = filter_history(self._linearize(history.data, history.path), start, stds)
        start = start.mask_states(append_columns(1.0 - is_given, len(subject.effects), 1.0))
        maps = IntervalMaps(np.zeros((0, *start.covariance.shape)), start.responses[None][:0])
        return propagate_stds(self._linearize(data, path) if len(data) > 1 else maps, start)[
            :, :size
        ]

    @np.errstate(all="ignore")
    def compute_bounds(
        self,
        data: Trajectories,
        path: Array,
        is_given: Array,
        coverage: float,
        *,
        include_noise: bool,
    ) -> Array:
        """Return the lower and the upper bounds, (2, samples, states)."""
        scaling, stds = self.scaling, self.compute_stds(data, path, is_given)
        is_noisy = include_noise & (np.arange(path.shape[1]) < len(self.subject.task.states))
        if self.draws_subjects:
            draw_count = min(MAX_DRAWN_SAMPLES // (self.start_count * len(data)), DRAW_COUNTS[1])
            quantiles = _draw_stratified(draw_count, len(self.subject.effects) + 1)
            paths = self._simulate_subjects(data, path[0], quantiles[:, 1:])
            stds = np.hypot(stds, is_noisy * self._compute_noise(paths))
            paths = scaling.transform_values(paths) + ndtri(quantiles[:, :1, None]) * stds
            bounds = np.quantile(paths, [(1 - coverage) / 2, (1 + coverage) / 2], axis=0)
        else:
            stds = np.hypot(stds, is_noisy * self._compute_noise(path))
            multiple = compute_critical_value(coverage, self.posterior.degrees_of_freedom)
            bounds = scaling.transform_values(path) + np.multiply.outer([-multiple, multiple], stds)
        lower, upper = scaling.invert_values(bounds)
        for state in np.flatnonzero((lower < 0).any(axis=0) & ~is_noisy).tolist():
            if self._stays_nonnegative(data, path, state):
                lower[:, state] = lower[:, state].clip(min=0)
        return np.array([lower, upper])

    @property
    def draws_subjects(self) -> bool:
        """Whether the subject is unknown. Its spread is then too wide to linearize."""
        return bool(self.subject.effects) and self.subject.responses is None and not self.history

    @cached_property
    def _system(self) -> EquationSystem | None:
        """The equations, if they are the whole field and suit the implicit solver."""
        field = self.subject.fitted_field
        if field.network_weight_count:
            return None
        system = self.subject.build_system(self.posterior.rates)
        return system if system.is_small or self.subject.effects or self.posterior.rates else None

    def _get_constant_factor(self, names: tuple[str, ...]) -> Array:
        """Return the posterior's rows for these constants. A replaced one is exact."""
        posterior, replaced = self.posterior, self.subject.replaced_names
        rows = posterior.factor[posterior.constant_rows]
        rows = rows[[posterior.constant_names.index(name) for name in names]]
        return rows * np.array([name not in replaced for name in names], float)[:, None]

    def _linearize(self, data: Trajectories, path: Array) -> IntervalMaps:
        subject, count = self.subject, len(self.subject.effects)
        if system := self._system:
            return linearize_system(
                system,
                self._build_error_control(len(data)),
                augment_trajectories(data, count),
                np.hstack([path, np.tile(subject.deviations, (len(path), 1))]),
                append_columns(self.scaling.compute_state_scales(path), count, 1.0),
                self._get_constant_factor(system.constant_names),
            )
        factor = self.posterior.factor[: subject.field.network_weight_count]
        if known := subject.field.known_rates:
            constant_factor = self._get_constant_factor(known.constant_names)
            factor = np.vstack([factor, constant_factor / known.constant_scales[:, None]])
        return linearize_field(subject.field, self.scaling, data, path, factor)

    def _simulate_subjects(self, data: Trajectories, start: Array, quantiles: Array) -> Array:
        """Return (draws, samples, states), for deviations at these quantiles of the population."""
        assert self._system
        draw_count, effect_count = quantiles.shape
        stds = np.sqrt(self.subject.covariance.diagonal())
        deviations = stds * stdtrit(max(self.subject_count - 1, 1), quantiles)
        copies = augment_trajectories(data, effect_count).take_slices([*data.slices] * draw_count)
        paths = self._system.integrate(
            self._system.initial_constants,
            np.hstack([np.tile(start, (draw_count, 1)), deviations]),
            SampleMesh.from_trajectories(copies),
            self._build_error_control(len(copies)),
        ).path
        return paths[:, : len(start)].reshape(draw_count, len(data), -1)

    def _build_error_control(self, sample_count: int) -> ErrorControl:
        known, scales = self.subject.fitted_field.known_rates, self.scaling.scale
        assert known
        scales = scales[: self.scaling.state_count]
        floors = 0.1 * scales if known.error_floors is None else known.error_floors
        limits = np.array([floors, np.where(floors > 0, 2 * scales, np.inf)])
        floors, ranges = append_columns(limits, len(self.subject.effects), 1.0)
        max_steps = BASE_STEPS // self.start_count + STEPS_PER_SAMPLE * sample_count
        return ErrorControl(TOLERANCE, floors, ranges, max_steps)

    def _compute_noise(self, path: Array) -> Array:
        """Return the scaled standard deviations of measurements of `path`."""
        zero_levels = self.scaling.transform_values(np.zeros(path.shape[-1]))
        return self.posterior.noise.compute_std(self.scaling.transform_values(path) - zero_levels)

    def _stays_nonnegative(self, data: Trajectories, path: Array, state: int) -> bool:
        """Return whether the state starts at or above 0, and its rate there is never negative."""
        values, field = path[:, state], self.subject.field
        if values.min() < -TOLERANCE * values.max():
            return False
        points = np.hstack([path, data.exogenous_inputs])[:: len(path) // MAX_POSITIVITY_POINTS + 1]
        points[:, state] = 0.0
        x = torch.from_numpy(self.scaling.transform_values(points)).to(field.weights)
        return not (as_array(field.evaluate(x))[:, state] < -1e-9).any()


def _draw_stratified(count: int, dimension: int) -> Array:
    """Return a Latin hypercube (count, dimension) in (0, 1). It is the same for every request."""
    centers = (np.arange(count) + 0.5) / count
    return np.random.default_rng(0).permuted(np.tile(centers[:, None], dimension), axis=0)
