"""One residual expression, evaluated and linearised at the jets of the fields."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kan_engine.expressions.tensors import evaluate_expression
from kan_engine.nn.jets import JetSpace
from kan_engine.spec.differentiation import ZERO, compute_partial_derivative
from kan_engine.spec.expression import (
    Call,
    Constant,
    Expression,
    Negation,
    Operation,
    Variable,
    get_children,
    iter_nodes,
)
from kan_engine.spec.pde_equations import Derivative, collect_derivatives


class TermLinearization(NamedTuple):
    """The residuals of several terms at the same rows, and their derivatives."""

    values: Tensor
    """(terms, rows)"""
    jet_gradients: Tensor
    """(terms, channels, fields, rows)"""
    constant_gradients: Tensor
    """(constants, terms, rows)"""


class Term:
    """An equation or a condition. Parts that depend only on the point are computed once."""

    def __init__(self, text: str, residual: Expression, constant_names: Sequence[str]) -> None:
        """`constant_names` are fitted. Any other constant has its value in the tree."""
        self.text = text
        self._constant_names = constant_names
        self._fixed_parts: dict[str, Expression] = {}
        self._residual = self._extract_fixed_parts(residual)
        self.derivatives = collect_derivatives([residual])
        constants = {n.name: n for n in iter_nodes(self._residual) if isinstance(n, Constant)}
        self._jet_partials = [
            compute_partial_derivative(self._residual, each) for each in self.derivatives
        ]
        self._constant_partials = [
            compute_partial_derivative(self._residual, constants[name])
            if name in constants
            else ZERO
            for name in constant_names
        ]
        self.is_affine = not constants and not collect_derivatives(self._jet_partials)

    def evaluate_fixed_parts(self, coordinates: Mapping[str, Tensor]) -> dict[str, Tensor]:
        parts = self._fixed_parts.items()
        return {name: evaluate_expression(part, coordinates) for name, part in parts}

    def evaluate(
        self, fixed_parts: Mapping[str, Tensor], space: JetSpace, jets: Tensor, constants: Tensor
    ) -> Tensor:
        """Return the residual, (rows,), for `jets` (channels, fields, rows) in the user's units."""
        return evaluate_expression(self._residual, *self._bind(fixed_parts, space, jets, constants))

    def linearize(
        self, fixed_parts: Mapping[str, Tensor], space: JetSpace, jets: Tensor, constants: Tensor
    ) -> TermLinearization:
        """Return the linearisation without its dimension of terms."""
        bindings = self._bind(fixed_parts, space, jets, constants)
        jet_gradients = torch.zeros_like(jets)
        for each, partial in zip(self.derivatives, self._jet_partials, strict=True):
            gradient = evaluate_expression(partial, *bindings) * space.get_factorial(each.orders)
            jet_gradients[space.channels.index(each.orders), each.field_index] = gradient
        constant_gradients = jets.new_empty(len(constants), jets.shape[2])
        for index, partial in enumerate(self._constant_partials):
            constant_gradients[index] = evaluate_expression(partial, *bindings)
        values = evaluate_expression(self._residual, *bindings)
        return TermLinearization(values, jet_gradients, constant_gradients)

    def _bind(
        self, fixed_parts: Mapping[str, Tensor], space: JetSpace, jets: Tensor, constants: Tensor
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        variables = dict(fixed_parts)
        for each in self.derivatives:
            coefficient = jets[space.channels.index(each.orders), each.field_index]
            factor = space.get_factorial(each.orders)
            variables[each.name] = coefficient * factor if factor > 1 else coefficient
        return variables, dict(zip(self._constant_names, constants, strict=True))

    def _extract_fixed_parts(self, node: Expression) -> Expression:
        """Replace each maximal subtree that has a coordinate but no unknown with a variable."""
        if not any(map(self._is_unknown, iter_nodes(node))):
            if not get_children(node) and not isinstance(node, Variable | Constant):
                return node  # A number stays, since the rules of differentiation simplify it.
            self._fixed_parts[name := str(len(self._fixed_parts))] = node
            return Variable(name)
        match node, [self._extract_fixed_parts(child) for child in get_children(node)]:
            case Operation(operator), [left, right]:
                return Operation(operator, left, right)
            case Call(function), [argument]:
                return Call(function, argument)
            case Negation(), [argument]:
                return Negation(argument)
        return node

    def _is_unknown(self, node: Expression) -> bool:
        is_fitted = isinstance(node, Constant) and node.name in self._constant_names
        return is_fitted or isinstance(node, Derivative)
