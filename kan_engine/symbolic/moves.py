"""Expansion moves: larger forms, ranked by the score that the linearization predicts."""

import math
from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from kan_engine.arrays import Array
from kan_engine.symbolic.candidate_library import (
    BIN_COUNT,
    MAX_EXHAUSTIVE_INPUTS,
    CandidateLibrary,
)
from kan_engine.symbolic.description_length import (
    REPEAT_DISCOUNT,
)
from kan_engine.symbolic.edge_templates import EdgeCandidates
from kan_engine.symbolic.forms import (
    Factor,
    Form,
    Term,
    iter_terms,
)
from kan_engine.symbolic.problem import FormLinearization
from kan_engine.symbolic.product_table import ProductTable
from kan_engine.symbolic.screening import compute_binned_fit_gains, select_smallest
from kan_engine.symbolic.sites import (
    InsertionSite,
    iter_existing_arguments,
    iter_restart_sites,
    iter_single_edge_sites,
    iter_sites,
    make_argument,
)

_get_score = attrgetter("score")


class Move(NamedTuple):
    score: float
    site: InsertionSite
    term: Term
    values: Array
    """The new term's value at each row."""


class EdgeMove(NamedTuple):
    score: float
    site: InsertionSite
    edges: EdgeCandidates
    edge_index: int
    weight: float

    def build_form(self) -> Form:
        return self.site.insert_term(self.edges.build_term(self.edge_index, self.weight))


def propose_larger_forms(
    linearization: FormLinearization, library: CandidateLibrary, sample_size: float
) -> Iterator[Form]:
    """Yield the larger forms with the best predicted scores at `sample_size`."""
    config = library.problem.config
    sites, existing = (
        list(iter_sites(linearization)),
        _collect_existing_products(linearization.compiled.form, library),
    )
    short_table = library.product_table.take_first(config.short_product_count)
    pairs = (
        (s, table)
        for s in sites
        for table in (library.product_table if s.uses_full_library else short_table, *existing)
    )
    moves = sorted(
        (m for site, table in pairs for m in _rank_product_moves(site, table, sample_size)),
        key=_get_score,
    )
    for _, site, new_term, values in moves[: config.product_moves]:
        yield site.insert_term(new_term)
        if site.propose_variants and new_term.factors:
            yield from site.propose_variants(new_term, values)
    if not library.templates:
        return
    site_arguments = [
        (move.site, make_argument(move.term.factors)) for move in moves if move.term.factors
    ]
    site_arguments = site_arguments[:3] + _rank_arguments(sites, library, sample_size)
    if len(inputs := linearization.problem.inputs) <= MAX_EXHAUSTIVE_INPUTS:
        site_arguments += [(sites[0], make_argument((Factor(input=column),))) for column in inputs]
    sample_size = max(
        sample_size, min(config.edge_sample_size, linearization.problem.residual_count)
    )
    yield from _propose_edge_forms(
        [*site_arguments, *iter_existing_arguments(linearization)],
        library,
        sample_size,
        config.edge_moves,
    )
    for iter_fresh_sites in (iter_restart_sites, iter_single_edge_sites):
        yield from _propose_edge_forms(
            list(iter_fresh_sites(linearization)), library, sample_size, config.restart_moves
        )


def has_significant_move(linearization: FormLinearization, library: CandidateLibrary) -> bool:
    """Return whether adding or multiplying by a product or an edge should lower the score."""
    problem, sample_size = linearization.problem, linearization.problem.residual_count
    sites = [site for site in iter_sites(linearization) if site.uses_full_library]
    max_score = 0.5 * sample_size * math.log(sites[0].screen.sse / sample_size + 1e-300)
    moves = (m for s in sites for m in _rank_product_moves(s, library.product_table, sample_size))
    if any(move.score < max_score for move in moves):
        return True
    # An oscillation or a narrow peak is orthogonal to every smooth product.
    arguments = [argument for _, argument in _rank_arguments(sites, library, sample_size)[:1]]
    if len(problem.inputs) <= MAX_EXHAUSTIVE_INPUTS:
        arguments += [make_argument((Factor(input=column),)) for column in problem.inputs]
    return any(
        move.score < max_score
        for argument in (dict.fromkeys(arguments) if library.templates else ())
        for site in sites
        for move in rank_edge_moves(site, library.get_edge_candidates(argument), sample_size, 1)
    )


def _rank_product_moves(
    site: InsertionSite, table: ProductTable, sample_size: float
) -> Iterator[Move]:
    log_rmses, weights = site.screen(site.multiplier, table.values)
    scores = np.where(weights != 0, sample_size * log_rmses + table.lengths + site.length, np.inf)
    for k in select_smallest(scores, 3):
        if weight := float(weights[k]):
            yield Move(
                scores[k], site, table.build_term(k, weight), weight * table.values[k].astype(float)
            )


def _collect_existing_products(form: Form, library: CandidateLibrary) -> list[ProductTable]:
    """Return the products that occur in `form`, with the discounted length of a repetition."""
    term_products = (
        tuple(f.with_power(f.power) for f in term.factors) for _, term in iter_terms(form)
    )
    products = [product for product in dict.fromkeys(term_products) if len(product) > 1]
    products += [tuple(f.with_power(f.power * n) for f in p) for p in products for n in (-1, 2)]
    entries = [
        (
            p,
            REPEAT_DISCOUNT * library.problem.description_length.measure_product(p),
            library.evaluate_product(p),
        )
        for p in products
    ]
    usable = [entry for entry in entries if np.abs(entry[2]).max() < 1e100]
    return [ProductTable.from_entries(usable)] if usable else []


def _rank_arguments(
    sites: list[InsertionSite], library: CandidateLibrary, sample_size: float
) -> list[tuple[InsertionSite, Form]]:
    """Return the sites and arguments at which a step function reduces the SSE most.

    With too few rows for the step functions, return the shortest products.
    """
    problem = library.problem
    ranked = []
    for site_index, site in enumerate(sites):
        if not site.uses_full_library:
            continue
        scores = library.product_table.lengths[1:] + site_index
        if problem.is_pointwise and problem.residual_count > 3 * BIN_COUNT:
            multiplier, screen = site.multiplier * problem.observations.weights, site.screen
            explained = compute_binned_fit_gains(
                library.bin_indices[1:], BIN_COUNT, multiplier, screen.residual
            )
            remaining_sse = np.fmax(screen.sse - explained, 1e-8 * screen.sse)
            scores = (
                0.5 * max(sample_size, 100) * np.log(remaining_sse + 1e-300)
                + library.product_table.lengths[1:]
            )
        ranked += [(scores[k], site_index, k + 1) for k in select_smallest(scores, 3)]
    return [
        (sites[site_index], (library.product_table.build_term(k),))
        for _, site_index, k in sorted(ranked)[: problem.config.ranked_argument_count]
    ]


def _propose_edge_forms(
    site_arguments: list[tuple[InsertionSite, Form]],
    library: CandidateLibrary,
    sample_size: float,
    count: int,
) -> Iterator[Form]:
    moves: list[EdgeMove] = []
    pairs = {(id(site), argument): site for site, argument in site_arguments}
    for (_, argument), site in pairs.items():
        edges = library.get_edge_candidates(argument)
        for each in filter(None, (site, site.product_site)):
            moves += rank_edge_moves(each, edges, sample_size, max(count // len(pairs), 3))
    for move in sorted(moves, key=_get_score)[:count]:
        yield move.build_form()


def rank_edge_moves(
    site: InsertionSite,
    edges: EdgeCandidates,
    sample_size: float,
    count: int,
) -> Iterator[EdgeMove]:
    """Yield the best grid point for each of the `count` best templates."""
    log_rmses, weights = site.screen(site.multiplier, edges.values)
    scores = np.where(weights != 0, sample_size * log_rmses + edges.lengths + site.length, np.inf)
    best_scores = np.minimum.reduceat(scores, edges.bounds[:-1])
    for template_index in select_smallest(best_scores, count):
        start, stop = edges.bounds[template_index : template_index + 2].tolist()
        k = start + int(scores[start:stop].argmin())
        if weight := float(weights[k]):
            yield EdgeMove(float(scores[k]), site, edges, k, weight)
