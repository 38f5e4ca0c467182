"""The interface of a loss: an M-estimator for iteratively reweighted least squares (IRLS)."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

type Values = Any
"""A NumPy array or a tensor of any shape. A result has the type and shape of its argument."""


class Loss(ABC):
    """An even function of a residual that equals the squared residual near zero.

    A loss has no state. `scale` is the standard deviation of the inlying residuals: a number, or
    an array that broadcasts against `residuals`, such as one entry for each member of a batch.
    Implementations are elementwise and never branch on values, so CUDA graphs can capture them.
    """

    name: ClassVar[str]
    is_robust: ClassVar[bool] = True
    """False if every IRLS weight is 1, so that callers can skip reweighting."""

    @abstractmethod
    def compute_values(self, residuals: Values, scale: Values = 1.0) -> Values:
        """Return the loss of each residual."""

    @abstractmethod
    def compute_weights(self, residuals: Values, scale: Values = 1.0) -> Values:
        """Return the IRLS weight of each squared residual: d loss / d residual**2, in (0, 1].

        A least-squares step multiplies residuals and Jacobian rows by its square root.
        """


def compute_log1p(values: Values) -> Values:
    """Return log(1 + values), with the array library that `values` belongs to."""
    if hasattr(values, "log1p"):
        return values.log1p()
    return values.__array_namespace__().log1p(values)
