"""Formulas as a model's card gives them: text, LaTeX, constants and alternatives."""

from collections.abc import Iterator, Mapping, Sequence

from kan_engine.expressions.printing import to_latex, to_text
from kan_engine.spec.estimates import Estimate
from kan_engine.spec.expression import Expression, collect_constants, collect_variables, count_nodes
from kan_engine.spec.formula import Alternative, FormulaText
from kan_engine.spec.metrics import finite_or_none
from kan_engine.spec.number_text import MAX_DIGITS
from kan_engine.spec.parsing import assign_symbols
from kan_engine.symbolic.display import (
    ErrorFunction,
    make_constant_error_function,
    round_for_display,
)

type Alternatives = Mapping[str, Sequence[tuple[Expression, float]]]
"""By target or state: formulas, each with its RMSE."""

MAX_ALTERNATIVES = 8
MAX_ERROR_RATIO = 0.9
"""A larger formula is listed if its error is below this fraction of the previous one's."""


def describe_formulas(
    expressions: Mapping[str, Expression],
    columns: Sequence[str],
    standard_errors: Mapping[str, float | None],
    alternatives: Alternatives,
    compute_errors: ErrorFunction | None = None,
) -> FormulaText:
    """Return the card's text for one expression a target or state.

    Args:
        compute_errors: Scores rounded copies of `expressions`, to select the displayed digits.
            Without it, the digits follow the constants' `standard_errors`.
    """
    symbols = assign_symbols(columns)
    rounded = round_for_display(
        expressions, compute_errors or make_constant_error_function(expressions, standard_errors)
    )

    def iter_alternatives(name: str) -> Iterator[Alternative]:
        for option, rmse in select_pareto_front(alternatives[name], expressions[name]):
            yield Alternative(
                expression=to_text(option, symbols),
                size=count_nodes(option),
                rmse=finite_or_none(rmse),
                recommended=option == expressions[name],
            )

    shown = [*expressions.values(), *(e for options in alternatives.values() for e, _ in options)]
    return FormulaText(
        expressions={name: to_text(tree, symbols) for name, tree in expressions.items()},
        display={name: to_text(tree, symbols, digits=MAX_DIGITS) for name, tree in rounded.items()},
        templates={
            name: to_text(tree, symbols, use_constant_names=True)
            for name, tree in expressions.items()
        },
        latex={name: to_latex(tree, digits=MAX_DIGITS) for name, tree in rounded.items()},
        symbols={symbols[name]: name for name in collect_variables(shown) if symbols[name] != name},
        constants={
            name: Estimate(value=value, standard_error=finite_or_none(standard_errors.get(name)))
            for name, value in collect_constants(expressions.values()).items()
        },
        alternatives={name: tuple(iter_alternatives(name)) for name in alternatives},
    )


def select_pareto_front(
    options: Sequence[tuple[Expression, float]], chosen: Expression
) -> list[tuple[Expression, float]]:
    """Return `chosen` and the options that clearly beat all smaller ones, smallest first."""
    front: list[tuple[Expression, float]] = []
    lowest = float("inf")
    for option, error in sorted(dict(options).items(), key=lambda o: (count_nodes(o[0]), o[1])):
        if option == chosen or error < MAX_ERROR_RATIO * lowest:
            front.append((option, error))
            lowest = min(lowest, error)
    while len(front) > MAX_ALTERNATIVES:
        others = [k for k in range(1, len(front)) if front[k][0] != chosen]
        del front[max(others, key=lambda k: front[k][1] / (front[k - 1][1] or 1.0))]
    return front
