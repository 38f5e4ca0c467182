"""Structural analysis of a system of PDEs: the conditions that it needs, and its time axis.

These are necessary conditions for a unique solution, so a well-posed problem always passes.
"""

import math
import zlib
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from kan_engine.spec.base import InputError
from kan_engine.spec.differentiation import ZERO, compute_partial_derivative
from kan_engine.spec.expression import (
    Call,
    Constant,
    Expression,
    Negation,
    Number,
    Operation,
    Variable,
    collect_constants,
    collect_variables,
    get_children,
)
from kan_engine.spec.pde_equations import collect_derivatives

_SCALAR_FUNCTIONS = {"abs": abs, "sign": lambda x: float((x > 0) - (x < 0))}
_SINGULARITY_TOLERANCE = 1e-7
"""A coefficient vanishes at a face if it is this fraction of its value inside the domain."""


class ParsedCondition(NamedTuple):
    at: dict[int, float]
    """The value of each fixed coordinate, by axis."""
    residual: Expression


class PdeSystem(NamedTuple):
    """A task's parsed equations and conditions. An axis is an index into `coordinates`."""

    coordinates: tuple[str, ...]
    limits: tuple[tuple[float, float], ...]
    periodic_axes: tuple[int, ...]
    fields: tuple[str, ...]
    equations: tuple[Expression, ...]
    conditions: tuple[ParsedCondition, ...]

    @property
    def residuals(self) -> tuple[Expression, ...]:
        """Those of the equations, then those of the conditions."""
        return (*self.equations, *(condition.residual for condition in self.conditions))

    def get_face_conditions(self, axis: int) -> list[ParsedCondition]:
        """Return the conditions that fix the coordinate `axis` alone."""
        return [condition for condition in self.conditions if condition.at.keys() == {axis}]


def compute_system_order(system: PdeSystem, axis: int) -> int | None:
    """Return the order in one coordinate, or None if no field can be assigned to each equation.

    It is the heaviest assignment of equations to fields, weighted by derivative order, which is the
    degree of the determinant of the operator's symbol (Pryce's structural analysis).
    """
    orders: list[dict[int, int]] = []
    for equation in system.equations:
        derivatives = sorted(collect_derivatives([equation]), key=lambda each: each.orders[axis])
        orders.append({each.field_index: each.orders[axis] for each in derivatives})

    @cache
    def assign_fields(row: int, unassigned: frozenset[int]) -> float:
        if row == len(orders) or not unassigned:
            return -math.inf if unassigned else 0
        totals = [
            order + assign_fields(row + 1, unassigned - {field})
            for field, order in orders[row].items()
            if field in unassigned
        ]
        return max([assign_fields(row + 1, unassigned), *totals])

    total = assign_fields(0, frozenset(range(len(system.fields))))
    return int(total) if total >= 0 else None


def find_time_axis(system: PdeSystem) -> int | None:
    """Return the axis of an initial value problem, whose conditions all lie on one of its faces."""
    candidates = []
    for axis, limits in enumerate(system.limits):
        values = {each.at[axis] for each in system.conditions if axis in each.at}
        is_one_sided = len(values) == 1 and values <= set(limits)
        order = compute_system_order(system, axis) if is_one_sided else None
        if order and len(system.get_face_conditions(axis)) >= order:
            candidates.append(axis)
    candidates = [axis for axis in candidates if axis not in system.periodic_axes]
    return min(candidates, key=lambda a: system.coordinates[a] not in ("t", "time"), default=None)


def check_conditions(system: PdeSystem) -> None:
    """Raise `InputError` if the equations and conditions alone cannot determine the fields."""
    for axis, name in enumerate(system.coordinates):
        order = compute_system_order(system, axis)
        if order is None:
            raise InputError(
                "invalid_pde",
                f"The {len(system.equations)} equation(s) cannot determine the "
                f"{len(system.fields)} fields {', '.join(system.fields)}. Give one for each field.",
            )
        # A condition at a point can stand for one on a face, such as that of a pressure.
        given = [each.at[axis] for each in system.conditions if axis in each.at]
        if axis in system.periodic_axes or len(given) >= order:
            continue
        free_faces = [limit for limit in system.limits[axis] if limit not in given]
        exempt_count = sum(_is_degenerate_face(system, axis, limit) for limit in free_faces)
        if len(given) + exempt_count < order or not system.conditions:
            example = f'{{"at": {{"{name}": {(free_faces or given)[0]:g}}}, "equation": "..."}}'
            raise InputError(
                "missing_condition",
                f"The equations have order {order} in {name}, so they need {order} condition(s) "
                f"at a fixed {name}, but have {len(given)}. Add one such as {example}, or list "
                f'{name} in "periodic".',
            )
    values = {d.field_index for d in collect_derivatives(system.residuals) if not any(d.orders)}
    for index, field in enumerate(system.fields):
        if index not in values:
            raise InputError(
                "missing_condition",
                f"Only derivatives of {field} occur, so any constant can be added to it. Add a "
                f'condition such as "{field} = 0" on a face, or at one point of space.',
            )


def find_homogeneous_constants(system: PdeSystem, names: Collection[str]) -> list[str]:
    """Return the constants, among `names`, of an equation that they all satisfy by being 0.

    Unless another equation or a condition has one of them, their common factor is arbitrary.
    """
    point = _choose_interior_point(system)
    uses = [collect_constants([each]).keys() & names for each in system.residuals]
    for index, (equation, own) in enumerate(zip(system.equations, uses, strict=False)):
        is_shared = any(own & other for other in (*uses[:index], *uses[index + 1 :]))
        if own and not is_shared and _evaluate_scalar(equation, point | dict.fromkeys(own, 0)) == 0:
            return sorted(own)
    return []


def _choose_interior_point(system: PdeSystem) -> dict[str, float]:
    pairs = zip(system.coordinates, system.limits, strict=True)
    return {name: lower + 0.37 * (upper - lower) for name, (lower, upper) in pairs}


def _is_degenerate_face(system: PdeSystem, axis: int, limit: float) -> bool:
    """Return whether a face may need no condition: the axis of a cylinder, or an outflow."""
    name, (lower, upper) = system.coordinates[axis], system.limits[axis]
    point = _choose_interior_point(system)
    for equation in system.equations:
        derivatives = [each for each in collect_derivatives([equation]) if each.orders[axis]]
        order = max((each.orders[axis] for each in derivatives), default=0)
        for derivative in derivatives:
            coefficient = compute_partial_derivative(equation, derivative)
            variables = set(collect_variables([coefficient]))
            # The direction of transport can change with the position and with the solution.
            if order == 1 and (name in variables or variables - point.keys()):
                return True
            at_face, inside = (
                abs(_evaluate_scalar(coefficient, point | {name: value}))
                for value in (limit, lower + 0.61 * (upper - lower))
            )
            vanishes = coefficient != ZERO and at_face < _SINGULARITY_TOLERANCE * inside
            is_infinite = not at_face * _SINGULARITY_TOLERANCE <= inside
            if is_infinite or (vanishes and derivative.orders[axis] == order):
                return True
    return False


def _evaluate_scalar(expression: Expression, point: Mapping[str, float]) -> float:
    """Evaluate without NumPy, or give NaN. A name that is not in `point` has a fixed value."""

    def evaluate_node(node: Expression) -> float:
        operands: Sequence[float] = [evaluate_node(child) for child in get_children(node)]
        match node, operands:
            case Variable(name) | Constant(name), _:
                return point.get(name, 0.5 + zlib.crc32(name.encode()) / 2**33)
            case Number(value), _:
                return value
            case Negation(), [x]:
                return -x
            case Call(function), [x]:
                return (_SCALAR_FUNCTIONS.get(function) or getattr(math, function))(x)
            case Operation("**"), [x, y]:
                return math.pow(x, y)
            case Operation("/"), [x, y]:
                return x / y
            case Operation(operator), [x, y]:
                return {"+": x + y, "-": x - y, "*": x * y}[operator]
        raise TypeError(f"{node!r} is not an expression.")

    try:
        return evaluate_node(expression)
    except (ArithmeticError, ValueError):
        return math.nan
