"""Candidate systems, fitted by the implicit solver and scored in transformed coordinates."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kan_engine.arrays import Array
from kan_engine.dynamics.coordinates import StateCoordinates
from kan_engine.dynamics.equations.estimation import (
    EquationFit,
    EstimationConfig,
    refine_constants,
)
from kan_engine.dynamics.equations.identifiability import estimate_uncertainty
from kan_engine.dynamics.equations.least_squares import (
    FAILURE_RESIDUAL,
    Evaluation,
    ResidualModel,
    minimize_loss,
)
from kan_engine.dynamics.equations.problem import EstimationProblem, Parameters
from kan_engine.dynamics.equations.residual_tests import list_correlated_states
from kan_engine.dynamics.equations.system import EquationSystem
from kan_engine.losses.registry import LOSSES
from kan_engine.spec.bounds import Interval
from kan_engine.spec.expression import Expression, collect_constants
from kan_engine.symbolic.problem import UNDEFINED_ERRORS
from kan_engine.symbolic.rounding import SnapProposal, propose_snap, snap_greedily
from kan_engine.tasks.ode.diagnostics import find_divergent_samples
from kan_engine.tasks.ode.formulas.config import FORMULA_CONFIG
from kan_engine.tasks.ode.formulas.fluxes import Fluxes
from kan_engine.tasks.ode.formulas.multiscale.config import MULTISCALE_CONFIG as CONFIG
from kan_engine.tasks.ode.formulas.rate_forms import NamedSystem, RateForms
from kan_engine.tasks.ode.formulas.systems import ConstantKey

type NamedFit = tuple[NamedSystem, EquationFit]


class ImplicitSystem(NamedTuple):
    fluxes: Fluxes
    """With their fitted constants."""
    problem: EstimationProblem
    """Its system holds every state's rate, with the fitted constants."""
    evaluation: Evaluation
    errors: Array
    """Each state's robust RMS residual."""
    score: float
    """The description length of the fluxes and the measurements, in nats."""


class ImplicitScorer:
    """Fits the systems of `forms`."""

    def __init__(
        self,
        problem: EstimationProblem,
        coordinates: StateCoordinates,
        forms: RateForms,
        bounds: Mapping[str, Interval],
    ) -> None:
        self.problem, self.forms = problem, forms
        self._coordinates, self._bounds = coordinates, bounds
        self._scales = np.maximum(
            CONFIG.robust_scale_stds * coordinates.stds,
            CONFIG.robust_scale_spreads * coordinates.spreads,
        )
        states = problem.observations.state_indices
        self._counts = np.bincount(states, minlength=len(self._scales)).clip(min=1)
        self.residual_model = ResidualModel(
            np.sqrt(problem.observations.weights) / self._scales[states],
            coordinates.crossovers[states],
            LOSSES["cauchy"],
            FAILURE_RESIDUAL,
        )
        peaks = np.nanmax(np.abs(problem.data.values), axis=0)
        relative_units = np.where(peaks > 0, peaks * coordinates.compute_derivatives(peaks), 1.0)
        self._exact_errors = CONFIG.exact_error * relative_units
        # Fits start from the initial states of the best system that explains the data, which have
        # less noise. A misfitted system may have moved them out of a function's domain.
        self._initial_states, self._best_score = problem.guess_initial_states(np.zeros(1)), math.inf

    def build_problem(self, rates: Sequence[Expression]) -> EstimationProblem:
        system = EquationSystem(rates, self.problem.system.variables, self._bounds)
        return replace(self.problem, system=system)

    def fit_system(self, fluxes: Fluxes) -> ImplicitSystem:
        named = self.forms.name_system(fluxes)
        problem = self.build_problem(named.rates)
        system = problem.system
        start = Parameters(system.initial_constants, self._initial_states)
        evaluation = minimize_loss(problem, start, self.residual_model, CONFIG.scoring)
        losses = self.residual_model.loss.compute_values(evaluation.residuals)
        sums = np.bincount(problem.observations.state_indices, losses, len(self._counts))
        errors = np.maximum(self._scales * np.sqrt(sums / self._counts), self._exact_errors)
        rates = system.build_expressions(evaluation.parameters.constants)
        sample_sizes = self._counts.clip(max=FORMULA_CONFIG.max_sample_size)
        try:
            fluxes = self.forms.read_fluxes(named, collect_constants(rates))
            score = float(sample_sizes @ np.log(errors)) + self.forms.space.measure_length(fluxes)
        except UNDEFINED_ERRORS:
            score = math.inf
        score = math.inf if math.isnan(score) else score
        result = ImplicitSystem(fluxes, self.build_problem(rates), evaluation, errors, score)
        if score < self._best_score and not self.list_misfitted_states(result):
            self._initial_states, self._best_score = evaluation.parameters.initial_states, score
        return result

    def is_exact(self, system: ImplicitSystem) -> bool:
        return bool((system.errors <= self._exact_errors).all())

    def is_stable(self, system: ImplicitSystem) -> bool:
        path = system.evaluation.integration.path
        return not find_divergent_samples(self.problem.data, path).any()

    def list_misfitted_states(self, system: ImplicitSystem) -> list[int]:
        """Return the states whose residuals are neither negligible nor uncorrelated noise."""
        correlated = list_correlated_states(self.problem.observations, system.evaluation.residuals)
        is_misfitted = system.errors > 2 * self._coordinates.stds
        is_misfitted[correlated] = True
        return np.flatnonzero(is_misfitted & (system.errors > self._exact_errors)).tolist()

    def approximates_data(self, system: ImplicitSystem) -> bool:
        limits = np.hypot(
            2 * self._coordinates.stds, CONFIG.max_error_spreads * self._coordinates.spreads
        )
        return self.is_stable(system) and bool((system.errors < limits).all())

    def snap_constants(
        self, start: NamedFit, config: EstimationConfig, is_interrupted: Callable[[], bool]
    ) -> EquationFit:
        """Fix the searched constants that are more likely simple numbers than not."""

        def apply_snap(
            current: NamedFit, proposal: SnapProposal[ConstantKey]
        ) -> tuple[NamedFit, float] | None:
            named, fit = current
            rates = fit.problem.system.build_expressions(fit.evaluation.parameters.constants)
            name, values = proposal.key[0], collect_constants(rates)
            fluxes = self.forms.fix_constant(named, values, name, proposal.snapped_value)
            named = self.forms.name_fitted_system(fluxes, values)
            problem = replace(fit.problem, system=self.build_problem(named.rates).system)
            start = fit.evaluation.parameters._replace(constants=problem.system.initial_constants)
            trial = minimize_loss(problem, start, fit.residual_model, config.refinement)
            if not trial.loss < math.inf:
                return None
            # On exact data the residuals are correlated solver error, so only their ratio counts.
            sample_size = FORMULA_CONFIG.min_sample_size if _is_exact(fit) else len(trial.residuals)
            log_ratio = math.log(max(trial.loss, 1e-300) / max(fit.evaluation.loss, 1e-300))
            snapped = fit._replace(problem=problem, evaluation=trial)
            return (named, snapped), sample_size * log_ratio / 2

        _, snapped = snap_greedily(start, self._propose_snaps, apply_snap, is_interrupted)
        if snapped is start[1]:
            return snapped
        return refine_constants(snapped.problem, snapped.evaluation.parameters, config)

    def _propose_snaps(self, current: NamedFit) -> Iterator[SnapProposal[ConstantKey] | None]:
        fit, given_names = current[1], self.forms.given_names
        names, values = fit.problem.system.constant_names, fit.evaluation.parameters.constants
        errors = estimate_uncertainty(fit).standard_errors
        errors = np.maximum(errors, 30 * FORMULA_CONFIG.solver_error * np.abs(values))
        for name, value, error in zip(names, values.tolist(), errors.tolist(), strict=True):
            if name not in given_names:
                yield propose_snap((name, value), value, error)


def _is_exact(fit: EquationFit) -> bool:
    """Return whether the residuals are below the scoring solver's error, relative to the ranges."""
    problem = fit.problem
    errors = problem.gather_observed(fit.evaluation.integration.path) - problem.observations.values
    ranges = problem.scales.ranges[problem.observations.state_indices]
    return bool(np.abs(errors / ranges).mean() < CONFIG.exact_error)
