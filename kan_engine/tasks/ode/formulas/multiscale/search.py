"""The multiscale search: regressions on the measurements, and selection by implicit simulation.

It needs no network. A network on linearly scaled states cannot resolve such data, so its path and
its rates would mislead the regressions.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Self

import numpy as np

from kan_engine.arrays import Array
from kan_engine.data.trajectories import Trajectories
from kan_engine.dynamics.coordinates import (
    StateCoordinates,
    has_logarithmic_times,
    list_wide_range_states,
)
from kan_engine.dynamics.equations.estimation import (
    EquationFit,
    refine_constants,
    search_constants,
)
from kan_engine.dynamics.equations.problem import EstimationProblem
from kan_engine.dynamics.equations.system import EquationSystem
from kan_engine.dynamics.equations.windows import transfer_parameters
from kan_engine.models.ode import OdeModel
from kan_engine.spec.expression import Expression, Number, collect_constants
from kan_engine.spec.formula import FormulaSpec
from kan_engine.symbolic.problem import RegressionProblem
from kan_engine.symbolic.search_space import SearchSpace
from kan_engine.tasks.ode.formulas.config import FORMULA_CONFIG
from kan_engine.tasks.ode.formulas.multiscale.config import MULTISCALE_CONFIG as CONFIG
from kan_engine.tasks.ode.formulas.multiscale.integral_matching import RateRegressions
from kan_engine.tasks.ode.formulas.multiscale.scoring import ImplicitScorer, ImplicitSystem
from kan_engine.tasks.ode.formulas.rate_forms import RateForms
from kan_engine.tasks.ode.formulas.rate_regression import (
    propose_shared_terms,
    search_polynomial_rate,
    search_rate,
)
from kan_engine.tasks.ode.formulas.report import Candidate, attach_formula
from kan_engine.tasks.ode.formulas.selection import SystemSelection
from kan_engine.tasks.ode.inference import build_estimation_config
from kan_engine.tasks.ode.problem import OdeProblem
from kan_engine.tasks.ode.typed_equations import (
    build_equation_model,
    to_fit_state,
)

type NoiseEstimator = Callable[[int], Array]
"""Returns the noise of a state's rate at each sample."""


class MultiscaleSearch:
    """`best` is the stable system with the lowest score so far, or None."""

    def __init__(
        self,
        problem: OdeProblem,
        spec: FormulaSpec,
        search_space: SearchSpace,
        data: Trajectories,
        coordinates: StateCoordinates,
    ) -> None:
        task, self._problem = problem.task, problem
        self._search_space = search_space
        self._config, self._guesses = build_estimation_config(problem), task.guesses | spec.guesses
        self._regressions = RateRegressions(_fill_missing_values(data, coordinates), coordinates)
        placeholder = EquationSystem([Number(0.0)] * len(task.states), task.variables)
        estimation = EstimationProblem.from_trajectories(
            placeholder, data, problem.parsed.observations
        )
        # The solver must resolve every value that the residuals do.
        crossovers = np.minimum(estimation.scales.crossovers, coordinates.crossovers)
        estimation = replace(estimation, scales=estimation.scales._replace(crossovers=crossovers))
        self._forms = RateForms(
            problem, self._regressions.columns, _collect_given_rates(problem, spec)
        )
        self._scorer = ImplicitScorer(estimation, coordinates, self._forms, problem.trainer.bounds)
        self._systems: list[ImplicitSystem] = []
        self.best: ImplicitSystem | None = None

    @classmethod
    def from_problem(
        cls, problem: OdeProblem, spec: FormulaSpec, search_space: SearchSpace
    ) -> Self | None:
        """Return None unless every state is measured, and the data span many scales."""
        task = problem.task
        if task.field or task.hidden_states or len(task.states) > CONFIG.max_states:
            return None
        if not len(data := _select_search_data(problem)):
            return None
        coordinates = StateCoordinates.from_trajectories(data)
        is_multiscale = has_logarithmic_times(data) or list_wide_range_states(data, coordinates)
        return cls(problem, spec, search_space, data, coordinates) if is_multiscale else None

    @property
    def explains_data(self) -> bool:
        """Whether the residuals of `best` are negligible, or uncorrelated noise."""
        return self.best is not None and not self._scorer.list_misfitted_states(self.best)

    @property
    def approximates_data(self) -> bool:
        return self.best is not None and self._scorer.approximates_data(self.best)

    def run_passes(self) -> None:
        """Regress under each assumption about the rates' noise, until the data are explained.

        Polynomials come first: they are fast, cover mass action, and reveal the stiffness.
        """
        regressions = self._regressions
        assumptions = regressions.estimate_nonstiff_noise, regressions.estimate_stiff_noise
        for estimate_rate_noise in (*assumptions, self._estimate_system_noise):
            if not self.explains_data:
                self._run_polynomial_pass(estimate_rate_noise)
        if self.best and self.explains_data:
            lengths = self._forms.measure_rate_lengths(self.best.fluxes)
            # A long polynomial within the noise may be the approximation of a shorter form.
            is_short = max(lengths, default=0) <= FORMULA_CONFIG.short_length
            if self._scorer.is_exact(self.best) or is_short:
                return
        passes = [self._estimate_system_noise, *assumptions, self._estimate_system_noise]
        for estimate_rate_noise in passes[not self.approximates_data :]:
            self._run_general_pass(estimate_rate_noise)
            if self.explains_data or self._search_space.is_interrupted():
                break

    def add_candidate(self, rates: Sequence[Expression]) -> None:
        """Refit and score the searched rates that another search has found."""
        self._select_system([rates], [])

    def build_model(self) -> OdeModel | None:
        """Refit `best` on all samples under the selected noise model. Return None if that fails."""
        assert self.best
        problem, split = self._problem, self._problem.split
        best, system = self.best, self.best.problem.system
        named = self._forms.name_fitted_system(best.fluxes, collect_constants(system.rates))
        renamed = self._scorer.build_problem(named.rates)
        parameters = best.evaluation.parameters._replace(constants=renamed.system.initial_constants)
        best = best._replace(
            problem=renamed, evaluation=best.evaluation._replace(parameters=parameters)
        )
        start = self._refine_fit(best, ~split.test if problem.should_polish else split.train)
        if not start.likelihoods:
            return None
        is_interrupted = self._search_space.is_interrupted
        final = self._scorer.snap_constants((named, start), self._config, is_interrupted)
        final = final if final.likelihoods else start
        if problem.should_polish:
            model = build_equation_model(problem, self._refine_fit(final, split.train), final)
        else:
            model = build_equation_model(problem, final)
        others = sorted((s for s in self._systems if s.score > best.score), key=attrgetter("score"))
        selected, *candidates = map(self._to_candidate, (best, *others))
        final_state = to_fit_state(problem, final)
        return attach_formula(problem, self._forms, model, final_state, selected, candidates)

    def _estimate_system_noise(self, state: int) -> Array:
        if not self.best:
            return self._regressions.estimate_nonstiff_noise(state)
        return self._regressions.estimate_system_noise(state, self.best.problem.system)

    def _build_regressions(self, estimate_rate_noise: NoiseEstimator) -> list[RegressionProblem]:
        return [
            self._regressions.build_problem(state, estimate_rate_noise(state))
            for state in self._forms.state_indices
        ]

    def _run_polynomial_pass(self, estimate_rate_noise: NoiseEstimator) -> None:
        search = partial(search_polynomial_rate, self._problem.task.variables, self._search_space)
        regressions = self._build_regressions(estimate_rate_noise)
        options = list(map(search, regressions))
        start = [each[0] for each in options]
        if not self.best and self._forms.given_names:
            self._fit_given_constants(start)
        self._select_system([start], options)
        self._try_shared_terms(regressions)

    def _run_general_pass(self, estimate_rate_noise: NoiseEstimator) -> None:
        names, search_space = self._problem.task.variables, self._search_space
        regressions = self._build_regressions(estimate_rate_noise)
        # Earlier options are not passed on: long approximations would use up the expansions.
        found = [search_rate(names, search_space, regression, ()) for regression in regressions]
        options = [[*each.general, *each.polynomial] for each in found]
        starts = [[each[0] for each in kind] for kind in zip(*found, strict=True)] or [[]]
        self._select_system(starts, options)
        self._try_shared_terms(regressions)

    def _try_shared_terms(self, regressions: Sequence[RegressionProblem]) -> None:
        if not self.best or self._scorer.is_exact(self.best):
            return
        propose = partial(propose_shared_terms, self._problem.task.variables, self._search_space)
        rates = self.best.problem.system.rates
        options = [
            propose(regression, rates[index], rates[:index] + rates[index + 1 :])
            for index, regression in zip(self._forms.state_indices, regressions, strict=True)
        ]
        if any(options):
            self._select_system([], options)

    def _select_system(
        self, starts: Sequence[Sequence[Expression]], options: Sequence[Sequence[Expression]]
    ) -> None:
        scorer, is_interrupted = self._scorer, self._search_space.is_interrupted
        selection = SystemSelection(scorer.fit_system, self._forms, is_interrupted)
        selection.add_systems([self.best.fluxes] if self.best else [])
        selection.add_systems(map(self._forms.split_rates, starts))
        selection.descend(options)
        self._systems += selection.ranked_systems
        stable = next(filter(scorer.is_stable, selection.ranked_systems), None)
        if stable and (not self.best or stable.score < self.best.score):
            self.best = stable

    def _fit_given_constants(self, expressions: Sequence[Expression]) -> None:
        """No regression has estimated the given rates' constants, so search for them globally."""
        forms, is_interrupted = self._forms, self._search_space.is_interrupted
        named = forms.name_system(forms.split_rates(expressions))
        problem = self._scorer.build_problem(named.rates)
        guesses = collect_constants(named.searched_rates) | self._guesses
        fit = search_constants(problem, guesses, self._config, on_step=lambda _: is_interrupted())
        rates = problem.system.build_expressions(fit.evaluation.parameters.constants)
        forms.given_rates = {index: rates[index] for index in forms.given_rates}

    def _refine_fit(self, fit: ImplicitSystem | EquationFit, samples: Array) -> EquationFit:
        parsed = self._problem.parsed
        problem = replace(fit.problem, observations=parsed.observations)
        problem = problem.with_data(parsed.data.select_samples(samples))
        start = transfer_parameters(fit.problem, fit.evaluation, problem)
        return refine_constants(problem, start, self._config)

    def _to_candidate(self, system: ImplicitSystem) -> Candidate:
        fit = EquationFit(system.problem, system.evaluation, self._scorer.residual_model, {})
        log_rmse = float(np.log(system.errors).mean())
        convert = partial(to_fit_state, self._problem, fit)
        return Candidate(system.problem.system.rates, log_rmse, system.score, convert)


def _collect_given_rates(problem: OdeProblem, spec: FormulaSpec) -> dict[int, Expression]:
    """Return the typed rates, and the known rates of states without a network, by index."""
    task = problem.task
    rates = dict(zip(task.states, task.build_known_rates() or (), strict=False))
    rates = {name: rate for name, rate in rates.items() if name not in task.network_outputs}
    rates |= spec.parse_expressions(task.variables)
    return {task.states.index(name): rate for name, rate in rates.items()}


def _select_search_data(problem: OdeProblem) -> Trajectories:
    """Return about `max_samples` samples, in the user's units, of trajectories with every state.

    They are thinned by index, which preserves logarithmic spacing.
    """
    split = problem.split
    data = problem.parsed.data.select_samples(~split.test if problem.should_polish else split.train)
    spans = [
        span for span in data.slices if data.observed[span].sum(axis=0).min() >= CONFIG.min_samples
    ]
    spans = spans[:: -(-len(spans) // CONFIG.max_trajectories) or 1]
    data = data.take_slices(spans)
    if len(data) <= CONFIG.max_samples:
        return data
    if problem.task.controls or problem.task.events:  # Thinning would change these inputs.
        return data.take_slices([])
    runs = []
    for span in data.slices:
        count = min(CONFIG.max_samples // len(spans), span.stop - span.start)
        runs.append(np.linspace(span.start, span.stop - 1, count).round().astype(np.int64))
    data = data.take_samples(np.concatenate(runs), np.cumsum([0, *map(len, runs)]))
    return data.take_slices([s for s in data.slices if data.observed[s].any(axis=0).all()])


def _fill_missing_values(data: Trajectories, coordinates: StateCoordinates) -> Trajectories:
    """Interpolate linearly in transformed coordinates."""
    filled = coordinates.transform_values(data.values)
    for span in (*data.slices, *data.continuous_slices):
        times = data.times[span]
        for column, is_observed in zip(filled[span].T, data.observed[span].T, strict=True):
            if is_observed.any():
                column[:] = np.interp(times, times[is_observed], column[is_observed])
    filled = coordinates.crossovers * np.sinh(filled)
    return replace(data, values=np.where(data.observed, data.values, filled))
