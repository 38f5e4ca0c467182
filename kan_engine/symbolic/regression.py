"""The search for one target of a table: rounds on growing samples, reweighted before each."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kan_engine.arrays import Array
from kan_engine.symbolic.config import DEFAULT_SEARCH_CONFIG, SearchConfig, SearchRound
from kan_engine.symbolic.degeneracy import PERIODIC_FUNCTIONS, has_partial_cycle
from kan_engine.symbolic.dimensions import find_groups
from kan_engine.symbolic.forms import Input, Term
from kan_engine.symbolic.origins import measure_shifts, propose_input_sets
from kan_engine.symbolic.problem import (
    RELATIVE_ERROR_FLOOR,
    UNDEFINED_ERRORS,
    Candidate,
    RegressionProblem,
    describe_inputs,
)
from kan_engine.symbolic.robust_fit import build_problem, estimate_row_weights
from kan_engine.symbolic.search_space import SearchSpace, WorkCounter
from kan_engine.symbolic.table_search import TableFormSearch
from kan_engine.symbolic.tidy import tidy_form
from kan_engine.symbolic.weighting import TargetSample


class _Finalist(NamedTuple):
    candidate: Candidate
    problem: RegressionProblem


def search_target(
    sample: TargetSample,
    ranges: Array,
    search_space: SearchSpace,
    config: SearchConfig = DEFAULT_SEARCH_CONFIG,
) -> list[Candidate]:
    """Return the finalists, best first, for a sample whose rows are in random order.

    Args:
        ranges: Each column's minimum and maximum in the whole table, with shape (inputs, 2).
    """
    grouped = _search_groups(sample, search_space, config)
    if grouped and grouped[0].log_rmse < math.log(3 * RELATIVE_ERROR_FLOOR):
        return grouped
    input_sets = propose_input_sets(sample.columns, ranges, config)
    candidates = _search_input_sets(sample, input_sets, search_space, config)
    # The two searches weight their rows differently, so only the best of each are compared.
    row_count = min(len(sample.observed), config.max_selection_sample_size)
    searches = sorted(
        filter(None, (grouped, candidates)), key=lambda c: c[0].compute_score(row_count)
    )
    return [candidate for found in searches for candidate in found]


def _search_groups(
    sample: TargetSample, search_space: SearchSpace, config: SearchConfig
) -> list[Candidate]:
    """Search among the dimensionless groups, if the inputs can give the target's unit."""
    inputs = describe_inputs(sample.columns)
    if not (
        sample.dimensions and (groups := find_groups(sample.dimensions, inputs, sample.columns))
    ):
        return []
    problem = build_problem(inputs, sample, sample.row_weights, config)
    products = [groups.scale, *(groups.groups or [()])]
    values = np.array([problem.evaluate_form((Term(product),)) for product in products])
    if not (np.isfinite(values).all() and values[0].min() > 0):
        return []
    sample = replace(sample, columns=values[1:], dimensions=None, multiplier=values[0])
    found = _search_input_sets(sample, [describe_inputs(sample.columns)], search_space, config)
    substituted = (each._replace(form=groups.substitute_into(each.form)) for each in found)
    return [each for each in substituted if search_space.allows_form(each.form)]


def _search_input_sets(
    sample: TargetSample,
    input_sets: list[tuple[Input, ...]],
    search_space: SearchSpace,
    config: SearchConfig,
) -> list[Candidate]:
    finalists = _TargetSearch(sample, input_sets, search_space, config).run_rounds()
    for best, problem in finalists[:1]:
        # The penalty applies to finalists only, and all of them may be periodic.
        if has_partial_cycle(problem, best.form) and best.log_rmse > config.noise_free_log_rmse:
            functions = set(search_space.functions) - PERIODIC_FUNCTIONS
            aperiodic = replace(search_space, functions=functions)
            shorter = replace(config, max_noisy_work=config.max_noisy_work // 2)
            finalists += _TargetSearch(sample, input_sets, aperiodic, shorter).run_rounds()
    tidied = []
    for candidate, problem in finalists:
        with suppress(*UNDEFINED_ERRORS):
            tidied.append(candidate._replace(form=tidy_form(candidate.form, problem.columns)))
    return tidied


class _TargetSearch:
    """One `TableFormSearch` for each parameterization of the inputs, all with the same weights."""

    def __init__(
        self,
        sample: TargetSample,
        input_sets: list[tuple[Input, ...]],
        search_space: SearchSpace,
        config: SearchConfig,
    ) -> None:
        self.sample, self.config = sample, config
        work = WorkCounter(limit=config.max_noisy_work)
        self.search_space = replace(
            search_space,
            work=work,
            is_interrupted=lambda: (
                work.instruction_count > work.limit or search_space.is_interrupted()
            ),
        )
        rows = sample.select_rows(slice(config.first_round.row_count))
        weights = rows.compute_initial_weights()
        self.searches = [
            TableFormSearch(build_problem(inputs, rows, weights, config), self.search_space)
            for inputs in input_sets
        ]

    @property
    def best_search(self) -> TableFormSearch:
        return min(self.searches, key=self._compute_score)

    @property
    def is_finished(self) -> bool:
        return self.best_search.is_solved or self.search_space.is_interrupted()

    def run_rounds(self) -> list[_Finalist]:
        config = self.config
        self._run_first_round()
        best = self.best_search.best
        if best.log_rmse < config.noise_free_log_rmse:
            self.search_space.work.limit = config.max_noise_free_work
        if measure_shifts(best.form, config) < 0 and best.log_rmse > config.noise_free_log_rmse:
            # Far from zero and under noise, the unshifted search only finds approximations.
            self._drop_trailing_searches()
        if not (self.is_finished or self.best_search.is_settled):
            for search in self.searches:
                search.try_skeletons()
                search.sweep_single_argument()
            self._run_expansions(config.main_round)
        self._drop_trailing_searches()
        weighted_form = None
        if not self.is_finished:
            self._reweight_rows(config.last_round.row_count)
            if len(self.sample.observed) <= config.last_round.row_count:
                weighted_form = self.best_search.best.form
            self._run_expansions(config.last_round)
        if self.best_search.best.form != weighted_form:
            self._reweight_rows(config.final_row_count)
        finalists = [
            _Finalist(self._add_shift_length(candidate), search.problem)
            for search in self.searches
            for candidate in search.finalize_candidates(config.finalist_count)
        ]
        row_count = self.best_search.problem.residual_count
        return sorted(finalists, key=lambda each: each.candidate.compute_score(row_count))

    def _run_first_round(self) -> None:
        """Run the first round, and repeat it while reweighting reveals new outliers."""
        known_outliers: set[int] = set()
        for _ in range(1 + self.config.max_robust_restarts):
            for search in self.searches:
                search.try_initial_forms()
                # With one input, the skeletons also provide the rivals of a short form.
                if (
                    len(search.problem.inputs) == 1
                    or search.best.log_rmse > self.config.poor_fit_log_rmse
                ):
                    search.try_skeletons()
            self._run_expansions(self.config.first_round)
            for search in self.searches:
                if not (self.is_finished or self.best_search.is_settled):
                    search.try_rational_functions()
                    search.try_longer_sums()
            if self.is_finished or self.best_search.is_settled:
                return
            outliers = self._reweight_rows(self.config.main_round.row_count)
            if outliers <= known_outliers:
                return
            known_outliers |= outliers

    def _drop_trailing_searches(self) -> None:
        max_score = self._compute_score(self.best_search) + self.config.max_score_gap
        self.searches = [each for each in self.searches if self._compute_score(each) <= max_score]

    def _run_expansions(self, search_round: SearchRound) -> None:
        for search in sorted(self.searches, key=self._compute_score):
            if not (self.is_finished or self.best_search.is_settled):
                search.run_expansions(search_round.max_expansions, search_round.stall_factor)

    def _reweight_rows(self, row_count: int) -> frozenset[int]:
        """Restart each search on the first `row_count` rows; return the outliers' indices."""
        rows = self.sample.select_rows(slice(row_count))
        best = self.best_search
        # The last reweighting is on many rows, and follows rounds that have found the outliers.
        candidates = best.select_best(1)[: 1 if row_count == self.config.final_row_count else None]
        weights, outliers = estimate_row_weights(best.problem.inputs, candidates, rows, self.config)
        for index, previous in enumerate(self.searches):
            problem = build_problem(previous.problem.inputs, rows, weights, self.config)
            self.searches[index] = previous.continue_on(problem)
        return outliers

    def _add_shift_length(self, candidate: Candidate) -> Candidate:
        length = candidate.length + measure_shifts(candidate.form, self.config)
        return candidate._replace(length=length)

    def _compute_score(self, search: TableFormSearch) -> float:
        return self._add_shift_length(search.best).compute_score(search.problem.residual_count)
