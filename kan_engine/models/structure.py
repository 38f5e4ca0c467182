"""The networks in a model, and the quantities that their inputs and outputs represent."""

from typing import NamedTuple, Self

from kan_engine.data.column_scaling import ColumnScaling
from kan_engine.data.ode_scaling import OdeScaling
from kan_engine.networks.network import Network


class Port(NamedTuple):
    """A network's input or output, whose value is (`expression` - `shift`) / `scale`."""

    label: str
    column: str
    expression: str
    shift: float
    scale: float

    @classmethod
    def from_scaling(cls, label: str, column: str, scaling: ColumnScaling) -> Self:
        if scaling.is_linear:
            shift = (scaling.shift - scaling.offset) / scaling.slope
            return cls(label, column, label, shift, scaling.scale / scaling.slope)
        return cls(label, column, _format_transform(column, scaling), scaling.shift, scaling.scale)

    @classmethod
    def from_rate(cls, state: str, scaling: OdeScaling) -> Self:
        transform = scaling.transforms.get(state)
        expression = f"d({_format_transform(state, transform) if transform else state})/dt"
        scale = float(scaling.rate_scale[scaling.variables.index(state)])
        return cls(f"d({state})/dt", state, expression, 0.0, scale)


class ModelStructure(NamedTuple):
    networks: list[Network]
    """Several for an ensemble, and none for a formula."""
    inputs: list[Port]
    outputs: list[Port]


def _format_transform(column: str, scaling: ColumnScaling) -> str:
    slope = "" if scaling.slope == 1 else f"{scaling.slope:.6g}*"
    offset = f" {'+-'[scaling.offset < 0]} {abs(scaling.offset):.6g}" if scaling.offset else ""
    return f"{scaling.nonlinearity}({slope}{column}{offset})"
