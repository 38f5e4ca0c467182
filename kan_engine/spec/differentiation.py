"""Symbolic differentiation of expression trees."""

from collections.abc import Callable

from kan_engine.spec.expression import Call, Expression, Negation, Number, Operation

ZERO, ONE = Number(0.0), Number(1.0)

_DERIVATIVES: dict[str, Callable[[Expression], Expression]] = {
    "exp": lambda x: Call("exp", x),
    "log": lambda x: 1 / x,
    "sqrt": lambda x: 0.5 / Call("sqrt", x),
    "sin": lambda x: Call("cos", x),
    "cos": lambda x: -Call("sin", x),
    "tan": lambda x: 1 + Call("tan", x) ** 2,
    "asin": lambda x: (1 - x**2) ** -0.5,
    "acos": lambda x: -((1 - x**2) ** -0.5),
    "atan": lambda x: 1 / (1 + x**2),
    "sinh": lambda x: Call("cosh", x),
    "cosh": lambda x: Call("sinh", x),
    "tanh": lambda x: 1 - Call("tanh", x) ** 2,
    "asinh": lambda x: (x**2 + 1) ** -0.5,
    "acosh": lambda x: (x**2 - 1) ** -0.5,
    "atanh": lambda x: 1 / (1 - x**2),
    "abs": lambda x: Call("sign", x),
    "sign": lambda x: ZERO,
}
"""The derivative of each of `PRIMITIVES`, as a function of its argument."""


def differentiate_expression(
    expression: Expression, differentiate_leaf: Callable[[Expression], Expression]
) -> Expression:
    """Apply the chain rule. Terms that are `ZERO` are dropped, and equal subtrees are shared.

    Args:
        differentiate_leaf: Returns the derivative of a variable, number or constant.
    """

    def differentiate_node(node: Expression) -> Expression:
        match node:
            case Negation(argument):
                return _subtract(ZERO, differentiate_node(argument))
            case Call(function, argument):
                return _multiply(_DERIVATIVES[function](argument), differentiate_node(argument))
            case Operation(_, left, right):
                return _differentiate_operation(
                    node, differentiate_node(left), differentiate_node(right)
                )
        return differentiate_leaf(node)

    return differentiate_node(expression)


def compute_partial_derivative(expression: Expression, leaf: Expression) -> Expression:
    """Differentiate with respect to the variable or constant `leaf`."""
    return differentiate_expression(expression, lambda other: ONE if other == leaf else ZERO)


def _differentiate_operation(
    node: Operation, left_derivative: Expression, right_derivative: Expression
) -> Expression:
    left, right = node.left, node.right
    match node.operator:
        case "+":
            return _add(left_derivative, right_derivative)
        case "-":
            return _subtract(left_derivative, right_derivative)
        case "*":
            return _add(_multiply(left_derivative, right), _multiply(left, right_derivative))
        case "/":
            numerator = _subtract(left_derivative, _multiply(node, right_derivative))
            return ZERO if numerator == ZERO else numerator / right
    exponent = Number(right.value - 1) if isinstance(right, Number) else right - 1
    power = ONE if exponent == ZERO else left if exponent == ONE else left**exponent
    return _add(
        _multiply(_multiply(right, power), left_derivative),
        _multiply(node * Call("log", left), right_derivative),
    )


def _add(left: Expression, right: Expression) -> Expression:
    return right if left == ZERO else left if right == ZERO else left + right


def _subtract(left: Expression, right: Expression) -> Expression:
    return left if right == ZERO else -right if left == ZERO else left - right


def _multiply(left: Expression, right: Expression) -> Expression:
    if ZERO in (left, right):
        return ZERO
    return right if left == ONE else left if right == ONE else left * right
