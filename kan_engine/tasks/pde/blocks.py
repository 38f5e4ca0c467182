"""Residuals that share one set of points, and so one pass through the network."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from kan_engine.nn.jets import JetSpace
from kan_engine.tasks.pde.terms import Term, TermLinearization


class Block(ABC):
    """Its methods take the fields' jets (channels, fields, rows) in the user's units."""

    def __init__(self, points: Tensor, space: JetSpace) -> None:
        self.points = points
        """(coordinates, rows)"""
        self.space = space

    @abstractmethod
    def evaluate(self, jets: Tensor, constants: Tensor) -> Tensor:
        """Return the residuals, (terms, rows)."""

    @abstractmethod
    def linearize(self, jets: Tensor, constants: Tensor) -> TermLinearization: ...


class ExpressionBlock(Block):
    """Equations or conditions as the user typed them."""

    def __init__(
        self, points: Tensor, space: JetSpace, terms: Sequence[Term], coordinates: Sequence[str]
    ) -> None:
        super().__init__(points, space)
        values = dict(zip(coordinates, points, strict=True))
        self._terms = [(term, term.evaluate_fixed_parts(values)) for term in terms]

    def evaluate(self, jets: Tensor, constants: Tensor) -> Tensor:
        return torch.stack(
            [term.evaluate(fixed, self.space, jets, constants) for term, fixed in self._terms]
        )

    def linearize(self, jets: Tensor, constants: Tensor) -> TermLinearization:
        parts = [term.linearize(fixed, self.space, jets, constants) for term, fixed in self._terms]
        values, jet_gradients, constant_gradients = zip(*parts, strict=True)
        return TermLinearization(
            torch.stack(values), torch.stack(jet_gradients), torch.stack(constant_gradients, dim=1)
        )


class AffineBlock(Block):
    """Residuals that are affine in the jets: measurements, and most conditions."""

    def __init__(
        self, points: Tensor, space: JetSpace, coefficients: Tensor, offsets: Tensor
    ) -> None:
        """`coefficients` is (terms, channels, fields, rows), and `offsets` (terms, rows)."""
        super().__init__(points, space)
        self.coefficients, self.offsets = coefficients, offsets

    @classmethod
    def from_targets(
        cls, points: Tensor, space: JetSpace, mask: Tensor, target_jets: Tensor
    ) -> Self:
        """Give each row one residual: the jet entry that `mask` selects, less its target."""
        return cls(points, space, mask[None], -(mask * target_jets).sum(dim=(0, 1))[None])

    @classmethod
    def concatenate(cls, blocks: Sequence[Self]) -> Self:
        """Join the rows of blocks that have the same space and term count."""
        return cls(
            torch.cat([block.points for block in blocks], dim=-1),
            blocks[0].space,
            torch.cat([block.coefficients for block in blocks], dim=-1),
            torch.cat([block.offsets for block in blocks], dim=-1),
        )

    def evaluate(self, jets: Tensor, constants: Tensor) -> Tensor:
        return (self.coefficients * jets).flatten(1, 2).sum(dim=1) + self.offsets

    def linearize(self, jets: Tensor, constants: Tensor) -> TermLinearization:
        constant_gradients = jets.new_zeros(len(constants), *self.offsets.shape)
        return TermLinearization(
            self.evaluate(jets, constants), self.coefficients, constant_gradients
        )
