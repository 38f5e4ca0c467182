"""An expression on torch tensors: the definition that the compiled tape mirrors."""

import operator
from collections.abc import Mapping

import torch
from torch import Tensor

from kan_engine.spec.expression import (
    Call,
    Constant,
    Expression,
    Negation,
    Number,
    Operation,
    Variable,
)

_OPERATORS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "**": operator.pow,
}


def evaluate_expression(
    expression: Expression,
    variables: Mapping[str, Tensor],
    constants: Mapping[str, Tensor] | None = None,
) -> Tensor:
    """Evaluate with broadcasting and autograd. The result is a scalar if no variable is read.

    A constant that is not in `constants` has its value in the tree.
    """

    def evaluate_node(node: Expression) -> Tensor:
        match node:
            case Variable(name):
                return variables[name]
            case Constant(name, _) if constants and name in constants:
                return constants[name]
            case Number(value) | Constant(_, value):
                # A scalar tensor adopts the dtype and device of whatever it meets.
                return torch.tensor(value, dtype=torch.float64)
            case Negation(argument):
                return -evaluate_node(argument)
            case Call(function, argument):
                return getattr(torch, function)(evaluate_node(argument))
            case Operation(sign, left, right):
                return _OPERATORS[sign](evaluate_node(left), evaluate_node(right))
        raise TypeError(f"{node!r} is not an expression.")

    return evaluate_node(expression)
