"""The natural logarithm, for values of one sign that span orders of magnitude."""

import math

from kan_engine.data.transforms.base import Transform
from kan_engine.spec.expression import Call, Expression


class LogTransform(Transform):
    requires_positive_argument = True
    reduces_skewness = True
    value_range = (-math.inf, 700.0)

    def build_expression(self, argument: Expression) -> Expression:
        return Call("log", argument)

    def build_derivative(self, argument: Expression) -> Expression:
        return 1 / argument

    def build_inverse(self, value: Expression) -> Expression:
        return Call("exp", value)
