"""The interface of a transform: a function of one variable, defined by expression trees."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from kan_engine.arrays import FloatArray
from kan_engine.spec.expression import (
    PRIMITIVES,
    Call,
    Expression,
    Negation,
    Number,
    Operation,
    Variable,
)

type ArrayFunction = Callable[[FloatArray], Any]

_ARGUMENT = Variable("x")
_OPERATORS = {"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide, "**": np.power}


class Transform(ABC):
    """A stateless function f, with its derivative and its inverse.

    A subclass builds the expressions. Array values, exports, formulas and plot labels are all
    derived from them, so they cannot disagree.
    """

    requires_positive_argument: ClassVar[bool] = False
    """If true, a scaling clips the argument to its `floor`, so that every input has a value."""
    reduces_skewness: ClassVar[bool] = False
    """If true, the table search tries f on skewed inputs, shifted to be positive."""
    value_range: ClassVar[tuple[float, float]] = (-math.inf, math.inf)
    """The inverse clips its argument to this range, outside which it would overflow."""

    @abstractmethod
    def build_expression(self, argument: Expression) -> Expression:
        """Return f(argument)."""

    @abstractmethod
    def build_derivative(self, argument: Expression) -> Expression:
        """Return f'(argument)."""

    def build_inverse(self, value: Expression) -> Expression:
        """Return the x for which f(x) = value. Only targets and ODE variables need it."""
        raise NotImplementedError(f"{type(self).__name__} has no inverse.")

    def compute_values(self, arguments: FloatArray) -> FloatArray:
        return self._forward_function(arguments)

    def compute_derivatives(self, arguments: FloatArray) -> FloatArray:
        return np.broadcast_to(self._derivative_function(arguments), np.shape(arguments))

    def compute_inverse(self, values: FloatArray) -> FloatArray:
        low, high = self.value_range
        return self._inverse_function(np.minimum(np.maximum(values, low), high))

    @cached_property
    def _forward_function(self) -> ArrayFunction:
        return _compile_expression(self.build_expression(_ARGUMENT))

    @cached_property
    def _derivative_function(self) -> ArrayFunction:
        return _compile_expression(self.build_derivative(_ARGUMENT))

    @cached_property
    def _inverse_function(self) -> ArrayFunction:
        return _compile_expression(self.build_inverse(_ARGUMENT))


def _compile_expression(node: Expression) -> ArrayFunction:
    """Return a NumPy function of the expression's one variable."""
    match node:
        case Variable():
            return lambda x: x
        case Number(value):
            return lambda x: value
        case Negation(argument):
            return _compile_expression(-1.0 * argument)
        case Call(name, argument):
            outer, inner = getattr(np, PRIMITIVES[name].numpy), _compile_expression(argument)
            return lambda x: outer(inner(x))
        case Operation(symbol, left, right):
            combine = _OPERATORS[symbol]
            compute_left, compute_right = _compile_expression(left), _compile_expression(right)
            return lambda x: combine(compute_left(x), compute_right(x))
    raise TypeError(f"A transform cannot contain the fitted constant {node!r}.")
