"""The inverse hyperbolic sine: linear near zero, and logarithmic far from it on both sides."""

from kan_engine.data.transforms.base import Transform
from kan_engine.spec.expression import Call, Expression


class AsinhTransform(Transform):
    value_range = (-700.0, 700.0)

    def build_expression(self, argument: Expression) -> Expression:
        return Call("asinh", argument)

    def build_derivative(self, argument: Expression) -> Expression:
        return 1 / Call("sqrt", 1 + argument**2)

    def build_inverse(self, value: Expression) -> Expression:
        return Call("sinh", value)
