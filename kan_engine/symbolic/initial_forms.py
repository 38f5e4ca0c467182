"""Initial candidates that need no starting values: linear regressions on transformed targets."""

import itertools
import math
from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray

from kan_engine.arrays import Array
from kan_engine.stats.covariance import compute_covariance
from kan_engine.symbolic.candidate_library import CandidateLibrary
from kan_engine.symbolic.config import SearchConfig
from kan_engine.symbolic.description_length import FITTED_NUMBER_LENGTH, TERM_LENGTH
from kan_engine.symbolic.forms import Factor, Form, Product, Term, normalize_form
from kan_engine.symbolic.least_squares import Observations
from kan_engine.symbolic.problem import RELATIVE_ERROR_FLOOR, RegressionProblem
from kan_engine.symbolic.product_table import ProductTable
from kan_engine.symbolic.screening import Screen, select_smallest


def propose_power_laws(problem: RegressionProblem) -> Iterator[Form]:
    """Yield products of powers, from a regression of log|target| on the inputs' logarithms."""
    logs, target, _ = take_logarithms(problem)
    if len(target) <= 3 * len(logs) + 1:
        return
    design = np.vstack([np.ones(len(target)), logs, logs**2, logs**3])
    powers = np.linalg.lstsq(design[: len(logs) + 1].T, target)[0][1:]
    yield (build_power_law(problem, powers, free=True),)
    yield (build_power_law(problem, powers.round()),)
    # An input with curvature in log-log space belongs inside a function.
    coefficients = np.linalg.lstsq(design.T, target)[0][1:].reshape(3, -1)
    curvature = (coefficients[1, :, None] * logs**2 + coefficients[2, :, None] * logs**3).std(
        axis=1
    )
    yield (build_power_law(problem, np.where(curvature < 0.12, powers.round(), 0)),)


def propose_exponentials(library: CandidateLibrary) -> Iterator[Form]:
    """Yield products of powers times the exponential of a library product."""
    problem = library.problem
    logs, target, kept = take_logarithms(problem)
    if len(target) <= len(logs) + 3:
        return
    ones = np.ones(len(target))
    design = np.vstack([ones, logs])
    screen = Screen(Observations(logs, target, ones), target, design)
    log_rmses, weights = screen(ones, library.product_table.values.compress(kept, axis=1))
    for k in select_smallest(40 * log_rmses + library.product_table.lengths, 3):
        powers = np.linalg.lstsq(
            design.T, target - weights[k] * library.product_table.values[k, kept]
        )[0][1:]
        exponential = Factor("exp", (library.product_table.build_term(k, float(weights[k])),))
        yield (build_power_law(problem, powers, free=True).multiply_by((exponential,)),)


def take_logarithms(problem: RegressionProblem) -> tuple[Array, Array, NDArray[np.bool_]]:
    """Return log|input| of the inputs that avoid zero, log|target|, and the mask of those rows."""
    kept = problem.target != 0
    rows = [column.column_index for column in filter(problem.avoids_zero, problem.inputs)]
    logs = np.log(np.abs(problem.observations.inputs[rows][:, kept]))
    return logs, np.log(np.abs(problem.target[kept])), kept


def build_power_law(problem: RegressionProblem, powers: Array, free: bool = False) -> Term:
    """`powers` are of the inputs that avoid zero. Those of signed inputs are rounded and fixed."""
    pairs = zip(
        filter(problem.avoids_zero, problem.inputs), powers.clip(-8, 8).tolist(), strict=True
    )
    return Term(
        tuple(
            Factor(
                input=x,
                power=power if x.is_positive else float(round(power)),
                free=free and x.is_positive,
            )
            for x, power in pairs
        )
    )


def propose_sparse_sums(library: CandidateLibrary, table: ProductTable) -> Iterator[Form]:
    """Yield sparse sums that fit the target, or its square, reciprocal or logarithm."""
    problem, config = library.problem, library.problem.config
    yield from _search_subsets(table, problem.observations, config)
    if len(problem.inputs) ** 2 < problem.residual_count:
        yield from _propose_eliminated_sum(
            library.build_monomial_table(problem.inputs), table, problem.observations, config
        )
    if problem.is_pointwise and problem.target.all():
        for outer in dict.fromkeys([(), _find_separable_powers(problem)]):
            if np.ptp(np.sign(problem.target * library.evaluate_product(outer))) == 0:
                yield from _propose_transformed_sums(library, table, outer)


def propose_rational_functions(library: CandidateLibrary) -> Iterator[Form]:
    """Yield the ratios of polynomials that fit the target, or its square or logarithm, exactly.

    `y = P / (1 + Q)` is linear in its coefficients as `y = P - y Q` (Levy's method). With noise
    that regression is biased, and a ratio approximates any curve, so only exact fits count.
    """
    target, observations = library.problem.target, library.problem.observations
    if ratio := _fit_exact_ratio(library, target, observations.weights):
        yield ratio
    elif target.min() > 0:
        for outer, transformed, slopes in (
            (Factor(power=0.5), target**2, 0.5 / target),
            (Factor("exp"), np.log(target), target),
        ):
            if ratio := _fit_exact_ratio(library, transformed, slopes * observations.weights):
                yield (Term((outer.with_terms(ratio),)),)


def _fit_exact_ratio(library: CandidateLibrary, target: Array, weights: Array) -> Form:
    """Return the exact ratio of the lowest degree, or the empty form."""
    problem, config = library.problem, library.problem.config
    observations = Observations(problem.observations.inputs, target * weights, weights)
    for degree in range(1, config.max_rational_degree + 1):
        count = math.comb(len(problem.inputs) + degree, degree)
        if count > min(config.max_rational_monomials, problem.residual_count / 4):
            break
        table = library.build_monomial_table(problem.inputs, degree)
        count, products = len(table.values), table.products
        values = np.vstack([table.values, -target * table.values[1:]])
        combined = ProductTable.from_entries(
            zip([*products, *products[1:]], itertools.repeat(0.0), values)
        )
        columns = observations.apply_operator(values)
        is_exact = partial(_fits_exactly, combined, observations)
        if np.isfinite(columns).all() and is_exact(tuple(range(len(values)))):
            subset = tuple(range(len(values)))
            for index in reversed(subset):
                smaller = tuple(other for other in subset if other != index)
                subset = smaller if smaller and is_exact(smaller) else subset
            terms = _fit_subset(combined, subset, observations)[0]
            numerator = terms[: sum(index < count for index in subset)]
            denominator = Factor(terms=(Term(), *terms[len(numerator) :]), power=-1.0)
            return (Term((Factor(terms=numerator), denominator)),) if numerator else ()
    return ()


def _fits_exactly(table: ProductTable, observations: Observations, subset: tuple[int, ...]) -> bool:
    max_error = 10 * RELATIVE_ERROR_FLOOR * math.sqrt(len(observations.target))
    return _fit_subset(table, subset, observations)[1] < math.log(max_error)


def _find_separable_powers(problem: RegressionProblem) -> Product:
    """Return the powers of the inputs that have no curvature or interaction in log-log space."""
    logs, target, _ = take_logarithms(problem)
    first, second = np.triu_indices(len(logs))
    if not 0 < 2 * (len(first) + len(logs)) < len(target):
        return ()
    design = np.vstack([np.ones(len(target)), logs, logs[first] * logs[second]])
    weights = np.linalg.lstsq(design.T, target)[0]
    powers, magnitudes = (
        weights[1 : len(logs) + 1],
        np.abs(weights * design.std(axis=1))[len(logs) + 1 :],
    )
    curvatures = np.array(
        [np.linalg.norm(magnitudes[(first == k) | (second == k)]) for k in range(len(logs))]
    )
    rounded = (2 * powers).round() / 2
    # Where the signs interact, all curvatures are only noise, and a whole exponent must decide.
    is_whole = (np.abs(powers - powers.round()) < 0.08) & (
        curvatures < 0.1 * np.abs(powers * logs.std(axis=1))
    )
    power_law = build_power_law(
        problem, np.where((curvatures < 0.25 * curvatures.max()) | is_whole, rounded, 0)
    )
    return normalize_form([power_law])[0].factors


def _propose_transformed_sums(
    library: CandidateLibrary, table: ProductTable, outer: Product
) -> Iterator[Form]:
    """Yield sparse sums that fit transforms of `target / outer`."""
    problem, config = library.problem, library.problem.config
    size = np.abs(problem.target / library.evaluate_product(outer))
    size /= np.median(size)
    weights = np.abs(problem.observations.target)
    others = [x for x in problem.inputs if all(x != factor.input for factor in outer)]
    quadratic = library.build_monomial_table(others)
    # Each weight includes the transform's derivative, so residuals stay in the target's units.
    transforms = [(Factor(power=power), size ** (1 / power)) for power in (0.5, -1.0, -0.5)]
    transforms += [(Factor(), size)] * bool(outer) + [(Factor("exp"), np.log(size))]
    for outer_function, target in transforms:
        slope = weights if outer_function.function else weights / target
        observations = Observations(problem.observations.inputs, target * slope, slope)
        if np.isfinite(observations.target).all():
            for terms in (
                *_search_subsets(table, observations, config),
                *_propose_eliminated_sum(quadratic, table, observations, config),
            ):
                yield (Term((*outer, outer_function.with_terms(terms))),)


def _search_subsets(
    table: ProductTable, observations: Observations, config: SearchConfig
) -> Iterator[Form]:
    """Run a beam search over subsets of `table`, and yield the best two of each size."""
    ones, rows = (
        np.ones(table.values.shape[1]),
        min(len(observations.target), config.sum_sample_size),
    )
    # Greedy selection misses terms that partly cancel, as in x - x**2; elimination keeps them.
    elimination_subsets = _eliminate_backward(
        observations.apply_operator(
            table.values[: min(config.elimination_product_count, len(observations.target) // 4)]
        ),
        observations,
    )
    beam: list[tuple[int, ...]] = [()]
    for size in range(1, min(config.max_sum_terms, len(observations.target) // 3) + 1):
        scores = {}
        for chosen in beam:
            screen = Screen(
                observations,
                observations.target,
                observations.apply_operator(table.values[list(chosen)]),
            )
            log_rmses, weights = screen(ones, table.values)
            total = rows * log_rmses + table.lengths + table.lengths[list(chosen)].sum()
            for k in select_smallest(np.where(weights != 0, total, np.inf), config.beam_width):
                if weights[k]:
                    scores[tuple(sorted((*chosen, k)))] = total[k]
        beam = sorted(scores, key=scores.__getitem__)[: config.beam_width]
        yield from (_fit_subset(table, chosen, observations)[0] for chosen in beam[:2])
        shortest = itertools.combinations(
            range(min(config.seed_product_count, len(table.values))), size
        )
        extra = [
            *(shortest if size <= 2 else ()),
            *(s for s in elimination_subsets if len(s) == size),
        ]
        beam = list(dict.fromkeys(beam + extra))


def _propose_eliminated_sum(
    monomials: ProductTable,
    products: ProductTable,
    observations: Observations,
    config: SearchConfig,
) -> Iterator[Form]:
    """Yield the best sum on the backward elimination path from `monomials` and one of `products`.

    That one is the best addition to all monomials, which finds a term that needs several of them.
    """

    def compute_score(fit: tuple[Form, float]) -> float:
        return 2 * config.sum_sample_size * fit[1] + (TERM_LENGTH + FITTED_NUMBER_LENGTH) * len(
            fit[0]
        )

    if 4 * len(monomials.values) <= len(observations.target):
        screen = Screen(
            observations, observations.target, observations.apply_operator(monomials.values)
        )
        log_rmses, weights = screen(np.ones(products.values.shape[1]), products.values)
        best = int(np.argmin(config.sum_sample_size * log_rmses + products.lengths))
        entries = [*zip(monomials.products, monomials.lengths, monomials.values, strict=True)]
        if weights[best] and not observations.operator.size:
            entries.append(
                (products.get_product(best), products.lengths[best], products.values[best])
            )
        table = ProductTable.from_entries(entries)
        subsets = _eliminate_backward(observations.apply_operator(table.values), observations)[
            -2 * config.max_sum_terms :
        ]
        yield min(
            (_fit_subset(table, subset, observations) for subset in subsets), key=compute_score
        )[0]


def _fit_subset(
    table: ProductTable, chosen: tuple[int, ...], observations: Observations
) -> tuple[Form, float]:
    """Return the least-squares sum of the products at the indices `chosen`, and its log error."""
    columns = observations.apply_operator(table.values[list(chosen)])
    norms = np.linalg.norm(columns, axis=1) + 1e-300
    weights = np.linalg.lstsq(columns.T / norms, observations.target)[0] / norms
    log_rmse = float(
        np.log(np.linalg.norm(observations.target - weights @ columns) + RELATIVE_ERROR_FLOOR)
    )
    return tuple(map(table.build_term, chosen, weights.tolist())), log_rmse


def _eliminate_backward(columns: Array, observations: Observations) -> list[tuple[int, ...]]:
    """Return the nested subsets of column indices that backward elimination produces."""
    kept, subsets = list(range(len(columns))), []
    while kept:
        subsets.append(tuple(kept))
        covariance = compute_covariance(columns[kept], 1.0)
        weights = covariance @ (columns[kept] @ observations.target)
        del kept[int(np.argmin(weights**2 / covariance.diagonal()))]
    return subsets
