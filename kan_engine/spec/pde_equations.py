"""Parse the text of a differential equation to a residual over the fields' derivatives."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

from kan_engine.spec.base import InputError
from kan_engine.spec.differentiation import ONE, ZERO, differentiate_expression
from kan_engine.spec.expression import Expression, Number, Variable, iter_nodes, map_leaves
from kan_engine.spec.parsing import MAX_DEPTH, measure_tree, parse_expression

MAX_ORDER = 4
MAX_NODES = 20_000
"""In the trees that expanding an equation's `diff` calls builds, and in a task's residuals."""

type Orders = tuple[int, ...]
"""A multi-index: the order of differentiation in each coordinate."""

_EQUALS_SIGN = re.compile(r"`[^`]*`|(=)")


@dataclass(frozen=True, slots=True)
class Derivative(Variable):
    """A partial derivative of a field. The field's value is the one whose `orders` are all 0."""

    field_index: int
    orders: Orders


def parse_equation(
    text: str, coordinates: Sequence[str], fields: Sequence[str], guesses: Mapping[str, float]
) -> Expression:
    """Return the left side minus the right side, or raise `InputError`.

    In the result, a coordinate is a `Variable`, and a field or its derivative is a `Derivative`.
    """
    signs = [match.start() for match in _EQUALS_SIGN.finditer(text) if match[1]]
    if len(signs) != 1:
        raise make_equation_error(text, f'needs one "=", and has {len(signs)}')
    parser = _EquationParser(text, coordinates, fields)
    macros = {"diff": parser.expand_diff}
    left, right = (
        parse_expression(side, (*coordinates, *fields), guesses, macros)
        for side in (text[: signs[0]], text[signs[0] + 1 :])
    )
    residual = map_leaves(parser.check_size(left - right), parser.convert_field)
    if not collect_derivatives([residual]):
        raise make_equation_error(text, f"has none of the fields {', '.join(fields)}")
    return residual


def collect_derivatives(expressions: Iterable[Expression]) -> tuple[Derivative, ...]:
    """Return the distinct field values and derivatives, in order of first use."""
    nodes = (node for expression in expressions for node in iter_nodes(expression))
    return tuple(dict.fromkeys(node for node in nodes if isinstance(node, Derivative)))


def make_derivative(field_index: int, orders: Orders) -> Derivative:
    # A NUL cannot occur in a coordinate's name, so the two kinds of variable never collide.
    return Derivative(f"\0{field_index}{orders}", field_index, orders)


def make_equation_error(text: str, reason: str) -> InputError:
    shown = text if len(text) <= 80 else f"{text[:77]}..."
    return InputError("invalid_expression", f"The equation {shown!r} {reason}.")


@dataclass
class _EquationParser:
    text: str
    coordinates: Sequence[str]
    fields: Sequence[str]
    node_count: int = 0

    def expand_diff(self, arguments: Sequence[Expression]) -> Expression:
        """Expand `diff(f, x)`, `diff(f, x, 2)` or `diff(f, x, 2, y)`, as SymPy reads them."""
        axes: list[int] = []
        for previous, argument in pairwise(arguments):
            match argument:
                case Variable(name) if name in self.coordinates:
                    axes.append(self.coordinates.index(name))
                case Number(order) if (
                    axes and isinstance(previous, Variable) and order >= 1 and order.is_integer()
                ):
                    axes += axes[-1:] * int(min(order - 1, MAX_ORDER))
                case _:
                    raise self._make_usage_error()
        if not axes:
            raise self._make_usage_error()
        self._check_order(len(axes))
        expression = self.check_size(arguments[0])
        for axis in axes:
            differentiate_leaf = partial(self._differentiate_leaf, axis)
            expression = self.check_size(differentiate_expression(expression, differentiate_leaf))
        return expression

    def convert_field(self, leaf: Expression) -> Expression:
        if type(leaf) is Variable and leaf.name in self.fields:
            return make_derivative(self.fields.index(leaf.name), (0,) * len(self.coordinates))
        return leaf

    def check_size(self, expression: Expression) -> Expression:
        size, height = measure_tree(expression, MAX_NODES + 1)
        self.node_count += size
        if self.node_count > MAX_NODES or height > MAX_DEPTH // 2:
            raise make_equation_error(
                self.text,
                f"expands to more than {MAX_NODES:,} operations or {MAX_DEPTH // 2} "
                "levels. Name a repeated part as another field, with its own equation",
            )
        return expression

    def _differentiate_leaf(self, axis: int, leaf: Expression) -> Expression:
        leaf = self.convert_field(leaf)
        if isinstance(leaf, Derivative):
            self._check_order(sum(leaf.orders) + 1)
            orders = tuple(order + (index == axis) for index, order in enumerate(leaf.orders))
            return make_derivative(leaf.field_index, orders)
        return ONE if leaf == Variable(self.coordinates[axis]) else ZERO

    def _check_order(self, order: int) -> None:
        if order > MAX_ORDER:
            raise make_equation_error(
                self.text,
                f"has a derivative above order {MAX_ORDER}. Name a lower derivative as another "
                "field, with its own equation",
            )

    def _make_usage_error(self) -> InputError:
        field, coordinate = self.fields[0], self.coordinates[0]
        return make_equation_error(
            self.text,
            f"must call diff as diff({field}, {coordinate}) or diff({field}, {coordinate}, 2), "
            f"with coordinates among {', '.join(self.coordinates)} and whole orders",
        )
