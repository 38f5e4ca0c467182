"""Build the basis that a network spec names. Importing a basis's module registers its class."""

from kan_engine.nn.bases import bspline, rbf  # noqa: F401
from kan_engine.nn.bases.base import Basis
from kan_engine.spec.network import NetworkSpec


def make_basis(spec: NetworkSpec) -> Basis:
    return Basis.classes_by_name[spec.basis](spec)
