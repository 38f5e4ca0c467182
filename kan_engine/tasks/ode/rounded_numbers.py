"""The uncertainty of the numbers that a formula search rounded, for forecast intervals.

A rounded constant is a plain number in the formula, or has vanished as a coefficient of 1. The
data determine it no better than before, so the posterior is taken with all such numbers free.
"""

from collections.abc import Sequence
from itertools import count

from kan_engine.spec.expression import (
    Call,
    Constant,
    Expression,
    Negation,
    Number,
    Operation,
    collect_constants,
    collect_variables,
)
from kan_engine.spec.formula import FormulaSpec
from kan_engine.tasks.ode.problem import OdeProblem


def release_numbers(problem: OdeProblem, rates: Sequence[Expression]) -> list[Expression] | None:
    """Return `rates` with a constant for each searched coefficient, or None if all have one."""
    task, spec = problem.task, problem.job.spec.formula
    typed = spec.expressions if isinstance(spec, FormulaSpec) else {}
    taken = {*collect_constants(rates), *task.variables, *problem.trainer.bounds}
    names = (name for index in count() if (name := f"rounded_{index}") not in taken)

    def release_node(node: Expression, is_term: bool) -> Expression:
        """`is_term` says that `node` is a whole term of a sum, or a function's whole argument."""
        match node:
            case Negation(argument):
                return Negation(release_node(argument, is_term))
            case Operation("+" | "-" as operator, left, right):
                return Operation(operator, release_node(left, True), release_node(right, True))
            case _ if is_term and collect_variables([node]) and not _has_coefficient(node):
                return Constant(next(names), 1.0) * release_node(node, False)
            case Number(value) if value:
                return Constant(next(names), value)
            case Operation("**", base, exponent):  # An exponent is part of the structure.
                return Operation("**", release_node(base, False), exponent)
            case Operation(operator, left, right):
                return Operation(operator, release_node(left, False), release_node(right, False))
            case Call(function, argument):
                return Call(function, release_node(argument, True))
        return node

    searched = () if task.field else set(task.network_outputs).difference(typed)
    released = [
        release_node(rate, True) if name in searched else rate
        for name, rate in zip(task.all_states, rates, strict=True)
    ]
    return None if released == list(rates) else released


def _has_coefficient(node: Expression) -> bool:
    match node:
        case Negation(argument):
            return _has_coefficient(argument)
        case Operation("*" | "/", left, right):
            return _has_coefficient(left) or _has_coefficient(right)
    return isinstance(node, Constant | Number)
