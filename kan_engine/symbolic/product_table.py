"""Tables of products with their values at each row, and the enumeration of the shortest."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np
from numpy.typing import NDArray

from kan_engine.arrays import Array
from kan_engine.kernels.tape import jit_strict
from kan_engine.symbolic.forms import Product, Term
from kan_engine.symbolic.layout import compute_magnitude
from kan_engine.symbolic.screening import CandidateValues

MAX_LOG10_MAGNITUDE = 200
MAX_TABLE_VALUE = 1e30
"""The limit of a float32 table. A product that exceeds it at some row is 0 at all."""


@dataclass
class ProductTable:
    """Products, their description lengths, and their values divided by their magnitudes."""

    get_product: Callable[[int], Product]
    lengths: Array
    values: CandidateValues

    @classmethod
    def from_entries(cls, entries: Iterable[tuple[Product, float, Array]]) -> Self:
        products, lengths, values = zip(*entries, strict=True)
        return cls(products.__getitem__, np.array(lengths), np.array(values))

    @property
    def products(self) -> list[Product]:
        return [self.get_product(index) for index in range(len(self.lengths))]

    def take_first(self, count: int) -> Self:
        return type(self)(self.get_product, self.lengths[:count], self.values[:count])

    def build_term(self, index: int, weight: float = 1.0) -> Term:
        """Return the term whose values are `weight * values[index]`."""
        product = self.get_product(index)
        return Term(product, weight / compute_magnitude(product))


def is_in_range(product: Product) -> bool:
    """Return whether the product's magnitude and its reciprocal are representable in float64."""
    return _compute_log10_magnitude(product) < MAX_LOG10_MAGNITUDE


def enumerate_products(atoms: ProductTable, count: int) -> ProductTable:
    """Return the `count` shortest products of `atoms`, which are 1 and then factors by length."""
    products, group_indices = atoms.products, dict[object, int]()
    bases = (tuple(factor[:3] for factor in product) for product in products)
    groups = tuple(group_indices.setdefault(base, len(group_indices)) for base in bases)
    members, lengths = _enumerate_subsets(tuple(atoms.lengths.tolist()), groups, count)
    magnitudes = np.array([_compute_log10_magnitude(product) for product in products])
    is_usable = magnitudes[members].sum(axis=1) < MAX_LOG10_MAGNITUDE
    members, lengths = members[is_usable], lengths[is_usable]

    def get_product(index: int) -> Product:
        return tuple(factor for atom in members[index].tolist() for factor in products[atom])

    return ProductTable(get_product, lengths, _multiply_atoms(members, atoms.values))


def _compute_log10_magnitude(product: Product) -> float:
    return sum(abs(factor.power * math.log10(factor.input.scale)) for factor in product)


@lru_cache(maxsize=8)
def _enumerate_subsets(
    lengths: tuple[float, ...], groups: tuple[int, ...], count: int
) -> tuple[NDArray[np.int64], Array]:
    """Return the shortest subsets with at most one atom of each group, and their lengths.

    Subsets are rows of atom indices, padded with 0. In a best-first search, the next atom either
    extends a subset or replaces its last member.
    """
    subsets: list[tuple[int, ...]] = [(0,)]
    totals, order = [0.0], itertools.count()
    heap: list[tuple[float, int, int, tuple[int, ...]]] = [(n, -1, 1, ()) for n in lengths[1:2]]
    while heap and len(subsets) < count:
        total, _, last, prefix = heapq.heappop(heap)
        if has_next := last + 1 < len(lengths):
            replaced_total = total - lengths[last] + lengths[last + 1]
            heapq.heappush(heap, (replaced_total, next(order), last + 1, prefix))
        if groups[last] not in [groups[atom] for atom in prefix]:
            subsets.append((*prefix, last))
            totals.append(total)
            if has_next:
                heapq.heappush(
                    heap, (total + lengths[last + 1], next(order), last + 1, subsets[-1])
                )
    columns = list(itertools.zip_longest(*subsets, fillvalue=0))
    return np.array(columns, np.int64).T.copy(), np.array(totals)


@jit_strict
def _multiply_atoms(members: NDArray[np.int64], atom_values: CandidateValues) -> CandidateValues:
    values = np.zeros((len(members), atom_values.shape[1]), np.float32)
    product = np.empty(atom_values.shape[1])
    for k in range(len(members)):
        product[:] = 1.0
        for atom in members[k]:
            for r in range(len(product)):
                product[r] *= atom_values[atom, r]
        finite_count = 0
        for r in range(len(product)):
            finite_count += abs(product[r]) < MAX_TABLE_VALUE
        if finite_count == len(product):
            for r in range(len(product)):
                values[k, r] = product[r]
    return values
