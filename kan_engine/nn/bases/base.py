"""The interface of a basis."""

from abc import ABC, abstractmethod
from typing import ClassVar

from torch import Tensor, nn

from kan_engine.expressions.graph import Value
from kan_engine.spec.network import NetworkSpec


class Basis(nn.Module, ABC):
    """Fixed univariate functions on [-1, 1]. An edge is a linear combination of them.

    A subclass's name in lower case is its key in `spec.network.BASES`, which holds what the API
    must know about it without importing torch.
    """

    classes_by_name: ClassVar[dict[str, type["Basis"]]] = {}

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        Basis.classes_by_name[cls.__name__.lower()] = cls

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__()
        self.size = spec.basis_size

    @abstractmethod
    def forward(self, z: Tensor) -> Tensor:
        """Map (...) to (..., size)."""

    @abstractmethod
    def compute_derivatives(self, z: Tensor) -> Tensor:
        """Return the derivative of `forward` with respect to `z`, (..., size)."""

    @abstractmethod
    def export(self, z: Value) -> Value:
        """Add `forward` to the export graph of `z` (rows, inputs, 1)."""
