"""The per-layer statistics that a model stores in place of its training rows."""

from typing import NamedTuple

from torch import Tensor

MAX_ROWS = 1024
"""The maximum sample size from which an attribution is computed."""


class LayerAttribution(NamedTuple):
    """A part's importance is the first-order change in the outputs when it is held at its mean.

    It is a root mean square, relative to the outputs' standard deviation. So it does not depend on
    the scale of a hidden node, and a constant factor has importance 0, however large it is.
    """

    quantiles: Tensor
    """(quantile count, inputs), from each input's minimum to its maximum."""
    edge_importance: Tensor
    """(inputs, sums)."""
    input_importance: Tensor
    """(inputs,): the importance of all of an input's edges together."""
