"""A field: one quantity on a 1-D grid, with a state for each point."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Literal

from pydantic import Field

from kan_engine.spec.base import Spec
from kan_engine.spec.expression import Constant, Expression, Number, Variable

MAX_FIELD_POINTS = 256
DIFFUSION_CONSTANT = "diffusion"
"""The name of a field's diffusion coefficient, when it is fitted."""


class FieldSpec(Spec):
    """The states are one quantity along an even 1-D grid: du/dt = diffusion u_xx + KAN(u)."""

    spacing: Annotated[float, Field(ge=1e-100, le=1e100)]
    """Between neighbouring states."""
    diffusion: Annotated[float, Field(ge=0)] | None = None
    """Null fits it."""
    boundary: Literal["periodic", "insulated", "fixed"] = "periodic"
    """Periodic: the first state follows the last. Fixed: those two keep their starting values."""


def build_diffusion_rates(
    field: FieldSpec, states: Sequence[str], guesses: Mapping[str, float]
) -> tuple[Expression, ...]:
    """Central differences. An insulated end mirrors its neighbour."""
    u = [Variable(name) for name in states]
    padded = [u[-1], *u, u[0]] if field.boundary == "periodic" else [u[1], *u, u[-2]]
    coefficient: Expression = Constant(DIFFUSION_CONSTANT, guesses.get(DIFFUSION_CONSTANT, 0.0))
    if field.diffusion is not None:
        coefficient = Number(field.diffusion)
    rates = [
        coefficient / field.spacing**2 * (left - 2 * middle + right)
        for left, middle, right in zip(padded, padded[1:], padded[2:], strict=False)
    ]
    if field.boundary == "fixed":
        rates[0] = rates[-1] = Number(0.0)
    return tuple(rates)
