"""The sine, for the calendar cycles of a datetime column. It has no inverse."""

from kan_engine.data.transforms.base import Transform
from kan_engine.spec.expression import Call, Expression


class SineTransform(Transform):
    def build_expression(self, argument: Expression) -> Expression:
        return Call("sin", argument)

    def build_derivative(self, argument: Expression) -> Expression:
        return Call("cos", argument)
