"""The identity, which leaves a scaling affine."""

from kan_engine.data.transforms.base import Transform
from kan_engine.spec.expression import Expression, Number


class LinearTransform(Transform):
    def build_expression(self, argument: Expression) -> Expression:
        return argument

    def build_derivative(self, argument: Expression) -> Expression:
        return Number(1.0)

    def build_inverse(self, value: Expression) -> Expression:
        return value
