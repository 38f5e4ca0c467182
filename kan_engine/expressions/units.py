"""The units of an expression's constants, from those of its variables and its value."""

from collections.abc import Mapping
from typing import NamedTuple

from kan_engine.spec.expression import (
    Call,
    Constant,
    Expression,
    Negation,
    Number,
    Operation,
    Variable,
    collect_constants,
)
from kan_engine.spec.units import Unit, convert_to_base, format_unit, multiply_units


class _Unknown(NamedTuple):
    """The unit of a constant, of a column without one, or of a number."""

    kind: str
    name: object


type _Monomial = dict[str | _Unknown, float]
"""A product of powers of unit names and of unknown units."""


class InferredUnits(NamedTuple):
    constants: dict[str, str]
    """The unit of each constant that the equations determine."""
    inconsistent: list[str]
    """The outputs whose expression adds or equates different dimensions."""


def infer_units(
    expressions: Mapping[str, Expression],
    variable_units: Mapping[str, Unit],
    output_units: Mapping[str, Unit],
) -> InferredUnits:
    """Solve for the constants' units. A variable or an output without a unit is an unknown."""
    solver, inconsistent = _UnitSolver(variable_units), []
    for name, expression in expressions.items():
        solver.is_consistent = True
        unit = solver.visit_node(expression)
        if name in output_units:
            solver.equate_units(unit, _to_monomial(output_units[name]))
        if not solver.is_consistent:
            inconsistent.append(name)
    constants = {}
    for name in collect_constants(expressions.values()):
        unit = solver.substitute_solutions({_Unknown("constant", name): 1.0})
        if (known := _get_known_unit(unit)) is not None:
            constants[name] = format_unit(known)
    return InferredUnits(constants, inconsistent)


class _UnitSolver:
    """Gaussian elimination on the exponents, one equation at a time."""

    def __init__(self, variable_units: Mapping[str, Unit]) -> None:
        self.variable_units, self.is_consistent = variable_units, True
        self._solutions: dict[_Unknown, _Monomial] = {}

    def visit_node(self, node: Expression) -> _Monomial:
        """Return the unit of `node`, and record the equations that its subtree implies."""
        match node:
            case Variable(name) if name in self.variable_units:
                return _to_monomial(self.variable_units[name])
            case Variable(name):
                return {_Unknown("variable", name): 1.0}
            case Constant(name, _):
                return {_Unknown("constant", name): 1.0}
            case Negation(argument) | Call("abs", argument):
                return self.visit_node(argument)
            case Call("sqrt", argument):
                return multiply_units({}, self.visit_node(argument), 0.5)
            case Call(function, argument):
                unit = self.visit_node(argument)
                # By convention, log(x) stands for the logarithm of x over its own unit.
                if function != "sign" and (function != "log" or collect_constants([argument])):
                    self.equate_units(unit, {})
            case Operation("+" | "-", left, right):
                # A number other than 1 is an offset in the other operand's unit: T + 273.15.
                first, *rest = [self.visit_node(n) for n in (left, right) if not _is_offset(n)] or [
                    {}
                ]
                for unit in rest:
                    self.equate_units(first, unit)
                return first
            case Operation("*" | "/" as operator, left, right):
                power = 1.0 if operator == "*" else -1.0
                return multiply_units(self.visit_node(left), self.visit_node(right), power)
            case Operation(_, base, exponent):
                unit = self.visit_node(base)
                self.equate_units(self.visit_node(exponent), {})
                if (value := _evaluate_exponent(exponent)) is not None:
                    return multiply_units({}, unit, value)
                self.equate_units(unit, {})
        return {}

    def equate_units(self, first: _Monomial, second: _Monomial) -> None:
        ratio = self.substitute_solutions(multiply_units(first, second, -1.0))
        if (known := _get_known_unit(ratio)) is not None:
            self.is_consistent &= not convert_to_base(known).dimensions
            return
        unknown = next(key for key in ratio if isinstance(key, _Unknown))
        power = ratio.pop(unknown)
        self._solutions[unknown] = multiply_units({}, ratio, -1 / power)

    def substitute_solutions(self, unit: _Monomial) -> _Monomial:
        """A solution has only unknowns that were solved later, so one pass in order removes all."""
        for unknown, solution in self._solutions.items():
            if unknown in unit:
                rest = {key: power for key, power in unit.items() if key != unknown}
                unit = multiply_units(rest, solution, unit[unknown])
        return unit


def _to_monomial(unit: Unit) -> _Monomial:
    return dict(unit.items())


def _get_known_unit(unit: _Monomial) -> Unit | None:
    known = {key: power for key, power in unit.items() if isinstance(key, str)}
    return known if len(known) == len(unit) else None


def _is_offset(node: Expression) -> bool:
    return isinstance(node, Number) and abs(node.value) != 1


def _evaluate_exponent(node: Expression) -> float | None:
    """Return the value of arithmetic on numbers and constants, or None for anything else."""
    match node:
        case Number(value) | Constant(_, value):
            return value
        case Negation(argument):
            return _evaluate_exponent(0.0 - argument)
        case Operation(operator, left, right):
            a, b = _evaluate_exponent(left), _evaluate_exponent(right)
            if a is not None and b is not None and (b or operator != "/"):
                return {"+": a + b, "-": a - b, "*": a * b, "/": a / (b or 1.0)}.get(operator)
    return None
