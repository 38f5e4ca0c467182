"""The formula searches of an ODE: which of them run, and the choice between their results."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kan_engine.arrays import as_array
from kan_engine.dynamics.trainer import FitState
from kan_engine.models.ode import OdeModel
from kan_engine.optim.progress import Progress
from kan_engine.spec.expression import Expression
from kan_engine.spec.formula import FormulaSpec
from kan_engine.symbolic.constants import Sample, fit_constants
from kan_engine.symbolic.search_space import SearchSpace
from kan_engine.symbolic.simplification import simplify_expression
from kan_engine.tasks.base import Job
from kan_engine.tasks.formula_run import MIN_R2, get_scores
from kan_engine.tasks.ode.formulas.config import FORMULA_CONFIG as CONFIG
from kan_engine.tasks.ode.formulas.multiscale.search import MultiscaleSearch
from kan_engine.tasks.ode.formulas.references import (
    build_smoothed_reference,
    choose_network_reference,
    compute_columns,
)
from kan_engine.tasks.ode.formulas.report import attach_typed_formula
from kan_engine.tasks.ode.formulas.search import OdeFormulaSearch
from kan_engine.tasks.ode.formulas.systems import is_stable_fit
from kan_engine.tasks.ode.known_terms import initialize_known_rates
from kan_engine.tasks.ode.problem import OdeProblem


class SearchResult(NamedTuple):
    model: OdeModel
    is_preferred: bool
    """Whether to recommend it over the network whatever the open-loop scores are."""


class FormulaRun:
    """The searches of one job: first on the measurements alone, then along a network's path."""

    def __init__(self, job: Job, spec: FormulaSpec) -> None:
        self._job, self._spec = job, spec
        self._search_space = SearchSpace.from_spec(spec, job.progress)
        self._multiscale: MultiscaleSearch | None = None
        self._is_practical = True
        self._direct_rates: Sequence[Expression] | None = None

    def search_measurements(self) -> OdeModel | None:
        """Return a model if one explains the data, in which case no network is needed."""
        problem, spec = self._build_problem(None), self._spec
        task = problem.task
        flow_size = len(problem.non_test) * len(task.all_states) ** 2
        self._is_practical = flow_size <= CONFIG.max_flow_elements
        if (task.is_typed and not spec.expressions) or not self._is_practical:
            return None
        if multiscale := MultiscaleSearch.from_problem(problem, spec, self._search_space):
            self._multiscale = multiscale
            multiscale.run_passes()
            return multiscale.build_model() if multiscale.explains_data else None
        sample_count = problem.train.observed.sum(axis=0).min()
        if task.field or spec.expressions or sample_count < CONFIG.min_direct_samples:
            return None
        reference = build_smoothed_reference(problem)
        given_rates = _select_given_rates(problem, initialize_known_rates(problem))
        search = OdeFormulaSearch(problem, spec, self._search_space, reference, given_rates)
        search.run_sparse_search()
        self._direct_rates = search.forms.name_system(search.selection.best.fluxes).searched_rates
        if search.list_open_rates() or not (system := search.select_system()):
            return None
        if not _leaves_little_variance(search.scorer.to_fit_state(system)):
            return None
        model = search.build_model(system)
        return model if get_scores(model).rmse is not None else None

    def search_along_network(self, network: OdeModel) -> SearchResult | None:
        """Return the better of this search's result and the multiscale one. None if all diverge."""
        if network.function.network is None and not self._spec.expressions:
            return SearchResult(attach_typed_formula(network), is_preferred=True)
        if not self._is_practical:
            return None
        search, network_fit = self.start_search(network)
        starts = [search.forms.split_rates(self._direct_rates)] if self._direct_rates else []
        search.run_sparse_search(starts)
        search.run_general_search()
        system, result = search.select_system(), None
        if system:
            model = search.build_model(system)
            fit = search.scorer.to_fit_state(system)
            is_preferred = get_scores(model).rmse is not None and (
                system.is_exact
                or _matches_network(search.problem, fit, network_fit)
                or (
                    (model.card.metrics.train.r2 or 0.0) > MIN_R2
                    and not is_stable_fit(search.problem, network_fit)
                )
            )
            result = SearchResult(model, is_preferred)
        if not (multiscale := self._multiscale):
            return result
        if system:
            multiscale.add_candidate(search.forms.name_system(system.fluxes).searched_rates)
        is_usable = multiscale.approximates_data or (multiscale.best and not result)
        if is_usable and (multiscale_model := multiscale.build_model()):
            return SearchResult(multiscale_model, is_preferred=multiscale.explains_data)
        return result

    def simplify_rates(self, network: OdeModel, rates: Sequence[Expression]) -> OdeModel | None:
        """Refit and simplify each state's rate, or a field's source. None if that diverges."""
        search, _ = self.start_search(network, keeps_known_rates=network.task.field is not None)
        problems = search.build_problems(search.scorer.reference)
        simplified = [
            simplify_expression(rate, search.forms.input_names, problem)
            for rate, problem in zip(rates, problems, strict=True)
        ]
        search.selection.add_systems([search.forms.split_rates(simplified)])
        system = search.select_system()
        return system and search.build_model(system)

    def start_search(
        self, network: OdeModel, *, keeps_known_rates: bool = True
    ) -> tuple[OdeFormulaSearch, FitState]:
        """Return a search along the network's path, and the network's fit to the same samples."""
        problem = self._build_problem(network)
        fit = problem.restore_fit(network)
        fit = problem.extend_fit(fit) if problem.should_polish else fit
        reference, known = choose_network_reference(fit), fit.field.known_rates
        given_rates = _select_given_rates(problem, known.expressions if known else None)
        given_rates = given_rates if keeps_known_rates else {}
        given_rates |= self._fit_typed_rates(problem, reference)
        return OdeFormulaSearch(
            problem, self._spec, self._search_space, reference, given_rates
        ), fit

    def _build_problem(self, network: OdeModel | None) -> OdeProblem:
        # Trial fits are neither steps of the run nor worth a checkpoint.
        overrides = {"optimizer": "lm", "patience": None, "dtype": "float64"}
        training = self._job.spec.training.model_copy(update=overrides)
        run_spec = self._job.spec.model_copy(update={"training": training})
        problem = OdeProblem(replace(self._job, spec=run_spec, progress=Progress()), network)
        problem.trainer = replace(problem.trainer, bounds=problem.task.bounds | self._spec.bounds)
        return problem

    def _fit_typed_rates(self, problem: OdeProblem, reference: FitState) -> dict[int, Expression]:
        """Return the request's expressions by state index, fitted to the network's rates."""
        task, scaling = problem.task, problem.scaling
        if not (typed := self._spec.parse_expressions(task.variables)):
            return {}
        states, columns = [*map(task.all_states.index, typed)], compute_columns(problem, reference)
        rate_scales = scaling.compute_state_scales(columns.T) / scaling.time_scale
        rates = as_array(reference.field.evaluate(reference.points)) * rate_scales
        sample = Sample(task.variables, columns, rates.T[states], 1 / rate_scales.T[states])
        fitted = fit_constants(list(typed.values()), sample, self._search_space.is_interrupted)
        return dict(zip(states, fitted, strict=True))


def _select_given_rates(
    problem: OdeProblem, known_rates: Sequence[Expression] | None
) -> dict[int, Expression]:
    """Return a field's diffusion terms, or the rates of the states without a network, by index."""
    task = problem.task
    return {
        index: known_rates[index]
        for index, name in enumerate(task.all_states)
        if known_rates and (task.field or name not in task.network_outputs)
    }


def _leaves_little_variance(fit: FitState) -> bool:
    measured = fit.data.values[:, fit.data.observed.any(axis=0)]
    return bool(fit.path_mse < CONFIG.max_residual_fraction * np.nanvar(measured, axis=0).mean())


def _matches_network(problem: OdeProblem, fit: FitState, network_fit: FitState) -> bool:
    """Return whether short simulations fit as well as the network's, which chaos allows."""
    if not _leaves_little_variance(fit):
        return False
    stage = CONFIG.noise_free_stage if fit.is_noise_free else CONFIG.noisy_stage
    loss, network_loss = (
        problem.trainer.run_shooting_stage(
            each, stage._replace(max_steps=3), update_hyperparameters=False
        ).loss
        for each in (fit, replace(fit, field=network_fit.field, prior=network_fit.prior))
    )
    # The network's effective parameters fit this fraction of the noise.
    count = fit.data.observed.sum()
    parameter_count = min(
        len(network_fit.field.weights), CONFIG.max_effective_parameters, count / 3
    )
    return bool(loss <= CONFIG.max_loss_ratio / (1 - parameter_count / count) * network_loss)
