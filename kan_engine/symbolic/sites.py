"""Insertion sites: the positions in a form where a move can add a term or a factor."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from kan_engine.arrays import Array
from kan_engine.symbolic.description_length import (
    BRACKET_LENGTH,
    FITTED_NUMBER_LENGTH,
    TERM_LENGTH,
)
from kan_engine.symbolic.forms import (
    Factor,
    Form,
    Path,
    Product,
    Term,
    iter_factors,
    iter_sums,
    iter_terms,
    replace_at_path,
)
from kan_engine.symbolic.layout import make_unit_term
from kan_engine.symbolic.problem import FormLinearization
from kan_engine.symbolic.screening import Screen

NEW_TERM_LENGTH = TERM_LENGTH + FITTED_NUMBER_LENGTH
EDGE_LENGTH = 8.0


@dataclass
class InsertionSite:
    """A position in a form where a new term changes the output by about `multiplier * term`."""

    screen: Screen
    multiplier: Array
    length: float
    """The description length that the move adds, excluding the new term's."""
    insert_term: Callable[[Term], Form]
    """Returns the form with the new term inserted."""
    propose_variants: Callable[[Term, Array], Iterator[Form]] | None = None
    """Given the new term and its values, yields forms that are equal to first order."""
    uses_full_library: bool = False
    """Whether all library products are screened, and not only the shortest."""
    product_site: "InsertionSite | None" = None
    """The site that multiplies the same term by the new term."""


def iter_sites(linearization: FormLinearization) -> Iterator[InsertionSite]:
    form, observations = linearization.compiled.form, linearization.problem.observations
    screen = Screen(observations, linearization.residual, linearization.jacobian)
    nested = {f[:3]: f for _, term in iter_terms(form) for f in term.factors if f.terms}
    for path, terms in iter_sums(form):
        yield InsertionSite(
            screen,
            linearization.get_derivative(path),
            NEW_TERM_LENGTH,
            partial(_add_term, form, path, terms, ()),
            uses_full_library=True,
        )
    for factor in list(nested.values())[:3]:
        repeated = (factor.with_power(factor.power),)
        values = linearization.problem.evaluate_form((Term(repeated),))
        yield InsertionSite(
            screen,
            values,
            NEW_TERM_LENGTH + FITTED_NUMBER_LENGTH,
            partial(_add_term, form, (), form, repeated),
        )
    terms_by_path = list(iter_terms(form))
    if len(form) > 1:
        terms_by_path.append(((), Term((Factor(terms=form),), 1.0, free=False)))
    for path, term in terms_by_path:
        contribution = linearization.get_derivative(path) * linearization.get_value(path)
        reduced_screen = _make_screen_without(linearization, path, contribution)
        product_site = InsertionSite(
            reduced_screen, contribution, 0, partial(_multiply_term, form, path, term)
        )
        insert_perturbation, propose_variants = (
            partial(_perturb_term, form, path, term),
            partial(_propose_nonlinear_variants, form, path, term),
        )
        yield InsertionSite(
            screen,
            contribution,
            NEW_TERM_LENGTH + BRACKET_LENGTH,
            insert_perturbation,
            propose_variants,
            uses_full_library=len(path) <= 1,
            product_site=product_site,
        )
        yield product_site


def iter_existing_arguments(
    linearization: FormLinearization,
) -> Iterator[tuple[InsertionSite, Form]]:
    """Yield sites that apply a function to the whole form, or replace that of a nested sum."""
    form, observations = linearization.compiled.form, linearization.problem.observations
    if any(term.factors for term in form):
        screen = Screen(observations, observations.target, linearization.jacobian[:0])
        yield (
            InsertionSite(
                screen, linearization.get_derivative(()), 0, lambda new_term: (new_term,)
            ),
            form,
        )
    for path, terms in list(iter_sums(form))[1:4]:
        term_path, term = path[:-1], dict(iter_terms(form))[path[:-1]]
        rest = Term(term.drop_factor(path[-1]).factors)
        screen = _make_screen_without(
            linearization,
            term_path,
            linearization.get_derivative(term_path) * linearization.get_value(term_path),
            include_nested=True,
        )
        multiplier = linearization.get_derivative(term_path) * linearization.problem.evaluate_form(
            (rest,)
        )
        if argument := tuple(term for term in terms if term.factors):
            yield (
                InsertionSite(
                    screen, multiplier, -EDGE_LENGTH, partial(_multiply_term, form, term_path, rest)
                ),
                argument,
            )


def iter_restart_sites(linearization: FormLinearization) -> Iterator[tuple[InsertionSite, Form]]:
    """Yield sites that discard the form's functions and keep their most common arguments."""
    form, observations = linearization.compiled.form, linearization.problem.observations
    inner = [
        term for path, term in iter_terms(form) if len(path) > 1 and term.factors and term.free
    ]
    if len(inner) < 2:
        return
    largest = max(
        range(len(form)),
        key=lambda t: np.abs(linearization.get_value((t,)) * observations.weights).mean(),
    )
    outer = Term(tuple(f.with_power(f.power) for f in form[largest].factors if not f.terms))
    screen = Screen(observations, observations.target, linearization.jacobian[:0])
    site = InsertionSite(
        screen,
        linearization.problem.evaluate_form((outer,)),
        0,
        partial(_multiply_term, (outer,), (), outer),
    )
    products = Counter(reduce_powers(term.factors) for term in inner)
    for product, _ in products.most_common(2):
        yield site, make_argument(product)


def iter_single_edge_sites(
    linearization: FormLinearization,
) -> Iterator[tuple[InsertionSite, Form]]:
    """Yield sites that replace several terms of one input by one edge and a constant."""
    form, observations = linearization.compiled.form, linearization.problem.observations
    term_inputs = [{f.input for f in iter_factors((term,)) if not f.terms} for term in form]
    for column in linearization.problem.inputs:
        if term_inputs.count({column}) > 1:
            kept = [t for t, inputs in enumerate(term_inputs) if inputs - {column}]
            ones = linearization.get_derivative(())
            directions = observations.apply_operator(
                np.array([ones, *(linearization.get_value((t,)) for t in kept)])
            )
            rest = (Term(), *(form[t] for t in kept))
            site = InsertionSite(
                Screen(observations, observations.target, directions),
                ones,
                0,
                partial(_add_term, rest, (), rest, ()),
            )
            yield site, make_argument((Factor(input=column),))


def make_argument(product: Product) -> Form:
    return (make_unit_term(product),)


def _make_screen_without(
    linearization: FormLinearization, path: Path, contribution: Array, include_nested: bool = False
) -> Screen:
    """Return the screen for replacing the term at `path`, whose parameters cannot be refitted."""
    compiled, observations = linearization.compiled, linearization.problem.observations
    paths = [path] if path else [(index,) for index in range(len(compiled.form))]
    existing = [compiled.coefficient_indices[path] for path in paths]
    if include_nested:
        existing = [
            index
            for inner, index in compiled.coefficient_indices.items()
            if inner[: len(path)] == path
        ]
    others = [index not in existing for index in linearization.free_indices]
    return Screen(
        observations,
        linearization.residual + observations.apply_operator(contribution),
        linearization.jacobian[others],
    )


def _add_term(form: Form, path: Path, terms: Form, factors: Product, new_term: Term) -> Form:
    return replace_at_path(form, path, (*terms, new_term.multiply_by(factors)))


def _multiply_term(form: Form, path: Path, term: Term, new_term: Term) -> Form:
    return replace_at_path(form, path, (new_term.multiply_by(term.factors, term.coefficient),))


def _perturb_term(form: Form, path: Path, term: Term, new_term: Term) -> Form:
    return _multiply_term(form, path, term, Term((Factor(terms=(Term(), new_term)),)))


def _propose_nonlinear_variants(
    form: Form, path: Path, term: Term, new_term: Term, values: Array
) -> Iterator[Form]:
    def scale_term(scale: float) -> Term:
        return new_term.multiply_by((), scale)

    exponent_scale = min(1.0, 3 / np.abs(values).max())
    yield _multiply_term(form, path, term, Term((Factor("exp", (scale_term(exponent_scale),)),)))
    for power, free in ((-1.0, False), (-1.0, True), (0.5, True)):
        # Start where the bracket is positive at every row.
        scale = min(1.0, 0.7 / max(float((-values / power).max()), 1e-9)) / power
        bracket = Factor(terms=(Term(), scale_term(scale)), power=power, free=free)
        yield _multiply_term(form, path, term, Term((bracket,)))


def reduce_powers(factors: Product) -> Product:
    """Divide integer exponents by their greatest common divisor: `x*y` for `x**2*y**2`."""
    powers = [factor.power for factor in factors]
    is_integer = all(power == int(power) for power in powers)
    divisor = math.gcd(*map(int, powers)) if is_integer else 1
    return tuple(factor.with_power(factor.power / (divisor or 1)) for factor in factors)
