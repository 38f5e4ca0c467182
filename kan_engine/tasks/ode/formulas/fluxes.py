"""A system as a sum of fluxes: terms that each change one or more states in fixed proportions.

A reaction A -> B is one flux with the stoichiometry (-1, 1), so both rates have the same constant.
A conserved quantity restricts the stoichiometries, and so holds whatever the constants are.
"""

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import combinations
from operator import mul
from types import MappingProxyType
from typing import NamedTuple

from kan_engine.spec.balance import Row, eliminate_states, subtract_rows
from kan_engine.symbolic.description_length import DescriptionLength
from kan_engine.symbolic.forms import Form, Product, Term, normalize_form, unfreeze_coefficients
from kan_engine.symbolic.neighbors import iter_term_removals
from kan_engine.symbolic.problem import UNDEFINED_ERRORS
from kan_engine.tasks.ode.formulas.config import FORMULA_CONFIG as CONFIG

type Stoichiometry = tuple[float, ...]
"""A flux's factor in each searched rate."""


class Flux(NamedTuple):
    """Fluxes with equal `term.factors` share the constants inside those factors."""

    term: Term
    stoichiometry: Stoichiometry


type Fluxes = tuple[Flux, ...]


class FluxSpace:
    """The systems of `rate_count` rates that satisfy `law @ rates = 0` for each of `laws`."""

    def __init__(
        self,
        rate_count: int,
        laws: Sequence[Row],
        description_length: DescriptionLength,
        nonnegative_states: Mapping[int, int] = MappingProxyType({}),
    ) -> None:
        """`nonnegative_states` maps a rate's index to its state's column, if that stays above 0."""
        self.rate_count, self.description_length = rate_count, description_length
        self._laws, self._nonnegative_states = [law for law in laws if any(law)], nonnegative_states

    def split_forms(self, forms: Sequence[Form]) -> Fluxes:
        """Return a flux for each term of each rate. A law's last rate follows from the others."""
        fluxes = (
            Flux(term, self._complete(self._make_unit(index)))
            for index, form in enumerate(forms)
            for term in form
        )
        return normalize_fluxes(fluxes)

    def replace_rate(self, fluxes: Fluxes, index: int, form: Form) -> Fluxes:
        """Give the rate at `index` this form. It still shares the terms that it keeps."""
        new_terms, kept = {strip_constants(term.factors): term for term in form}, []
        for term, stoichiometry in fluxes:
            is_shared = stoichiometry[index] and sum(map(bool, stoichiometry)) > 1
            kept_term = new_terms.pop(strip_constants(term.factors), None) if is_shared else None
            if not kept_term:
                stoichiometry = self._clear_entry(stoichiometry, index)
            kept.append(Flux(term, stoichiometry))
        unit = self._complete(self._make_unit(index), fixed_index=index)
        added = (term for term in form if strip_constants(term.factors) in new_terms)
        return normalize_fluxes([*kept, *(Flux(term, unit) for term in added)])

    def iter_removals(self, fluxes: Fluxes) -> Iterator[Fluxes]:
        """Yield the system without one flux, one of its rates, or one of its nested terms."""
        for position, (term, stoichiometry) in enumerate(fluxes):
            others = fluxes[:position] + fluxes[position + 1 :]
            yield others
            for index, factor in enumerate(stoichiometry):
                if factor:
                    remainder = Flux(term, self._clear_entry(stoichiometry, index))
                    yield normalize_fluxes([*others, remainder])
            for form in iter_term_removals((term,)):
                with suppress(*UNDEFINED_ERRORS):
                    terms = normalize_form(unfreeze_coefficients(normalize_form(form)))
                    yield normalize_fluxes([*others, *(Flux(t, stoichiometry) for t in terms)])

    def iter_merges(self, fluxes: Fluxes) -> Iterator[Fluxes]:
        """Yield the system with two fluxes of one structure sharing some or all constants."""
        for first, second in combinations(fluxes, 2):
            if strip_constants(first.term.factors) != strip_constants(second.term.factors):
                continue
            others = [each for each in fluxes if each is not first and each is not second]
            if first.term.factors != second.term.factors:
                term = second.term._replace(factors=first.term.factors)
                yield normalize_fluxes([*others, first, second._replace(term=term)])
            ratio = second.term.coefficient / first.term.coefficient
            for simple in CONFIG.stoichiometric_ratios:
                if 1 / CONFIG.max_merge_ratio < abs(ratio) / simple < CONFIG.max_merge_ratio:
                    factor = -math.copysign(simple, ratio)
                    merged = subtract_rows(first.stoichiometry, second.stoichiometry, factor)
                    yield normalize_fluxes([*others, Flux(first.term, tuple(merged))])

    def list_stoichiometries(self, *, with_transfers: bool) -> list[Stoichiometry]:
        """Return those of one rate, and optionally of transfers between two, within the laws."""
        units = [self._make_unit(index) for index in range(self.rate_count)]
        found = [self._complete(unit, fixed_index=index) for index, unit in enumerate(units)]
        for first, second in combinations(range(self.rate_count * with_transfers), 2):
            # Under a law, the second rate takes up whatever the first leaves.
            found.append(self._complete(units[first], first, preferred_index=second))
            found.append(self._complete(subtract_rows(units[first], units[second], 1.0)))
        return list(dict.fromkeys(_normalize_stoichiometry(each)[0] for each in found if any(each)))

    def measure_length(self, fluxes: Iterable[Flux]) -> float:
        """Return the description length in nats."""
        total, structures, products = 0.0, set[object](), set[Product]()
        for term, stoichiometry in fluxes:
            length = self.description_length.measure_form((term,), structures)
            if term.factors in products:
                coefficient_length = self.description_length.measure_form((Term((), *term[1:]),))
                length = min(length, coefficient_length + CONFIG.repeated_product_length)
            products.add(term.factors)
            total += length + self.measure_stoichiometry(stoichiometry)
            total += self.measure_implausibility(Flux(term, stoichiometry))
        return total

    def measure_implausibility(self, flux: Flux) -> float:
        """Return the length of a constant term, and of each loss that persists at a zero state."""
        term, stoichiometry = flux
        vanishing = {factor.input.column_index for factor in term.factors if factor.power > 0}
        loss_count = sum(
            stoichiometry[index] * term.coefficient < 0 and column not in vanishing
            for index, column in self._nonnegative_states.items()
        )
        constant_length = CONFIG.constant_term_length * (not term.factors)
        return constant_length + CONFIG.negativity_length * loss_count

    def measure_stoichiometry(self, stoichiometry: Stoichiometry) -> float:
        """Return the length beyond that of a flux in one rate."""
        factors = [each for each in stoichiometry if each]
        length = (len(factors) - 1) * (CONFIG.shared_rate_length + math.log(self.rate_count) / 2)
        if self._laws:  # They, and not the search, choose the signs and proportions.
            return length
        is_transfer = len(factors) == 1 or min(factors) < 0
        unusual_count = sum(abs(each) != 1 for each in factors) + (not is_transfer)
        return length + CONFIG.unusual_stoichiometry_length * unusual_count

    def _make_unit(self, index: int) -> Stoichiometry:
        return tuple(float(each == index) for each in range(self.rate_count))

    def _clear_entry(self, stoichiometry: Stoichiometry, index: int) -> Stoichiometry:
        return self._complete((*stoichiometry[:index], 0.0, *stoichiometry[index + 1 :]), index)

    def _complete(
        self, factors: Row, fixed_index: int | None = None, preferred_index: int | None = None
    ) -> Stoichiometry:
        """Change as few factors as the laws require: the preferred, the last, then the fixed."""
        if not self._laws:
            return tuple(factors)
        order = sorted(
            range(self.rate_count), key=lambda k: (k == fixed_index, k != preferred_index, -k)
        )
        dependent_rows = eliminate_states(self._laws, order).dependent_rows
        free = [0.0 if index in dependent_rows else each for index, each in enumerate(factors)]
        completed = list(free)
        for index, row in dependent_rows.items():
            terms = list(map(mul, row, free))
            gains, losses = sum(t for t in terms if t > 0), -sum(t for t in terms if t < 0)
            completed[index] = subtract_rows([losses], [gains], 1.0)[0]
        return tuple(completed)


def normalize_fluxes(fluxes: Iterable[Flux]) -> Fluxes:
    """Scale each stoichiometry, merge equal fluxes, drop empty ones, and sort."""
    merged: dict[tuple[Product, Stoichiometry], Term] = {}
    for term, stoichiometry in fluxes:
        if any(stoichiometry):
            scaled, scale = _normalize_stoichiometry(stoichiometry)
            match = merged.get((term.factors, scaled), Term((), 0.0, free=False))
            coefficient = match.coefficient + scale * term.coefficient
            merged[term.factors, scaled] = Term(term.factors, coefficient, term.free or match.free)
    kept = (Flux(term, key[1]) for key, term in merged.items() if term.coefficient)
    return tuple(sorted(kept, key=lambda flux: (len(flux.term.factors), flux)))


def get_structure(fluxes: Fluxes) -> Hashable:
    """Return a key that is equal for systems that differ only in the values of their constants."""
    keys = (
        (strip_constants(term.factors), None if term.free else term.coefficient, stoichiometry)
        for term, stoichiometry in fluxes
    )
    return frozenset(keys), len(fluxes), len({flux.term.factors for flux in fluxes})


def strip_constants(factors: Product) -> Hashable:
    """Return a key that is equal for products that differ only in their fitted numbers."""
    return tuple(
        (
            factor.function,
            factor.input.column_index,
            None if factor.free else factor.power,
            *(
                (strip_constants(t.factors), None if t.free else t.coefficient)
                for t in factor.terms
            ),
        )
        for factor in factors
    )


def _normalize_stoichiometry(factors: Row) -> tuple[Stoichiometry, float]:
    """Return factors whose smallest magnitude is 1 and whose first is positive, and the scale."""
    nonzero = [each for each in factors if each]
    scale = math.copysign(min(map(abs, nonzero)), nonzero[0])
    return tuple(float(f"{each / scale:.15g}") + 0.0 for each in factors), scale
