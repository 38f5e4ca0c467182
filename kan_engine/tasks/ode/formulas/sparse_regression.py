"""Propose systems by a sparse regression of all rates at once, linearized at a fitted system.

A column is the response of the whitened path to one product in one stoichiometry. So the regression
predicts the likelihood of a simulation, and each state's measurements inform the other rates.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from itertools import zip_longest

import numpy as np

from kan_engine.arrays import Array
from kan_engine.kernels.tape import compile_tape
from kan_engine.spec.expression import Constant, Expression, Number, collect_constants, map_leaves
from kan_engine.symbolic.conversion import to_expression
from kan_engine.symbolic.forms import Factor, Product, Term
from kan_engine.symbolic.search_space import SearchSpace
from kan_engine.tasks.ode.formulas.config import FORMULA_CONFIG as CONFIG
from kan_engine.tasks.ode.formulas.flux_library import list_products
from kan_engine.tasks.ode.formulas.fluxes import Flux, Fluxes, Stoichiometry, normalize_fluxes
from kan_engine.tasks.ode.formulas.rate_forms import RateForms
from kan_engine.tasks.ode.formulas.subset_search import (
    Subset,
    SubsetProblem,
    eliminate_columns,
    search_subsets,
)
from kan_engine.tasks.ode.formulas.systems import System, SystemScorer


class SparseRegression:
    """`products` is empty where the system is too large for the regression, or is a field."""

    def __init__(self, forms: RateForms, search_space: SearchSpace) -> None:
        self._forms, space = forms, forms.space
        state_count, sample_count = (
            len(forms.given_rates) + space.rate_count,
            forms.columns.shape[1],
        )
        is_practical = not forms.has_source_term and 0 < state_count <= CONFIG.max_regression_states
        with_transfers = space.rate_count <= CONFIG.max_transfer_states
        self._stoichiometries = (
            space.list_stoichiometries(with_transfers=with_transfers) if is_practical else []
        )
        count = min(
            CONFIG.max_library_products,
            CONFIG.max_regression_columns // max(len(self._stoichiometries), 1),
            CONFIG.max_regression_elements // (state_count**2 * sample_count),
        )
        self.products = list_products(forms, search_space, count) if self._stoichiometries else []
        self._build_expression = cache(self._build_product_expression)
        self._measure_column = cache(self._compute_column_length)
        self._measure_term = cache(lambda p: space.description_length.measure_form((Term(p),)))

    def propose_systems(
        self,
        scorer: SystemScorer,
        current: System,
        extra_products: Iterable[Product] = (),
        fixed: Sequence[Flux] = (),
    ) -> list[Fluxes]:
        """Return the systems with the best predicted scores, best first. All have `fixed`."""
        if not self.products or current.fit is None:
            return []
        own_products = [flux.term.factors for flux in current.fluxes]
        products = list(dict.fromkeys([*own_products, *self.products, *extra_products]))
        own_stoichiometries = (flux.stoichiometry for flux in current.fluxes)
        stoichiometries = list(dict.fromkeys([*self._stoichiometries, *own_stoichiometries]))
        start = [
            stoichiometries.index(flux.stoichiometry) * len(products)
            + products.index(flux.term.factors)
            for flux in current.fluxes
        ]
        excluded = [
            column for column, flux in zip(start, current.fluxes, strict=True) if flux in fixed
        ]
        current = current._replace(fluxes=tuple(f for f in current.fluxes if f not in fixed))
        if (regression := self._build_regression(scorer, current, products)) is None:
            return []
        problem, scales = self._build_problem(scorer, *regression, products, stoichiometries)

        problem.lengths[excluded] = np.inf
        start = [column for column in start if column not in excluded]

        def to_fluxes(subset: Subset) -> Fluxes:
            coefficients = (problem.solve_coefficients(subset) * scales[list(subset)]).tolist()
            indices = (divmod(column, len(products)) for column in subset)
            selected = (
                Flux(Term(products[position], coefficient), stoichiometries[index])
                for (index, position), coefficient in zip(indices, coefficients, strict=True)
            )
            return normalize_fluxes([*fixed, *selected])

        degrees = np.array([get_degree(each) for each in products])
        subsets = _select_subsets(problem, tuple(sorted(start)), degrees, stoichiometries)
        return [*map(to_fluxes, subsets)]

    def propose_fast_relaxation(
        self, scorer: SystemScorer, current: System, position: int
    ) -> list[Fluxes]:
        """Return systems in which one state decays to a quasi-steady value within an interval.

        Such a rate is a small difference of large terms. Its regression is biased toward other
        forms, unless the decay is fixed and is part of the linearization.
        """
        forms, data = self._forms, scorer.fitter.data
        state = Factor(input=forms.inputs[forms.variables[forms.state_indices[position]]])
        decay = Term((state,), -CONFIG.relaxation_rate / float(np.median(data.durations)))
        fluxes = forms.space.replace_rate(current.fluxes, position, ())
        fluxes = forms.space.replace_rate(fluxes, position, (decay,))
        named = forms.name_fitted_system(fluxes, current.constants)
        start = current._replace(
            fluxes=fluxes, named=named, constants=collect_constants(named.rates)
        )
        fixed = [flux for flux in fluxes if flux.term == decay]
        return self.propose_systems(scorer, start, fixed=fixed) if fixed else []

    def _build_regression(
        self, scorer: SystemScorer, current: System, products: list[Product]
    ) -> tuple[Array, Array, float] | None:
        """Return the columns (residuals, rates, products), the target, and the least RMSE."""
        forms = self._forms
        terms = compile_tape([*map(self._build_expression, products)], forms.variables)
        if (linearization := scorer.linearize_terms(current, terms)) is None:
            return None
        residuals, columns, min_rmse = linearization
        names = list(current.constants)
        given = columns[:, [names.index(name) for name in forms.given_names]]
        columns = columns[:, len(names) :].reshape(len(residuals), -1, len(products))
        columns = columns[:, forms.state_indices]
        columns[:, :, ~(np.abs(columns).max(axis=(0, 1)) < 1e140)] = 0.0
        target = residuals + sum(
            term.coefficient * (columns[:, :, products.index(term.factors)] @ stoichiometry)
            for term, stoichiometry in current.fluxes
        )
        if given.size:  # The given rates' constants are fitted in every system.
            basis = np.linalg.qr(given)[0]
            target = target - basis @ (target @ basis)
            columns -= np.tensordot(basis, np.tensordot(basis.T, columns, 1), 1)
        return (columns, target, min_rmse) if target.any() else None

    def _build_problem(
        self,
        scorer: SystemScorer,
        columns: Array,
        target: Array,
        min_rmse: float,
        products: list[Product],
        stoichiometries: list[Stoichiometry],
    ) -> tuple[SubsetProblem, Array]:
        """Also return the factors from its coefficients to the user's units."""
        space, matrix = self._forms.space, np.array(stoichiometries)
        flat, target_norm = columns.reshape(len(target), -1), np.linalg.norm(target)
        gram = matrix @ (flat.T @ flat).reshape(space.rate_count, -1)
        gram = matrix @ gram.reshape(-1, space.rate_count, len(products))
        gram = gram.reshape(len(gram), -1)
        norms = np.sqrt(np.abs(gram.diagonal()))
        units = np.where(norms > 1e-140, 1 / norms, 0.0)
        correlations = (matrix @ np.tensordot(target, columns, 1)).ravel() * units / target_norm
        lengths = np.array([self._measure_column(p, s) for s in stoichiometries for p in products])
        problem = SubsetProblem(
            gram * units * units[:, None],
            correlations,
            lengths,
            scorer.sample_size,
            min_sse=len(target) * (min_rmse / target_norm) ** 2,
            max_size=min(CONFIG.max_terms_per_rate * space.rate_count, len(target) // 3),
        )
        return problem, units * target_norm

    def _compute_column_length(self, factors: Product, stoichiometry: Stoichiometry) -> float:
        """Return the length of a flux with the more plausible sign."""
        space = self._forms.space
        signed = (Flux(Term(factors, sign), stoichiometry) for sign in (1.0, -1.0))
        length = self._measure_term(factors) + space.measure_stoichiometry(stoichiometry)
        return length + min(map(space.measure_implausibility, signed))

    def _build_product_expression(self, factors: Product) -> Expression:
        expression = to_expression((Term(factors, 1.0, free=False),), self._forms.variables)
        return map_leaves(expression, lambda n: Number(n.value) if isinstance(n, Constant) else n)


def get_degree(factors: Product) -> float:
    """Return a monomial's degree, or infinity for any other product."""
    return sum(np.inf if f.terms or f.power % 1 or f.power < 0 else f.power for f in factors)


def _select_subsets(
    problem: SubsetProblem,
    current: Subset,
    degrees: Array,
    stoichiometries: list[Stoichiometry],
) -> list[Subset]:
    """Return the best polynomials and the best general subsets, interleaved."""
    is_polynomial = np.tile(degrees < np.inf, len(stoichiometries))
    polynomial_lengths = np.where(is_polynomial, problem.lengths, np.inf)
    dense_starts = _list_dense_starts(problem, degrees, stoichiometries)
    polynomials = _rank_subsets(problem._replace(lengths=polynomial_lengths), dense_starts)
    general = _rank_subsets(problem, [current, *polynomials[:1]])
    subsets = dict.fromkeys(each for pair in zip_longest(polynomials, general) for each in pair)
    return [subset for subset in subsets if subset is not None]


def _rank_subsets(problem: SubsetProblem, starts: Sequence[Subset]) -> list[Subset]:
    scores: dict[Subset, float] = {}
    for subset in dict.fromkeys(starts):
        with suppress(np.linalg.LinAlgError):
            scores |= search_subsets(problem, subset, CONFIG.subset_expansions)
    limit = min(scores.values(), default=0.0) + CONFIG.rival_margin
    ranked = sorted((each for each in scores if scores[each] < limit), key=scores.__getitem__)
    return ranked[: CONFIG.max_proposals]


def _list_dense_starts(
    problem: SubsetProblem, degrees: Array, stoichiometries: list[Stoichiometry]
) -> list[Subset]:
    """Return what backward elimination leaves of the polynomials of each degree."""
    independent: list[int] = []
    for index in range(len(stoichiometries)):
        rows = [stoichiometries[each] for each in (*independent, index)]
        if len(rows) <= len(rows[0]) and np.linalg.matrix_rank(rows) == len(rows):
            independent.append(index)
    starts: list[Subset] = []
    for degree in CONFIG.dense_degrees:
        monomials = np.flatnonzero(degrees <= degree)
        subset = np.add.outer(np.array(independent) * len(degrees), monomials).ravel()
        subset = subset[(problem.gram.diagonal()[subset] > 0) & (problem.lengths[subset] < np.inf)]
        if len(subset) <= CONFIG.max_dense_columns:
            with suppress(np.linalg.LinAlgError):
                starts.append(eliminate_columns(problem, tuple(subset.tolist())))
    return starts or [()]
