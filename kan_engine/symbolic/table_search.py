"""The search on a table, whose targets are independent measurements at its rows."""

import copy
from contextlib import suppress

from kan_engine.symbolic import initial_forms
from kan_engine.symbolic.candidate_library import MAX_EXHAUSTIVE_INPUTS
from kan_engine.symbolic.degeneracy import compute_penalty
from kan_engine.symbolic.forms import (
    Form,
    collect_inputs,
    unfreeze_coefficients,
)
from kan_engine.symbolic.moves import has_significant_move
from kan_engine.symbolic.problem import UNDEFINED_ERRORS, Candidate, RegressionProblem
from kan_engine.symbolic.product_table import enumerate_products
from kan_engine.symbolic.pruning import snap_constants
from kan_engine.symbolic.search import POWER_LAW_LENGTH, FormSearch
from kan_engine.symbolic.search_space import SearchSpace


class TableFormSearch(FormSearch):
    """Stops when only noise is left, and has the steps that need pointwise observations."""

    def __init__(self, problem: RegressionProblem, search_space: SearchSpace) -> None:
        super().__init__(problem, search_space)
        self._has_structure: dict[Form, bool] = {}
        self._expansion_count = 0

    @property
    def is_settled(self) -> bool:
        """Whether the search is solved, or its best form is short and leaves only noise."""
        if self.is_solved:
            return True
        form, log_rmse, length = self.best
        input_length = len(collect_inputs(form)) * self.problem.description_length.input_length
        is_short = length < POWER_LAW_LENGTH + input_length + self.config.short_extra_length
        if not (
            is_short and self.config.noise_free_log_rmse < log_rmse < self.config.poor_fit_log_rmse
        ):
            return False
        if form not in self._has_structure:
            linearization = self.problem.linearize(unfreeze_coefficients(form))
            self._has_structure[form] = has_significant_move(linearization, self.library)
        return not self._has_structure[form]

    def try_rational_functions(self) -> None:
        """Fit an exact ratio of polynomials. Expansions come first, as they find shorter forms."""
        if not self.is_solved:
            with suppress(*UNDEFINED_ERRORS):
                self.add_forms(initial_forms.propose_rational_functions(self.library))

    def try_longer_sums(self) -> None:
        """If the best form is long, select sparse sums again from many more products."""
        is_long = self.best.length > self._base_length + self.config.max_solved_extra_length
        if is_long and len(self.problem.inputs) > MAX_EXHAUSTIVE_INPUTS:
            with suppress(*UNDEFINED_ERRORS):
                table = enumerate_products(
                    self.library.atom_table, self.config.long_sum_product_count
                )
                self.add_forms(initial_forms.propose_sparse_sums(self.library, table))

    def continue_on(self, problem: RegressionProblem) -> "TableFormSearch":
        """Return a search of the same inputs with other weights or rows, from the best here."""
        search = TableFormSearch(problem, self.search_space)
        search.refit_candidates(
            self.select_best(1 if self.is_solved else self.config.carried_candidate_count)
        )
        if problem.residual_count == self.problem.residual_count and "library" in vars(self):
            search.library = copy.copy(self.library)
            search.library.problem = problem
        return search

    def finalize_candidates(self, count: int) -> list[Candidate]:
        """Return the best candidates with snapped constants and penalties, best first."""
        finalists = {}
        for candidate in self.select_best(count):
            with suppress(*UNDEFINED_ERRORS):
                snapped = (
                    snap_constants(self.problem, candidate)
                    if self.config.snaps_constants
                    else candidate
                )
                penalty = compute_penalty(self.problem, snapped.form)
                snapped = snapped._replace(length=snapped.length + penalty)
                finalists[self.problem.compile_form(snapped.form).structure_key] = snapped
        return sorted(
            finalists.values(), key=lambda found: found.compute_score(self.problem.residual_count)
        )

    def _expand_candidate(self, parent: Candidate, sample_size: float) -> None:
        super()._expand_candidate(parent, sample_size)
        self._expansion_count += 1
        if self._expansion_count % self.config.skeleton_interval == 0:
            self.try_skeletons()
