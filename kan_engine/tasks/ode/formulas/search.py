"""Formulas for an ODE: regressions propose them, and fits of the whole path select among them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from kan_engine.dynamics.trainer import FitState
from kan_engine.models.ode import OdeModel
from kan_engine.spec.expression import Expression, Variable, substitute_variables
from kan_engine.spec.formula import FormulaSpec
from kan_engine.symbolic.forms import Product
from kan_engine.symbolic.problem import RegressionProblem
from kan_engine.symbolic.search_space import SearchSpace
from kan_engine.tasks.ode.formulas.config import FORMULA_CONFIG as CONFIG
from kan_engine.tasks.ode.formulas.fluxes import Fluxes
from kan_engine.tasks.ode.formulas.rate_forms import RateForms
from kan_engine.tasks.ode.formulas.rate_regression import (
    build_rate_problems,
    build_source_problem,
    search_rate,
    supports_integral_matching,
)
from kan_engine.tasks.ode.formulas.references import compute_columns, update_reference
from kan_engine.tasks.ode.formulas.report import Candidate, attach_formula
from kan_engine.tasks.ode.formulas.selection import SystemSelection
from kan_engine.tasks.ode.formulas.sparse_regression import SparseRegression, get_degree
from kan_engine.tasks.ode.formulas.systems import System, SystemScorer
from kan_engine.tasks.ode.problem import OdeProblem
from kan_engine.tasks.ode.report import build_ode_model


class OdeFormulaSearch:
    """A search along the path of `reference`, for the rates that `given_rates` does not have."""

    def __init__(
        self,
        problem: OdeProblem,
        spec: FormulaSpec,
        search_space: SearchSpace,
        reference: FitState,
        given_rates: Mapping[int, Expression],
    ) -> None:
        self.problem, self.search_space, self._first_reference = problem, search_space, reference
        self.forms = RateForms(
            problem,
            compute_columns(problem, reference),
            given_rates,
            has_source_term=problem.task.field is not None and not spec.expressions,
        )
        self._regression = SparseRegression(self.forms, search_space)
        self._options: list[list[Expression]] = [[] for _ in self.forms.state_indices]
        self._previous_cost = 0.0
        self._start_selection(reference)

    @property
    def explains_data(self) -> bool:
        """Whether the best system leaves only noise, which is a small part of the variance."""
        best = self.selection.best
        if best.fit is None or best.is_exact:
            return best.is_exact
        return self.scorer.follows_data(best) and self.scorer.has_white_residuals(best)

    def list_open_rates(self) -> list[int]:
        """Return the positions of the searched rates that a general form could improve."""
        best, forms = self.selection.best, self.forms
        if best.fit is None:
            return list(range(forms.space.rate_count))
        if best.is_exact and all(get_degree(flux.term.factors) < math.inf for flux in best.fluxes):
            return []
        # A long polynomial within the noise may be the approximation of a shorter form.
        lengths, is_explained = forms.measure_rate_lengths(best.fluxes), self.explains_data
        return [
            position
            for position, index in enumerate(forms.state_indices)
            if lengths[position] > CONFIG.short_length
            or not (is_explained or best.errors[index] < CONFIG.exact_error)
        ]

    def run_sparse_search(self, starts: Iterable[Fluxes] = ()) -> None:
        """Select sums of library products, and again under the best system's noise model."""
        self.selection.add_systems([(), *starts])
        self._run_regressions()
        for _ in range(CONFIG.max_noise_updates):
            previous = self.scorer.reference
            if previous.is_noise_free or not self._update_reference():
                break
            self._run_regressions()
            # Differences take fast motion for noise, so the first estimate can be far too large.
            if (
                self.selection.best.errors[0] ** 2
                > previous.variance / CONFIG.max_path_mse_ratio**2
            ):
                break
        best = self.selection.best
        if best.fit and self.scorer.follows_data(best) and not self.is_interrupted():
            for position in self.list_open_rates():
                proposals = self._regression.propose_fast_relaxation(self.scorer, best, position)
                self.selection.add_systems(proposals, CONFIG.max_proposals)
        if self.selection.best is not best:
            self._run_regressions()

    def run_general_search(self) -> None:
        """Search each open rate's forms. Repeat along the best system's path while that changes."""
        reference = self._first_reference if not self.explains_data else self._get_best_state()
        for _ in range(CONFIG.max_passes):
            if not (positions := self.list_open_rates()) or self.is_interrupted():
                break
            previous, problems = self.selection.best, self.build_problems(reference)
            self._search_rates(positions, problems)
            self.selection.descend(self._options)
            self.selection.descend(self._list_symmetric_rates(positions))
            self._run_regressions()
            is_unchanged = self.selection.best.score > previous.score - CONFIG.min_pass_gain
            is_exhausted = self.search_space.work.instruction_count > CONFIG.max_work
            # Without noise, or on a network's rates, the next regressions would be the same.
            is_final = reference.is_noise_free or problems[0].is_pointwise
            if is_unchanged or is_exhausted or is_final:
                break
            if self._update_reference():
                reference = self.scorer.reference

    def select_system(self) -> System | None:
        """Return the best stable system, with simple numbers where they are likely."""
        self.selection.descend([])
        # A divergent system can lead the search to a stable one, but it is never the result.
        for system in self.selection.ranked_systems[: CONFIG.max_stability_tests]:
            if self.scorer.is_stable(system):
                snapped = self.scorer.snap_constants(system, self.search_space.is_interrupted)
                is_unchanged = len(snapped.constants) == len(system.constants)
                is_usable = is_unchanged or self.scorer.is_stable(snapped)
                return (snapped if is_usable else system)._replace(score=system.score)
        return None

    def build_model(self, system: System) -> OdeModel:
        """Score as a network is scored: on held-out samples, with constants fitted without them."""
        problem, scorer = self.problem, self.scorer
        fit = scorer.finalize_fit(system)
        if problem.should_polish:
            model = build_ode_model(problem, scorer.refit_on_training_samples(system), fit)
        else:
            model = build_ode_model(problem, fit)
        selected, *others = (
            Candidate(
                scorer.build_rates(each),
                each.log_rmse,
                each.score,
                partial(scorer.to_fit_state, each),
            )
            for each in (
                system,
                *(s for s in self.selection.ranked_systems if s.score > system.score),
            )
        )
        return attach_formula(problem, self.forms, model, fit, selected, others)

    def build_problems(self, reference: FitState) -> list[RegressionProblem]:
        """Return the regression for each searched rate, along the path of `reference`."""
        if self.forms.has_source_term:
            return [build_source_problem(self._first_reference, self.problem.scaling)]
        if not supports_integral_matching(reference):
            reference = self._first_reference
        return build_rate_problems(reference, self.problem.scaling, self.forms.state_indices)

    def is_interrupted(self) -> bool:
        cost = self._previous_cost + self.scorer.fitter.cost
        return cost > CONFIG.max_cost or self.search_space.is_interrupted()

    def _start_selection(self, reference: FitState) -> None:
        self.scorer = SystemScorer(self.problem, self.forms, reference, self.search_space.max_nodes)
        self.selection = SystemSelection(self.scorer.fit_system, self.forms, self.is_interrupted)

    def _get_best_state(self) -> FitState:
        return self.scorer.to_fit_state(self.selection.best)

    def _update_reference(self) -> bool:
        """Adopt the best system's path and noise, and refit the best systems. False if unfit."""
        ranked = self.selection.ranked_systems
        if not ranked or not self.scorer.follows_data(ranked[0]) or self.is_interrupted():
            return False
        reference = update_reference(self.problem, self._get_best_state())
        if self.scorer.reference.is_noise_free:  # The scores would not change.
            self.scorer.reference = reference
            return True
        self._previous_cost += self.scorer.fitter.cost
        self._start_selection(reference)
        self.selection.add_systems(each.fluxes for each in ranked[: CONFIG.max_proposals])
        return True

    def _run_regressions(self) -> None:
        """Linearize at the best system and fit the regression's proposals, until it stays."""
        forms = (self.forms.to_form(each) for options in self._options for each in options)
        products: list[Product] = [*dict.fromkeys(term.factors for form in forms for term in form)]
        products = products[: CONFIG.max_library_products // 2]
        for _ in range(CONFIG.max_regression_rounds):
            if self.is_interrupted():
                break
            best = self.selection.best
            proposals = self._regression.propose_systems(self.scorer, best, products)
            self.selection.add_systems(proposals, CONFIG.max_proposals)
            self.selection.merge_fluxes()
            if self.selection.best is best:
                break

    def _list_symmetric_rates(self, positions: Sequence[int]) -> list[list[Expression]]:
        """Return, for these rates, each other rate with the two states exchanged.

        The units of a network often respond alike, and a form may be identifiable from only one.
        """
        forms = self.forms
        rates = forms.name_system(self.selection.best.fluxes).searched_rates
        names = [forms.variables[index] for index in forms.state_indices]
        return [
            [
                substitute_variables(rate, {name: Variable(other), other: Variable(name)})
                for other, rate in zip(names, rates, strict=True)
                if position in positions
            ]
            for position, name in enumerate(names)
        ]

    def _search_rates(
        self, positions: Sequence[int], problems: Sequence[RegressionProblem]
    ) -> None:
        """Update these rates' options, and fit the best system with the first of each kind."""
        forms, best, found = self.forms, self.selection.best, {}
        current_rates = forms.name_system(best.fluxes).searched_rates
        for position in positions:
            known = [current_rates[position], *self._options[position]]
            options = search_rate(forms.input_names, self.search_space, problems[position], known)
            self._options[position] = [*options.general, *options.polynomial]
            found[position] = options
        for kind in zip(*found.values(), strict=True):
            fluxes = best.fluxes
            for position, expressions in zip(positions, kind, strict=True):
                fluxes = forms.space.replace_rate(fluxes, position, forms.to_form(expressions[0]))
            self.selection.add_systems([fluxes])
