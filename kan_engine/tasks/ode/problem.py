"""A job's trajectories, scaled and split, and the open-loop simulations that score a fit."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from kan_engine.arrays import Array
from kan_engine.data.ode_scaling import OdeScaling
from kan_engine.data.trajectories import Trajectories
from kan_engine.data.trajectory_splits import read_and_split
from kan_engine.dynamics.forecasts import (
    SOLVER_TOLERANCE,
    Forecast,
    compute_squared_errors,
    estimate_initial_states,
    simulate_trajectories,
)
from kan_engine.dynamics.prior import FieldPrior
from kan_engine.dynamics.smoothing import estimate_noise, smooth_trajectories
from kan_engine.dynamics.spikes import find_spikes
from kan_engine.dynamics.state_estimation import estimate_states
from kan_engine.dynamics.trainer import FitState, OdeTrainer
from kan_engine.models.file_format import read_vector_field, write_vector_field
from kan_engine.models.ode import OdeModel
from kan_engine.networks.function import Function
from kan_engine.networks.known_rates import KnownRates
from kan_engine.networks.network import sample_rows
from kan_engine.networks.vector_field import FieldLayout, VectorField
from kan_engine.spec.balance import balance_rates
from kan_engine.spec.dynamics import OdeTask
from kan_engine.spec.expression import Expression
from kan_engine.stats.noise import NoiseModel
from kan_engine.tasks.base import Job
from kan_engine.tasks.ode.config import SEARCH_CONFIG
from kan_engine.tasks.ode.scale_estimation import choose_scaling, choose_transforms


class OdeProblem:
    """With a `reference_model` or a parent, it keeps that model's scaling."""

    def __init__(self, job: Job, reference_model: OdeModel | None = None) -> None:
        assert isinstance(job.spec.task, OdeTask)
        self.job, self.task = job, (task := job.spec.task)
        self.parent = reference_model or (job.parent if isinstance(job.parent, OdeModel) else None)
        self.parsed, self.split = read_and_split(job.frame, task, job.spec.split)
        data, self.spike_mask = self._replace_spikes(self.parsed.data)
        non_test = data.select_samples(~self.split.test)
        self.scaling = self.parent.scaling if self.parent else self._choose_scaling(non_test)
        self.data = data.apply_scaling(self.scaling)
        """All samples, scaled, with the gross errors of `spike_mask` interpolated."""
        self.is_subsampled = len(non_test) > SEARCH_CONFIG.search_samples
        self.non_test = non_test.apply_scaling(self.scaling).subsample(SEARCH_CONFIG.search_samples)
        """The training and the validation samples, subsampled if there are many."""
        self.train = self.non_test.select_samples(self.split.train[self.non_test.sample_ids])
        if not len(self.train):  # Every window fell on validation samples.
            self.non_test = self.train = self.data.select_samples(self.split.train).subsample(
                SEARCH_CONFIG.search_samples
            )
        self.notices = list(self.parsed.notices)
        self.field_layout = FieldLayout.from_task(task).with_conservation(
            task.build_conservation_matrix(), self.scaling.rate_scale
        )
        state_scales = self.scaling.compute_state_scales(np.fmax.reduce(non_test.values) / 2)
        loss_scale = float(np.mean(state_scales[: len(task.states)] ** 2))
        noise_kind = "constant" if len(task.sigma) == len(task.states) else task.noise
        self.trainer = OdeTrainer(
            job.spec.training, job.progress, job.spec.seed, loss_scale, noise_kind, task.bounds
        )
        dtype = self.parent.function.weights.dtype if self.parent else torch.float64
        dtype = getattr(torch, job.spec.training.dtype) if job.spec.training.dtype else dtype
        self.prototype = torch.zeros((), dtype=dtype, device=job.device)
        """Has the dtype and the device to train with."""

    @property
    def should_polish(self) -> bool:
        return self.job.spec.training.polish and bool(self.split.validation.any())

    @cached_property
    def noise(self) -> NoiseModel:
        return estimate_noise(self.non_test, self.trainer.noise_kind)

    def build_points(self, data: Trajectories, path: Array) -> torch.Tensor:
        return torch.from_numpy(np.hstack([path, data.exogenous_inputs])).to(self.prototype)

    def build_field(
        self, network: Function | None, rates: Sequence[Expression] | None, points: torch.Tensor
    ) -> VectorField:
        """A network on scaled variables, expressions in the user's units, or their sum."""
        if network and rates and self.task.conserved:
            states, outputs = self.task.all_states, self.task.network_outputs
            open_indices = [states.index(name) for name in outputs if name not in self.task.known]
            rates = balance_rates(self.task.build_conservation_matrix(), rates, open_indices)
        known = (
            KnownRates(rates, self.scaling).balance_scales(sample_rows(points, 500))
            if rates
            else None
        )
        return VectorField(self.field_layout, network, known).to(self.prototype)

    def restore_fit(self, model: OdeModel) -> FitState:
        """A trained model on the training samples."""
        field = read_vector_field(write_vector_field(model.function)).to(self.prototype)
        path = estimate_states(field, self.train, model.noise, model.mean_initial_state)
        fit = FitState(field, self.train, path, model.noise, FieldPrior.from_field(field), 1.0)
        return replace(fit, variance=max(fit.path_mse, 1e-10))

    def extend_fit(self, fit: FitState, data: Trajectories | None = None) -> FitState:
        """The same fit over more samples: by default, the validation samples too."""
        data, measured_count = data or self.non_test, len(self.task.states)
        path = (
            np.array(data.values)
            if fit.is_noise_free
            else smooth_trajectories(data, fit.noise).states
        )
        if self.task.hidden_states:
            hidden = self.simulate_fit(fit, data).path[:, measured_count:]
            path[:, measured_count:] = np.clip(
                np.nan_to_num(hidden), *_compute_padded_bounds(fit.path[:, measured_count:])
            )
        path[np.isin(data.sample_ids, fit.data.sample_ids)] = fit.path[
            np.isin(fit.data.sample_ids, data.sample_ids)
        ]
        return replace(fit, data=data, path=np.nan_to_num(path), loss=np.nan)

    def compute_mean_initial_state(self, fit: FitState) -> Array:
        """The mean of the trajectories' fitted starts, leaving out those of later windows."""
        first_indices = fit.data.offsets[:-1]
        true_first_indices = first_indices[
            np.isin(fit.data.sample_ids[first_indices], self.data.offsets)
        ]
        return fit.path[true_first_indices if len(true_first_indices) else first_indices].mean(
            axis=0
        )

    def simulate_fit(
        self, fit: FitState, data: Trajectories, tolerance: float = SOLVER_TOLERANCE
    ) -> Forecast:
        """Simulate in open loop, from the fitted start of each trajectory that has one."""
        first_indices = data.sample_ids[data.offsets[:-1]]
        positions = np.searchsorted(fit.data.sample_ids, first_indices).clip(max=len(fit.data) - 1)
        fitted = np.where(
            (fit.data.sample_ids[positions] == first_indices)[:, None], fit.path[positions], np.nan
        )
        initial_states, history_mask = estimate_initial_states(
            fit.field, data, fit.noise, self.compute_mean_initial_state(fit), fitted
        )
        return Forecast(
            simulate_trajectories(fit.field, data, initial_states, tolerance), history_mask
        )

    def simulate_from_default_states(self, fit: FitState, initial_states: Array) -> Array:
        """Simulate `data` as a user would: from the measured states and the mean hidden ones.

        Known initial values take precedence, and `initial_states` fills missing measurements.
        """
        first_indices = self.data.offsets[:-1]
        known, measured = self.data.get_known_states(first_indices), self.data.values[first_indices]
        is_hidden = np.arange(known.shape[1]) >= len(self.task.states)
        initial_states = np.where(np.isnan(measured), initial_states, measured)
        initial_states = np.where(is_hidden, self.compute_mean_initial_state(fit), initial_states)
        initial_states = np.where(np.isnan(known), initial_states, known)
        return simulate_trajectories(fit.field, self.data, initial_states, fit.solver_tolerance)

    def compute_split_mses(self, fit: FitState) -> tuple[float, float]:
        """Return the open-loop MSE on the training samples and on the validation samples.

        They are in scaled units. Without validation samples, the second is the first.
        """
        data = self.non_test
        path, history_mask = self.simulate_fit(fit, data, fit.solver_tolerance)
        is_validation, squared_errors = (
            self.split.validation[data.sample_ids, None],
            compute_squared_errors(path, data),
        )
        is_scored = data.observed & ~history_mask[:, None]
        train, validation = (
            squared_errors[is_scored & ~is_validation],
            squared_errors[is_scored & is_validation],
        )
        return float(train.mean()), float((validation if len(validation) else train).mean())

    def compute_mse(self, fit: FitState) -> float:
        """Return the open-loop MSE over the training and validation samples together."""
        train, validation = self.compute_split_mses(fit)
        fraction = self.split.validation[self.non_test.sample_ids].mean()
        return float((1 - fraction) * train + fraction * validation)

    def _choose_scaling(self, data: Trajectories) -> OdeScaling:
        """Formulas, and single shooting with a learning rate, need linearly scaled states."""
        spec = self.job.spec
        is_linear = spec.formula or spec.training.learning_rate is not None
        transforms = {} if is_linear else choose_transforms(self.task, data)
        return choose_scaling(self.task, data, spec.network, transforms)

    def _replace_spikes(self, data: Trajectories) -> tuple[Trajectories, Array]:
        """Interpolate the gross errors outside the test samples. Also return their mask."""
        replacements = np.full(data.values.shape, np.nan)
        if self.job.spec.training.loss != "squared":
            non_test = data.select_samples(~self.split.test)
            replacements[non_test.sample_ids] = find_spikes(non_test)
        mask = np.isfinite(replacements)
        return replace(data, values=np.where(mask, replacements, data.values)), mask


def _compute_padded_bounds(values: Array) -> tuple[Array, Array]:
    low, high = values.min(axis=0), values.max(axis=0)
    return low - (high - low) / 2, high + (high - low) / 2
