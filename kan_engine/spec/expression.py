"""An immutable expression tree, and the one table of functions that it may call."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

Operator = Literal["+", "-", "*", "/", "**"]


class Primitive(NamedTuple):
    """A unary function. Its key in `PRIMITIVES` is its name in SymPy and in torch."""

    numpy: str
    onnx: str
    latex: str
    """A template with `%s` for the argument."""


PRIMITIVES = {
    "exp": Primitive("exp", "Exp", r"\exp\left(%s\right)"),
    "log": Primitive("log", "Log", r"\ln\left(%s\right)"),
    "sqrt": Primitive("sqrt", "Sqrt", r"\sqrt{%s}"),
    "sin": Primitive("sin", "Sin", r"\sin\left(%s\right)"),
    "cos": Primitive("cos", "Cos", r"\cos\left(%s\right)"),
    "tan": Primitive("tan", "Tan", r"\tan\left(%s\right)"),
    "asin": Primitive("arcsin", "Asin", r"\arcsin\left(%s\right)"),
    "acos": Primitive("arccos", "Acos", r"\arccos\left(%s\right)"),
    "atan": Primitive("arctan", "Atan", r"\arctan\left(%s\right)"),
    "sinh": Primitive("sinh", "Sinh", r"\sinh\left(%s\right)"),
    "cosh": Primitive("cosh", "Cosh", r"\cosh\left(%s\right)"),
    "tanh": Primitive("tanh", "Tanh", r"\tanh\left(%s\right)"),
    "asinh": Primitive("arcsinh", "Asinh", r"\operatorname{asinh}\left(%s\right)"),
    "acosh": Primitive("arccosh", "Acosh", r"\operatorname{acosh}\left(%s\right)"),
    "atanh": Primitive("arctanh", "Atanh", r"\operatorname{atanh}\left(%s\right)"),
    "abs": Primitive("abs", "Abs", r"\left|%s\right|"),
    "sign": Primitive("sign", "Sign", r"\operatorname{sign}\left(%s\right)"),
}


class Expression:
    """A node. Python's arithmetic operators build trees from nodes and numbers."""

    __slots__ = ()

    def __add__(self, other: "Operand") -> "Expression":
        return Operation("+", self, _to_node(other))

    def __radd__(self, other: float) -> "Expression":
        return Operation("+", _to_node(other), self)

    def __sub__(self, other: "Operand") -> "Expression":
        return Operation("-", self, _to_node(other))

    def __rsub__(self, other: float) -> "Expression":
        return Operation("-", _to_node(other), self)

    def __mul__(self, other: "Operand") -> "Expression":
        return Operation("*", self, _to_node(other))

    def __rmul__(self, other: float) -> "Expression":
        return Operation("*", _to_node(other), self)

    def __truediv__(self, other: "Operand") -> "Expression":
        return Operation("/", self, _to_node(other))

    def __rtruediv__(self, other: float) -> "Expression":
        return Operation("/", _to_node(other), self)

    def __pow__(self, other: "Operand") -> "Expression":
        return Operation("**", self, _to_node(other))

    def __neg__(self) -> "Expression":
        return Negation(self)


type Operand = Expression | float


@dataclass(frozen=True, slots=True)
class Variable(Expression):
    """A column, by its own name."""

    name: str


@dataclass(frozen=True, slots=True)
class Number(Expression):
    """A number that is never fitted."""

    value: float


@dataclass(frozen=True, slots=True)
class Constant(Expression):
    """A fitted number. Nodes with the same name share one value, also across expressions."""

    name: str
    value: float


@dataclass(frozen=True, slots=True)
class Negation(Expression):
    argument: Expression


@dataclass(frozen=True, slots=True)
class Call(Expression):
    function: str
    """A key of `PRIMITIVES`."""
    argument: Expression


@dataclass(frozen=True, slots=True)
class Operation(Expression):
    operator: Operator
    left: Expression
    right: Expression


PI = Number(math.pi)


def _to_node(operand: Operand) -> Expression:
    return operand if isinstance(operand, Expression) else Number(float(operand))


def _make_call_builder(name: str) -> Callable[[Expression], Expression]:
    return lambda x: Call(name, x)


LIBRARY: dict[str, Callable[[Expression], Expression]] = {
    "linear": lambda x: x,
    "square": lambda x: x**2,
    "cube": lambda x: x**3,
    "fourth_power": lambda x: x**4,
    "inverse": lambda x: 1 / x,
    "inverse_square": lambda x: 1 / x**2,
    "inverse_cube": lambda x: 1 / x**3,
    "inverse_sqrt": lambda x: 1 / Call("sqrt", x),
    "three_halves_power": lambda x: x**1.5,
    **{name: _make_call_builder(name) for name in PRIMITIVES},
    "gaussian": lambda x: Call("exp", -(x**2)),
    "lorentzian": lambda x: 1 / (1 + x**2),
    "sigmoid": lambda x: 1 / (1 + Call("exp", -x)),
    "softplus": lambda x: Call("log", 1 + Call("exp", x)),
    "sinc": lambda x: Call("sin", x) / x,
    "cot": lambda x: 1 / Call("tan", x),
    "sech": lambda x: 1 / Call("cosh", x),
}
"""Unary functions, simplest first. Each builds a tree that calls only `PRIMITIVES`."""

TYPED_FUNCTIONS: dict[str, Callable[[Expression], Expression]] = {
    **LIBRARY,
    "log10": lambda x: Call("log", x) / Call("log", Number(10.0)),
}
"""What typed text may call. A search or an edge has no use for a multiple of `log`."""


def get_children(node: Expression) -> tuple[Expression, ...]:
    match node:
        case Operation(_, left, right):
            return left, right
        case Call(_, argument) | Negation(argument):
            return (argument,)
    return ()


def iter_nodes(expression: Expression) -> Iterator[Expression]:
    """Yield every node in pre-order."""
    stack = [expression]
    while stack:
        yield (node := stack.pop())
        stack.extend(reversed(get_children(node)))


def count_nodes(expression: Expression) -> int:
    """Return the number of nodes in `expression`."""
    return sum(1 for _ in iter_nodes(expression))


def collect_variables(expressions: Iterable[Expression]) -> tuple[str, ...]:
    """Return the variable names in order of first use."""
    nodes = (node for expression in expressions for node in iter_nodes(expression))
    return tuple(dict.fromkeys(node.name for node in nodes if isinstance(node, Variable)))


def collect_constants(expressions: Iterable[Expression]) -> dict[str, float]:
    """Return the constants' values by name, in order of first use."""
    nodes = (node for expression in expressions for node in iter_nodes(expression))
    return {node.name: node.value for node in nodes if isinstance(node, Constant)}


def find_linear_constants(expressions: Collection[Expression], names: Iterable[str]) -> set[str]:
    """Return a maximal subset of the constants `names` in which all expressions are affine."""
    linear: set[str] = set()
    for name in names:
        if all(_compute_degree(tree, linear | {name}) <= 1 for tree in expressions):
            linear.add(name)
    return linear


def _compute_degree(node: Expression, names: Collection[str]) -> int:
    """Return the degree of `node` in the constants `names`. Any value above 1 means nonlinear."""
    degrees = [_compute_degree(child, names) for child in get_children(node)]
    match node:
        case Constant(name, _):
            return int(name in names)
        case Negation() | Operation("+" | "-", _, _):
            return max(degrees)
        case Operation("*", _, _):
            return sum(degrees)
        case Operation("/", _, _):
            return degrees[0] + 2 * degrees[1]
    return 2 * any(degrees)


def map_leaves(
    expression: Expression, transform_leaf: Callable[[Expression], Expression]
) -> Expression:
    """Return the tree with `transform_leaf` applied to each variable, number and constant."""
    match expression:
        case Operation(operator, left, right):
            return Operation(
                operator, map_leaves(left, transform_leaf), map_leaves(right, transform_leaf)
            )
        case Call(function, argument):
            return Call(function, map_leaves(argument, transform_leaf))
        case Negation(argument):
            return Negation(map_leaves(argument, transform_leaf))
    return transform_leaf(expression)


def substitute_variables(expression: Expression, variables: Mapping[str, Expression]) -> Expression:
    """Replace each variable that is a key of `variables` with its expression."""
    return map_leaves(
        expression,
        lambda leaf: variables.get(leaf.name, leaf) if isinstance(leaf, Variable) else leaf,
    )


def with_constants(expression: Expression, values: Mapping[str, float]) -> Expression:
    """Return `expression` with the constants named in `values` updated."""

    def transform_leaf(leaf: Expression) -> Expression:
        if isinstance(leaf, Constant) and leaf.name in values:
            return Constant(leaf.name, float(values[leaf.name]))
        return leaf

    return map_leaves(expression, transform_leaf)
