"""The fitted candidates of one problem: fit new forms, simplify the best, and store them."""

import itertools
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress

from kan_engine.symbolic.degeneracy import is_degenerate
from kan_engine.symbolic.description_length import (
    FITTED_NUMBER_LENGTH,
    POWER_LAW_DISCOUNT,
    count_discounted_powers,
)
from kan_engine.symbolic.forms import (
    Form,
    Term,
    iter_factors,
    iter_terms,
    normalize_form,
    unfreeze_coefficients,
)
from kan_engine.symbolic.problem import UNDEFINED_ERRORS, Candidate, RegressionProblem
from kan_engine.symbolic.pruning import shorten_candidate, simplify_candidate
from kan_engine.symbolic.search_space import SearchSpace


class CandidatePool:
    """Candidates with the same error count as one function, of which the shortest form is kept."""

    def __init__(self, problem: RegressionProblem, search_space: SearchSpace) -> None:
        self.problem, self.search_space, self.config = problem, search_space, problem.config
        self._candidates: dict[int, Candidate] = {}
        self._rewritten: set[int] = set()
        self._attempt_counts: Counter[bytes] = Counter()
        self.add_forms([(Term(),)])

    @property
    def best(self) -> Candidate:
        return min(
            self._candidates.values(),
            key=lambda found: found.compute_score(self.problem.residual_count),
        )

    def add_forms(
        self,
        forms: Iterable[Form],
        sample_size: float | None = None,
        prune_count: int | None = None,
    ) -> None:
        """Fit and store `forms`, and simplify the best `prune_count` of them."""
        fits = [fit for form in forms if (fit := self._fit_new_form(form))]
        self._store_and_prune(fits, sample_size or self.config.default_sample_size, prune_count)

    def select_best(self, count: int) -> list[Candidate]:
        """Return the best `count` at each effective sample size, and the Pareto front."""
        found = sorted(self._candidates.values(), key=lambda found: found.length)
        chosen = [
            top_candidate
            for sample_size in {
                min(size, self.problem.residual_count)
                for size in self.config.effective_sample_sizes
            }
            for top_candidate in sorted(found, key=lambda found: found.compute_score(sample_size))[
                :count
            ]
        ]
        lowest = itertools.accumulate((candidate.log_rmse for candidate in found), min)
        chosen += [c for c, low in zip(found, lowest, strict=True) if c.log_rmse == low]
        return sorted(
            set(chosen), key=lambda found: (found.compute_score(self.problem.residual_count), found)
        )

    def _fit_new_form(self, form: Form) -> Candidate | None:
        with suppress(*UNDEFINED_ERRORS):
            if form := unfreeze_coefficients(normalize_form(form)):
                compiled = self.problem.compile_form(form)
                structure = compiled.structure_key
                self._attempt_counts[structure] += 1
                is_nested = any(factor.terms for factor in iter_factors(form))
                if self._attempt_counts[structure] <= (
                    self.config.max_fit_attempts if is_nested else 1
                ):
                    self.search_space.work.add_fit(
                        len(compiled.tape.instructions), self.problem.residual_count
                    )
                    return self.problem.fit_compiled_form(compiled)
        return None

    def _store_and_prune(
        self, fits: list[Candidate], sample_size: float, prune_count: int | None = None
    ) -> None:
        def compute_rounded_score(fit: Candidate) -> float:
            """Return the score that rounding the free exponents at no loss would give."""
            free = [factor for factor in iter_factors(fit.form) if factor.free]
            terms = (term for _, term in iter_terms(fit.form))
            discounted_count = sum(count_discounted_powers(term.factors) for term in terms)
            near_zero_count = sum(abs(factor.power) < 0.25 for factor in free)
            return (
                fit.compute_score(sample_size)
                - FITTED_NUMBER_LENGTH * len(free)
                + POWER_LAW_DISCOUNT * discounted_count
                - self.problem.description_length.input_length * near_zero_count
            )

        shortest = {
            get_candidate_key(fit): fit for fit in sorted(fits, key=lambda fit: -fit.length)
        }
        ranked = sorted(shortest.values(), key=compute_rounded_score)
        for fit in ranked:
            self._store_candidate(fit)
        for fit in ranked[: prune_count or self.config.pruned_per_batch]:
            with suppress(*UNDEFINED_ERRORS):
                for simplified in simplify_candidate(self.problem, fit, sample_size):
                    is_new = self._is_new(simplified)
                    self._store_candidate(
                        shorten_candidate(self.problem, simplified) if is_new else simplified
                    )

    def _is_new(self, candidate: Candidate) -> bool:
        """Return whether `candidate` is new, and close enough to the Pareto front to rewrite."""
        known = self._candidates.get(key := get_candidate_key(candidate))
        if key in self._rewritten and known and known.length <= candidate.length:
            return False
        self._rewritten.add(key)
        better = (c for c in self._candidates.values() if c.log_rmse < candidate.log_rmse - 0.3)
        return all(found.length > 0.75 * candidate.length for found in better)

    def _store_candidate(self, candidate: Candidate) -> None:
        if candidate.length <= self.search_space.max_length and self.search_space.allows_form(
            candidate.form
        ):
            key = get_candidate_key(candidate)
            is_shorter = (
                key not in self._candidates or candidate.length < self._candidates[key].length
            )
            if is_shorter and not is_degenerate(self.problem, candidate.form):
                self._candidates[key] = candidate


def get_candidate_key(candidate: Candidate) -> int:
    """Return a key that identifies candidates with the same error as one function."""
    return round(candidate.log_rmse * 2e4)
