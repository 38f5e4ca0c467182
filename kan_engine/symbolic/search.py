"""Best-first search over forms: expand a candidate, fit its neighbors, and store the results."""

import itertools
import math
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property

from kan_engine.symbolic import initial_forms
from kan_engine.symbolic.candidate_library import CandidateLibrary
from kan_engine.symbolic.candidate_pool import CandidatePool, get_candidate_key
from kan_engine.symbolic.decomposition import iter_decompositions
from kan_engine.symbolic.forms import (
    Form,
    normalize_form,
    unfreeze_coefficients,
)
from kan_engine.symbolic.moves import propose_larger_forms
from kan_engine.symbolic.neighbors import propose_smaller_forms, unfreeze_powers
from kan_engine.symbolic.problem import UNDEFINED_ERRORS, Candidate, RegressionProblem
from kan_engine.symbolic.pruning import shorten_candidate, simplify_candidate
from kan_engine.symbolic.rewrites import iter_expansions
from kan_engine.symbolic.search_space import SearchSpace
from kan_engine.symbolic.single_index import detect_single_index
from kan_engine.symbolic.skeleton_fit import propose_skeleton_forms
from kan_engine.symbolic.sweep import enumerate_forms

POWER_LAW_LENGTH = 6.0
"""Of a typical product of powers, without its inputs."""


class FormSearch(CandidatePool):
    """The steps that add candidates to a pool."""

    def __init__(self, problem: RegressionProblem, search_space: SearchSpace) -> None:
        super().__init__(problem, search_space)
        self._base_length = (
            POWER_LAW_LENGTH + len(problem.inputs) * problem.description_length.input_length
        )
        self._expanded: set[int] = set()
        self._minimized_forms: set[Form] = set()
        self._decomposition_keys: set[tuple[bytes, ...]] = set()

    @cached_property
    def library(self) -> CandidateLibrary:
        return CandidateLibrary(self.problem, self.search_space)

    @property
    def is_solved(self) -> bool:
        best = self.best
        return (
            self.problem.is_exact(best)
            and best.length < self._base_length + self.config.max_solved_extra_length
        )

    @property
    def is_settled(self) -> bool:
        """Whether further expansions are of no use."""
        return self.is_solved

    def try_initial_forms(self) -> None:
        """Fit the initial forms, cheapest first."""
        for step in (self._try_power_laws, self._try_sums):
            if not (self.is_settled or self.search_space.is_interrupted()):
                with suppress(*UNDEFINED_ERRORS):
                    step()

    def try_skeletons(self) -> None:
        """Fit the skeletons to each one-argument part of the best form."""
        with suppress(*UNDEFINED_ERRORS):
            decompositions = iter_decompositions(self.library, self.best.form)
            for parts in itertools.islice(decompositions, self.config.max_decompositions):
                if self.is_solved or self.search_space.is_interrupted():
                    return
                key = tuple(self.problem.compile_form(f).structure_key if f else b"" for f in parts)
                if key not in self._decomposition_keys or len(parts.argument) > 1:
                    self._decomposition_keys.add(key)
                    self.search_space.work.instruction_count += self.config.skeleton_work
                    forms = propose_skeleton_forms(self.problem, self.search_space, parts)
                    self.add_forms(forms, self.problem.residual_count)

    def sweep_single_argument(self) -> None:
        """If a long form nearly fits noise-free data by one argument, enumerate its short forms."""
        best, config = self.best, self.config
        is_long = best.length > self._base_length + config.short_extra_length
        if self.is_solved or not is_long or best.log_rmse > config.noise_free_log_rmse:
            return
        with suppress(*UNDEFINED_ERRORS):
            if index_model := detect_single_index(self.problem, best.form):
                self.add_forms(enumerate_forms(self.library, *index_model))

    def run_expansions(self, max_expansions: int, stall_factor: float = 1.0) -> None:
        """Expand candidates until the best score stalls. `stall_factor` scales the stall limit."""
        best_score, stall_count, residual_count = math.inf, 0, self.problem.residual_count
        limits = itertools.cycle(self.config.extra_length_limits)
        for extra_length in itertools.islice(limits, max_expansions):
            best = self._minimize_best()
            if best.compute_score(residual_count) < best_score - 1:
                best_score, stall_count = best.compute_score(residual_count), 0
            if (
                self.is_settled
                or self.search_space.is_interrupted()
                or stall_count > stall_factor * self._get_stall_limit(best)
            ):
                break
            if parent := self._select_parent(best, extra_length):
                sample_size = (
                    residual_count
                    if parent.log_rmse > self.config.poor_fit_log_rmse and parent is best
                    else self.config.default_sample_size
                )
                self._expand_candidate(
                    parent,
                    residual_count
                    if extra_length == math.inf
                    else min(sample_size, residual_count),
                )
                stall_count += 1
        self._minimize_best()

    def refit_candidates(self, candidates: Iterable[Candidate]) -> None:
        """Refit candidates that were found on other rows or with other weights."""
        for candidate in candidates:
            if fit := self.problem.fit_form(candidate.form):
                self._store_candidate(fit)
        if not self.is_solved:
            self._store_and_prune(
                self.select_best(2)[: self.config.pruned_per_batch], self.problem.residual_count
            )

    def _try_power_laws(self) -> None:
        if not self.problem.is_pointwise:
            return
        power_laws = [
            self.problem.fit_form(normalize_form(power_law))
            for power_law in initial_forms.propose_power_laws(self.problem)
        ]
        self._store_and_prune(list(filter(None, power_laws)), self.config.default_sample_size)
        if not self.is_settled:
            self.add_forms(initial_forms.propose_exponentials(self.library))
        # A target that changes sign fits no power law, but may be one move from one.
        for power_law in filter(None, power_laws[1:]):
            if not self.is_settled and get_candidate_key(power_law) not in self._expanded:
                self._expand_candidate(power_law, self.config.default_sample_size)

    def _try_sums(self) -> None:
        table = self.library.product_table.take_first(self.config.sum_product_count)
        self.add_forms(
            initial_forms.propose_sparse_sums(self.library, table),
            prune_count=2 * self.config.pruned_per_batch,
        )

    def _minimize_best(self) -> Candidate:
        """Return the best candidate, after removing the redundant elements of an exact one."""
        while self.problem.is_exact(best := self.best) and best.form not in self._minimized_forms:
            self._minimized_forms.add(best.form)
            with suppress(*UNDEFINED_ERRORS):
                forms = [
                    *propose_smaller_forms(self.problem, best.form),
                    *iter_expansions(best.form),
                ]
                fits = (
                    self.problem.fit_form(unfreeze_coefficients(normalize_form(form)))
                    for form in forms
                )
                for fit in filter(None, fits):
                    if self.problem.is_exact(fit):
                        *_, simplest = (
                            fit,
                            *simplify_candidate(self.problem, fit, self.config.default_sample_size),
                        )
                        self._store_candidate(shorten_candidate(self.problem, simplest))
        return best

    def _get_stall_limit(self, best: Candidate) -> float:
        """Return the number of expansions without improvement after which the search stops."""
        if self.problem.is_exact(best):
            return (best.length / 14) ** 2
        is_poor_fit = self.problem.is_pointwise and best.log_rmse > self.config.poor_fit_log_rmse
        return max((best.length / 9) ** 2, 16 if is_poor_fit else 3)

    def _select_parent(self, best: Candidate, extra_length: float) -> Candidate | None:
        is_exact = self.problem.is_exact(best)
        # Under high noise, a weak term is significant only at the full sample size.
        if (
            best.log_rmse > self.config.poor_fit_log_rmse
            and not is_exact
            and get_candidate_key(best) not in self._expanded
        ):
            return best
        max_length = min(
            self._base_length + extra_length,
            best.length + (-4 if is_exact else self.config.max_parent_extra_length),
        )
        sample_size = (
            self.problem.residual_count
            if extra_length == math.inf
            else min(self.problem.residual_count, self.config.default_sample_size)
        )
        unexpanded = (found for key, found in self._candidates.items() if key not in self._expanded)
        eligible = (found for found in unexpanded if found.length <= max_length)
        return min(eligible, key=lambda found: found.compute_score(sample_size), default=None)

    def _expand_candidate(self, parent: Candidate, sample_size: float) -> None:
        self._expanded.add(get_candidate_key(parent))
        problem, form = self.problem, unfreeze_coefficients(parent.form)
        with suppress(*UNDEFINED_ERRORS):
            larger_forms = propose_larger_forms(problem.linearize(form), self.library, sample_size)
            self.add_forms(
                itertools.chain(larger_forms, propose_smaller_forms(problem, form)), sample_size
            )
            if self.is_solved or not (
                unfrozen := problem.fit_form(unfreeze_powers(problem, parent.form))
            ):
                return
            self._store_and_prune([unfrozen], sample_size)
            if (
                unfrozen.log_rmse < parent.log_rmse - self.config.min_unfreezing_gain
                and not self.is_solved
            ):
                self.add_forms(
                    propose_larger_forms(
                        problem.linearize(unfreeze_coefficients(unfrozen.form)),
                        self.library,
                        sample_size,
                    ),
                    sample_size,
                )
