"""Requests for figures."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from kan_engine.spec.base import ColumnName, Spec

DEFAULT_BAND_COVERAGE = 0.95

AxisScale = Literal["auto", "linear", "log"]
ImageFormat = Literal["svg", "png", "pdf"]
Theme = Literal["light", "dark"]
_ColumnNames = Annotated[
    tuple[ColumnName, ...],
    Field(max_length=100),
    BeforeValidator(lambda names: (names,) if isinstance(names, str) else names),
]


class CurveSpec(Spec):
    """What a curve figure shows."""

    x: _ColumnNames = ()
    """The inputs, with one panel for each. Default: the most important ones, or an ODE's time."""
    y: _ColumnNames = ()
    """The targets or states. Default: all."""
    xscale: AxisScale = "auto"
    """`auto` is logarithmic for values that span decades. Zero stays visible on this axis."""
    yscale: AxisScale = "auto"
    interval: float = Field(default=DEFAULT_BAND_COVERAGE, gt=0, lt=1)
    """The coverage of the bands."""
