"""Rates written as expressions in the user's units, as a function of scaled variables."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from kan_engine.arrays import Array, as_array
from kan_engine.data.ode_scaling import OdeScaling
from kan_engine.kernels.device_tape import DeviceTape
from kan_engine.networks.formula import Formula
from kan_engine.nn.derivatives import Linearization
from kan_engine.spec.expression import (
    Constant,
    Expression,
    Variable,
    collect_constants,
    map_leaves,
    with_constants,
)


class KnownRates(Formula):
    """One expression a state. Its weights are the constants, each divided by its scale."""

    def __init__(
        self,
        expressions: Sequence[Expression],
        scaling: OdeScaling,
        constant_scales: Array | None = None,
        error_floors: Array | None = None,
    ) -> None:
        names = collect_constants(expressions)
        constant_scales = np.ones(len(names)) if constant_scales is None else constant_scales
        scaled = _scale_expressions(
            expressions, scaling, dict(zip(names, constant_scales.tolist(), strict=True))
        )
        super().__init__(scaled, scaling.variables)
        self.constant_scales = constant_scales
        self.scaling = scaling
        self.error_floors = error_floors
        """Each state's `ErrorControl.floors`. With them, and no network, the solver is implicit."""
        self._unscaled_expressions = tuple(expressions)
        self._device_tapes: dict[torch.device, DeviceTape] = {}

    def forward(self, x: Tensor, weights: Tensor | None = None) -> Tensor:
        if x.is_cpu:
            return super().forward(x, weights)
        weights = self.weights if weights is None else weights
        return self._get_device_tape(x.device).evaluate(x, weights.to(x))

    def linearize(self, x: Tensor, weights: Tensor) -> Linearization:
        if x.is_cpu:
            return super().linearize(x, weights)
        return self._get_device_tape(x.device).linearize(x, weights.to(x))

    def balance_scales(self, x: Tensor) -> "KnownRates":
        """Rescale the constants so that the rates at `x` are equally sensitive to each."""
        weight_jacobian = as_array(
            self.linearize(x.cpu().double(), self.weights.cpu()).weight_jacobian
        )
        sensitivities = np.sqrt(
            np.mean(np.nan_to_num(weight_jacobian, posinf=0, neginf=0) ** 2, axis=(1, 2))
        )
        values = np.abs(self.constant_values)
        # A constant that has no effect yet, or a saturated one, is scaled by its magnitude.
        scales = np.where(
            sensitivities > 1e-100, self.constant_scales / np.maximum(sensitivities, 1e-100), np.inf
        )
        scales = np.minimum(scales, np.where(values > 0, 1e6 * values, np.inf))
        return KnownRates(
            self.expressions, self.scaling, np.where(np.isfinite(scales), scales, 1.0)
        )

    @property
    def constant_values(self) -> Array:
        """The constants in the user's units, in the order of `constant_names`."""
        return as_array(self.weights) * self.constant_scales

    @property
    def expressions(self) -> tuple[Expression, ...]:
        """In the user's units, with the constants as they are now."""
        values = dict(zip(self.constant_names, self.constant_values, strict=True))
        return tuple(
            with_constants(expression, values) for expression in self._unscaled_expressions
        )

    def _get_device_tape(self, device: torch.device) -> DeviceTape:
        if device not in self._device_tapes:
            self._device_tapes[device] = DeviceTape(self.tape, device)
        return self._device_tapes[device]


def _scale_expressions(
    rates: Sequence[Expression], scaling: OdeScaling, scales: dict[str, float]
) -> list[Expression]:
    def unscale_leaf(leaf: Expression) -> Expression:
        if isinstance(leaf, Variable):
            return scaling.column_scalings[leaf.name].invert_expression(leaf)
        if isinstance(leaf, Constant):
            return Constant(leaf.name, leaf.value / scales[leaf.name]) * scales[leaf.name]
        return leaf

    return [
        map_leaves(scaling.transform_rate_expression(index, rate), unscale_leaf)
        for index, rate in enumerate(rates)
    ]
