"""A new transform: the square root."""

from kan_engine.data.transforms.base import Transform
from kan_engine.spec.expression import Call


class SqrtTransform(Transform):
    requires_positive_argument = True
    reduces_skewness = True

    def build_expression(self, argument):
        return Call("sqrt", argument)

    def build_derivative(self, argument):
        return 0.5 / Call("sqrt", argument)

    def build_inverse(self, value):
        return value**2
