"""The products from which the sparse regression selects a system's fluxes."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import combinations, combinations_with_replacement, islice, product

import numpy as np

from kan_engine.arrays import Array
from kan_engine.symbolic.forms import Factor, Input, Product, Term, normalize_form, scale_form
from kan_engine.symbolic.problem import UNDEFINED_ERRORS
from kan_engine.symbolic.search_space import SearchSpace
from kan_engine.tasks.ode.formulas.config import FORMULA_CONFIG as CONFIG
from kan_engine.tasks.ode.formulas.rate_forms import RateForms

_ONE = Term((), 1.0, free=False)
_MAX_UNSCALED_ARGUMENT = 40
"""A variable below this magnitude may be a function's argument without a coefficient."""


def list_products(forms: RateForms, search_space: SearchSpace, count: int) -> list[Product]:
    """Return up to `count` products, shortest first, and saturating terms if they fit in."""
    pairs = zip(forms.inputs.values(), forms.columns, strict=True)
    columns = {variable: column for variable, column in pairs if np.ptp(column) > 0}
    linear = [Factor(input=variable) for variable in columns]
    functions = [f for pair in columns.items() for f in _iter_functions(*pair)]
    saturations = [f for pair in columns.items() for f in _iter_saturations(*pair)]
    periodic = [f for f in functions if f.function in ("sin", "cos")]
    inverses = [f for f in functions if f.power < 0]
    groups = (
        [(), *zip(linear), *zip(functions)],
        combinations_with_replacement(linear, 2),
        combinations_with_replacement(linear, 3),
        product(linear, functions),
        product(inverses, periodic),
        combinations_with_replacement(periodic, 2),
        zip(_iter_phase_differences(periodic)),
    )

    def normalize_products(products: Iterator[Product]) -> list[Product]:
        found = []
        for factors in products:
            with suppress(*UNDEFINED_ERRORS):
                form = normalize_form([Term(factors)])
                found += [term.factors for term in form if search_space.allows_form(form)]
        return sorted(dict.fromkeys(found), key=forms.space.description_length.measure_product)

    plain = normalize_products(each for group in groups for each in islice(group, 4 * count))
    saturating = normalize_products(
        (*each, *extra) for each in saturations for extra in ((), *zip(linear)) if extra != each[:1]
    )
    saturating = saturating if 2 * len(saturating) <= count else saturating[: count // 3]
    return plain[: count - len(saturating)] + saturating


def _iter_functions(variable: Input, column: Array) -> Iterator[Factor]:
    factor = Factor(input=variable)
    argument = (Term((factor,), 1.0, free=False),)
    if np.abs(column).max() < _MAX_UNSCALED_ARGUMENT:
        yield from (Factor(function, argument) for function in ("sin", "cos"))
        yield Factor("exp", (Term((factor,), -1.0, free=False),))
    if variable.is_positive:
        yield from (factor.with_power(-1.0), factor.with_power(0.5), Factor("log", argument))


def _iter_phase_differences(periodic: Sequence[Factor]) -> Iterator[Factor]:
    """Yield sin(x - y), by which oscillators couple."""
    for first, second in combinations([f for f in periodic if f.function == "sin"], 2):
        yield Factor("sin", first.terms + scale_form(second.terms, -1))


def _iter_saturations(variable: Input, column: Array) -> Iterator[Product]:
    """Yield x**n / (1 + k*x**n) and 1 / (1 + k*x**n). A fit refines k."""
    if np.median(column) <= 0 or column.min() < -0.1 * column.max():
        return
    for exponent in (1.0, 2.0):
        power = Factor(input=variable, power=exponent)
        for fraction in CONFIG.half_saturation_fractions:
            coefficient = float(fraction * column.max()) ** -exponent
            inverse = Factor(terms=(_ONE, Term((power,), coefficient)), power=-1.0)
            yield from ((power, inverse), (inverse,))
