"""The formulas that compete for one target: pooled over all rows, or with category constants."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from kan_engine.arrays import Array, IndexArray
from kan_engine.spec.expression import Constant, Expression, count_nodes
from kan_engine.spec.units import Unit
from kan_engine.symbolic.categories import CategoryFitter, Selector
from kan_engine.symbolic.config import DEFAULT_SEARCH_CONFIG as CONFIG
from kan_engine.symbolic.conversion import to_expression
from kan_engine.symbolic.description_length import FITTED_NUMBER_LENGTH, TERM_LENGTH
from kan_engine.symbolic.dimensions import Dimensions
from kan_engine.symbolic.display import evaluate_on_columns
from kan_engine.symbolic.forms import Term, iter_factors, map_terms
from kan_engine.symbolic.problem import Candidate
from kan_engine.symbolic.regression import search_target
from kan_engine.symbolic.rounding import round_constants
from kan_engine.symbolic.search_space import SearchSpace
from kan_engine.symbolic.weighting import TargetSample
from kan_engine.tasks.table.feature_selection import compute_forest_importance
from kan_engine.tasks.table.formula_samples import FormulaSampler

MIN_LEVEL_ROWS = 8
"""The most common level is searched alone if it has this many rows."""
MAX_CATEGORY_ROWS = 2000
SHARED_FORM_COUNT = 4
"""The best forms of each search whose constants are tried by category."""


class FormulaOption(NamedTuple):
    expression: Expression
    length: float
    selectors: tuple[Selector, ...] = ()


@dataclass
class OptionSearch:
    """The search for one target. `sample` has the sampler's inputs, and rows in random order."""

    sampler: FormulaSampler
    sample: TargetSample
    search_space: SearchSpace
    input_units: Mapping[str, Unit]
    target_unit: Unit | None
    seed: int

    def find_options(self) -> list[FormulaOption]:
        """Return the options, with the best first and the mean last."""
        indices = self._select_input_indices()
        names = [self.sampler.number_names[index] for index in indices]
        units = [self.input_units.get(name) for name in names]
        numbers = replace(
            self.sample,
            columns=self.sample.columns[indices],
            dimensions=Dimensions.from_units(units, self.target_unit),
        )
        ranges = self.sampler.input_ranges[indices]
        options: list[FormulaOption] = []
        if len(rows := self._select_reference_rows()) >= MIN_LEVEL_ROWS:
            # A constant that is a simple number for this level may differ for the others.
            config = replace(CONFIG, snaps_constants=False)
            found = search_target(numbers.select_rows(rows), ranges, self.search_space, config)
            options += self._fit_categories(found, names)
        if not any(self.sample.is_fitted_exactly(self._predict(each)) for each in options):
            found = search_target(numbers, ranges, self.search_space)
            pooled = list(self._convert_candidates(found, names))
            options += [*pooled[:1], *self._fit_categories(found, names)]
            options = [*sorted(options, key=self._compute_score), *pooled[1:]]
        else:
            options.sort(key=self._compute_score)
        mean = Constant("c", float(self.sample.observed.mean()))
        return [*options, FormulaOption(mean, TERM_LENGTH + FITTED_NUMBER_LENGTH)]

    def _convert_candidates(
        self, candidates: Sequence[Candidate], names: Sequence[str]
    ) -> Iterator[FormulaOption]:
        for form, _, length in candidates:
            expression = round_constants(to_expression(form, names))
            if count_nodes(expression) <= self.search_space.max_nodes:
                yield FormulaOption(expression, length)

    def _select_reference_rows(self) -> IndexArray:
        """Return the rows of the most common combination of levels, or none without categories."""
        indicators = self.sample.columns[len(self.sampler.number_names) :]
        if not len(indicators):
            return np.empty(0, np.intp)
        _, combinations = np.unique(indicators, axis=1, return_inverse=True)
        return np.flatnonzero(combinations == np.bincount(combinations).argmax())

    def _fit_categories(
        self, candidates: Sequence[Candidate], names: Sequence[str]
    ) -> Iterator[FormulaOption]:
        if not (self.sampler.categories and candidates):
            return
        sample = self.sample.select_rows(slice(MAX_CATEGORY_ROWS))
        fitter = CategoryFitter(sample, self.sampler.input_names, self.sampler.categories)
        shared = [*candidates[:SHARED_FORM_COUNT], *_iter_generalizations(candidates[0])]
        allowed = [each for each in shared if self.search_space.allows_form(each.form)]
        for option in self._convert_candidates(allowed, names):
            if not self.search_space.is_interrupted() and (
                fit := fitter.fit_expression(option.expression)
            ):
                length = option.length + fit.extra_length
                yield FormulaOption(round_constants(fit.expression), length, fit.selectors)

    def _predict(self, option: FormulaOption) -> Array:
        return evaluate_on_columns(option.expression, self.sampler.input_names, self.sample.columns)

    def _compute_score(self, option: FormulaOption) -> float:
        weights = self.sample.compute_initial_weights()
        log_error = self.sample.compute_log_error(self._predict(option), weights, is_robust=True)
        return option.length + min(len(weights), CONFIG.max_selection_sample_size) * log_error

    def _select_input_indices(self) -> list[int]:
        """Return the number columns to search: of too many, those that a forest ranks first."""
        columns = self.sample.columns[: len(self.sampler.number_names)]
        indices = np.flatnonzero(np.ptp(columns, axis=1) > 0)
        if len(indices) > CONFIG.max_inputs:
            table = np.vstack([self.sample.observed, columns[indices]])
            ranks = pd.DataFrame(table[:, : CONFIG.max_selection_sample_size].T).rank().to_numpy()
            importance = compute_forest_importance(ranks[:, 1:], ranks[:, 0], self.seed)
            indices = indices[np.argsort(-importance)]
        return sorted(indices[: CONFIG.max_inputs].tolist()) or [0]


def _iter_generalizations(candidate: Candidate) -> Iterator[Candidate]:
    """Yield the form with an offset and with fitted exponents, which only other levels may need."""
    form, log_rmse, length = candidate
    if all(term.factors for term in form):
        offset_length = TERM_LENGTH + FITTED_NUMBER_LENGTH
        yield Candidate(
            (*form, Term((), 1e-9 * form[0].coefficient)), log_rmse, length + offset_length
        )

    def unfreeze_powers(term: Term) -> Term:
        factors = (f.with_power(f.power, f.free or f.input.is_positive) for f in term.factors)
        return term._replace(factors=tuple(factors))

    if count := sum(f.input.is_positive and not f.free for f in iter_factors(form)):
        unfrozen = map_terms(form, unfreeze_powers)
        yield Candidate(unfrozen, log_rmse, length + count * FITTED_NUMBER_LENGTH)
