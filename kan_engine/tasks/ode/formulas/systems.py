"""A formula for every rate of an ODE, fitted with its path and scored by description length."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kan_engine.arrays import Array
from kan_engine.data.trajectories import Observations, Trajectories
from kan_engine.dynamics.equations.residual_tests import has_serial_correlation
from kan_engine.dynamics.equations.system import EquationSystem
from kan_engine.dynamics.path_fitting import PathFitter, PathLinearization
from kan_engine.dynamics.prior import FieldPrior
from kan_engine.dynamics.state_noise import fit_path_noise
from kan_engine.dynamics.trainer import FitState
from kan_engine.kernels.tape import Tape
from kan_engine.spec.expression import Expression, count_nodes, with_constants
from kan_engine.stats.covariance import compute_standard_errors
from kan_engine.symbolic.problem import UNDEFINED_ERRORS
from kan_engine.symbolic.rounding import SnapProposal, propose_snap, snap_greedily
from kan_engine.tasks.ode.diagnostics import find_divergent_samples
from kan_engine.tasks.ode.formulas.config import FORMULA_CONFIG as CONFIG
from kan_engine.tasks.ode.formulas.fluxes import Fluxes
from kan_engine.tasks.ode.formulas.rate_forms import NamedSystem, RateForms
from kan_engine.tasks.ode.problem import OdeProblem

type ConstantKey = tuple[str, float]
"""A constant's name and value. Names alone are not stable, since each fit renumbers them."""


class System(NamedTuple):
    fluxes: Fluxes
    """With their fitted constants."""
    named: NamedSystem
    """As it was before the fit."""
    constants: Mapping[str, float]
    """The fitted values of the constants of `named`."""
    fit: PathLinearization | None = None
    errors: Array = np.full(1, math.inf)
    """Each state's RMS residual, in scaled units. With noise, their common value."""
    score: float = math.inf
    """The description length of the fluxes and the measurements, in nats."""

    @property
    def log_rmse(self) -> float:
        """A mean over states, so that without noise one wrong rate cannot mask the others."""
        return float(np.log(self.errors.clip(min=CONFIG.solver_error)).mean())

    @property
    def is_exact(self) -> bool:
        return bool(self.errors.max() < CONFIG.exact_error)


class SystemScorer:
    """Fits systems from the path and noise of `reference`. Scores compare only for one scorer."""

    def __init__(
        self,
        problem: OdeProblem,
        forms: RateForms,
        reference: FitState,
        max_nodes: float = math.inf,
    ) -> None:
        self.problem, self.forms, self.reference = problem, forms, reference
        self.sample_size, self._max_nodes = _compute_effective_sample_size(reference), max_nodes
        self._path = problem.scaling.invert_values(reference.path)
        stds = problem.scaling.compute_state_scales(self._path)
        stds /= reference.residual_weights * reference.data.measurement_weights
        tolerance = CONFIG.relative_tolerance * reference.variance**0.5
        self.fitter = PathFitter(
            _unscale_trajectories(problem, reference.data),
            stds,
            0.1 * CONFIG.solver_error if reference.is_noise_free else tolerance,
            is_noise_free=reference.is_noise_free,
        )

    def fit_system(self, fluxes: Fluxes, start: System | None = None) -> System:
        """Start from the path and the given rates' constants of `start`, if there is one."""
        forms = self.forms
        named = (
            forms.name_fitted_system(fluxes, start.constants)
            if start
            else forms.name_system(fluxes)
        )
        failure = System(fluxes, named, {})
        if any(count_nodes(rate) > self._max_nodes for rate in named.searched_rates):
            return failure
        path = start.fit.path if start and start.fit else self._path
        equations = EquationSystem(named.rates, self.forms.variables, self.problem.trainer.bounds)
        if (fit := self.fitter.fit_system(equations, path)) is None:
            return failure
        constants = dict(zip(equations.constant_names, fit.constants.tolist(), strict=True))
        try:
            fluxes = self.forms.read_fluxes(named, constants)
        except UNDEFINED_ERRORS:
            return failure
        errors = np.full(path.shape[1], (fit.loss / self.reference.data.observed.sum()) ** 0.5)
        if self.reference.is_noise_free:
            errors = np.sqrt(np.mean(fit.residuals.reshape(-1, len(errors)) ** 2, axis=0))
        system = System(fluxes, named, constants, fit, errors)
        length = self.forms.space.measure_length(fluxes)
        return system._replace(score=self.sample_size * system.log_rmse + length)

    def linearize_terms(self, system: System, terms: Tape) -> tuple[Array, Array, float] | None:
        """Return `PathLinearization`'s residuals and columns, and the RMSE of an exact system."""
        assert system.fit
        rates = [with_constants(rate, system.constants) for rate in system.named.rates]
        has_rates = bool(system.named.flux_expressions)
        # An empty system's flow says nothing of the motion between the samples.
        path = system.fit.path if has_rates and self.follows_data(system) else self._path
        result = self.fitter.linearize_terms(
            EquationSystem(rates, self.forms.variables),
            path,
            terms,
            use_quadrature=not has_rates,
        )
        if result is None:
            return None
        # With these weights, least squares lowers the mean of the states' log errors.
        weights = 1 / system.errors.clip(min=CONFIG.min_error_ratio * system.errors.max() + 1e-30)
        weights = np.resize(weights, len(result.residuals))
        min_rmse = CONFIG.solver_error * float(weights.min())
        return weights * result.residuals, weights[:, None] * result.columns, min_rmse

    def build_rates(self, system: System) -> tuple[Expression, ...]:
        """Return the fitted rates. Those of `system.named` would not show a change of sign."""
        return self.forms.name_fitted_system(system.fluxes, system.constants).rates

    def to_fit_state(self, system: System) -> FitState:
        assert system.fit
        reference = self.reference
        field = self.problem.build_field(None, self.build_rates(system), reference.points)
        return replace(
            reference,
            field=field,
            path=self.problem.scaling.transform_values(system.fit.path),
            prior=FieldPrior.from_field(field),
            loss=system.fit.loss / reference.data.observed.sum(),
            covariance=None,
            effective_parameter_count=len(system.constants),
            stop_reason="converged",
        )

    def finalize_fit(self, system: System) -> FitState:
        """Return the fit to deliver, with the noise of its residuals and any requested loss."""
        fit, trainer = self.to_fit_state(system), self.problem.trainer
        if trainer.training.loss not in ("auto", "squared") and not fit.is_noise_free:
            for _ in range(CONFIG.robust_reweightings):
                fit = trainer.run_shooting_stage(fit, CONFIG.noisy_stage)
        elif not fit.is_noise_free:
            noise = fit_path_noise(fit.path, fit.data, trainer.noise_kind)
            fit = replace(fit, noise=noise, variance=max(fit.loss, 1e-16))
        return fit

    def refit_on_training_samples(self, system: System) -> FitState:
        train, fit = self.problem.train, self.to_fit_state(system)
        path = fit.path[np.isin(fit.data.sample_ids, train.sample_ids)]
        reference = replace(fit, data=train, path=path, sample_weights=1.0)
        scorer = SystemScorer(self.problem, self.forms, reference)
        refitted = scorer.fit_system(system.fluxes, system._replace(fit=None))
        return scorer.to_fit_state(refitted) if refitted.fit else reference

    def follows_data(self, system: System) -> bool:
        """Return whether the system's path is about as near the measurements as the reference."""
        assert system.fit
        reference = self.reference
        mse = replace(
            reference, path=self.problem.scaling.transform_values(system.fit.path)
        ).path_mse
        ratio = mse / max(reference.variance, reference.path_mse)
        # Differences underestimate noise that varies with the value.
        is_noise = CONFIG.max_path_mse_ratio <= ratio < CONFIG.max_white_mse_ratio
        return self.has_white_residuals(system) if is_noise else ratio < CONFIG.max_path_mse_ratio

    def is_stable(self, system: System) -> bool:
        return is_stable_fit(self.problem, self.to_fit_state(system))

    def has_white_residuals(self, system: System) -> bool:
        assert system.fit
        data = self.fitter.data
        residuals = (data.values - system.fit.path) * self.reference.residual_weights
        if self.reference.is_noise_free:
            residuals[data.interval_starts + 1] = system.fit.residuals.reshape(-1, len(residuals.T))
        observations = Observations.from_trajectories(data)
        return not has_serial_correlation(observations, residuals[data.observed])

    def snap_constants(self, system: System, is_interrupted: Callable[[], bool]) -> System:
        """Fix the constants that are more likely simple numbers than not."""
        tidied = self.fit_system(system.fluxes, system)
        start = tidied if tidied.fit else system
        return snap_greedily(start, self._propose_snaps, self._apply_snap, is_interrupted)

    @property
    def _independent_residual_count(self) -> float:
        """The sample size for a test on one constant."""
        count = float(self.reference.data.observed.sum())
        return self.sample_size if self.reference.is_noise_free else count

    def _propose_snaps(self, system: System) -> Iterator[SnapProposal[ConstantKey] | None]:
        assert system.fit
        columns, given_names = system.fit.columns, self.forms.given_names
        variance = system.fit.loss / self._independent_residual_count
        errors = compute_standard_errors(columns.T @ columns, variance).tolist()
        for (name, value), error in zip(system.constants.items(), errors, strict=True):
            if name not in given_names:
                min_error = 30 * CONFIG.solver_error * abs(value)
                yield propose_snap((name, value), value, max(error, min_error))

    def _apply_snap(
        self, system: System, proposal: SnapProposal[ConstantKey]
    ) -> tuple[System, float] | None:
        name, value = proposal.key[0], proposal.snapped_value
        trial = self.fit_system(
            self.forms.fix_constant(system.named, system.constants, name, value), system
        )
        if not trial.fit:
            return None
        return trial, self._independent_residual_count * (trial.log_rmse - system.log_rmse)


def is_stable_fit(problem: OdeProblem, fit: FitState) -> bool:
    """Return whether open-loop simulations reach the last sample without diverging."""
    path = problem.simulate_fit(fit, fit.data, fit.solver_tolerance).path
    if not np.isfinite(path).all() or find_divergent_samples(fit.data, path).any():
        return False
    if not problem.task.hidden_states:
        return True
    # A user's simulation starts the hidden states at their mean.
    path = problem.simulate_fit(fit, problem.data, fit.solver_tolerance).path
    path = problem.simulate_from_default_states(fit, path[problem.data.offsets[:-1]])
    is_divergent = find_divergent_samples(problem.data, path)
    return not (is_divergent & ~problem.split.test).any()


def _unscale_trajectories(problem: OdeProblem, data: Trajectories) -> Trajectories:
    """Return the scaled `data`, with its gross errors interpolated, in the user's units."""
    unscaled = problem.parsed.data.take_samples(data.sample_ids, data.offsets)
    is_spike = problem.spike_mask[data.sample_ids] | ~data.observed
    values = np.where(is_spike, problem.scaling.invert_values(data.values), unscaled.values)
    return replace(unscaled, values=values)


def _compute_effective_sample_size(fit: FitState) -> float:
    """Return the sample size by which the residuals are weighed against a description length."""
    state_count = fit.data.observed.any(axis=0).sum()
    count = 0.0 if fit.is_noise_free else fit.data.observed.sum() / fit.correlation_length
    per_state = np.clip(count / state_count, CONFIG.min_sample_size, CONFIG.max_sample_size)
    return float(state_count * per_state)
