"""An exhaustive search of the short forms of a single-index model.

Many forms approximate one smooth curve, so greedy expansion seldom reaches the true one.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from kan_engine.symbolic.candidate_library import CandidateLibrary
from kan_engine.symbolic.forms import Form, Product
from kan_engine.symbolic.layout import make_unit_term
from kan_engine.symbolic.moves import rank_edge_moves
from kan_engine.symbolic.screening import Screen
from kan_engine.symbolic.sites import InsertionSite

OUTER_POWERS = (0.0, 1.0, -1.0, 2.0, 0.5, -2.0, -0.5, 3.0)
"""Exponents of the argument, as a factor of an edge or as a separate term."""
ARGUMENT_POWERS = (1.0, -1.0, 2.0, 0.5, 3.0, -2.0, -0.5)


def enumerate_forms(library: CandidateLibrary, argument: Product, outer: Product) -> Iterator[Form]:
    """Yield `outer` times the best edges of `argument`, each combined with one power of it."""
    observations, config = library.problem.observations, library.problem.config

    def make_site(multiplier: Product, other_terms: Form) -> InsertionSite:
        values = np.reshape(
            [library.evaluate_product(t.factors) for t in other_terms],
            (-1, len(observations.weights)),
        )
        screen, unit_term = (
            Screen(observations, observations.target, observations.apply_operator(values)),
            make_unit_term(multiplier)[:2],
        )
        return InsertionSite(
            screen,
            library.evaluate_product(multiplier),
            0,
            lambda edge: (*other_terms, edge.multiply_by(*unit_term)),
        )

    powers = [
        outer + _raise_product(argument, power)
        for power in filter(partial(_allows_power, argument), OUTER_POWERS)
    ]
    sites = [make_site(p, ()) for p in powers] + [
        make_site(outer, (make_unit_term(p),)) for p in powers
    ]
    for power in filter(partial(_allows_power, argument), ARGUMENT_POWERS):
        edges = library.get_edge_candidates((make_unit_term(_raise_product(argument, power)),))
        for site in sites:
            moves = rank_edge_moves(site, edges, config.edge_sample_size, config.top_template_count)
            yield from (move.build_form() for move in moves)


def _raise_product(product: Product, power: float) -> Product:
    return tuple(factor.with_power(factor.power * power, False) for factor in product)


def _allows_power(product: Product, power: float) -> bool:
    signed = (f.power for f in _raise_product(product, power) if not f.input.is_positive)
    return all(each >= 0 and each == int(each) for each in signed)
