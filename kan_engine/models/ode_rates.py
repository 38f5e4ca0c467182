"""A vector field's rates and their Jacobian, in the user's units."""

import numpy as np
import torch

from kan_engine.arrays import Array, as_array
from kan_engine.data.ode_scaling import OdeScaling
from kan_engine.kernels.tape import compile_tape, differentiate_tape
from kan_engine.networks.vector_field import VectorField
from kan_engine.spec.base import InputError
from kan_engine.spec.expression import Variable
from kan_engine.spec.simulation import MAX_VALUES

CHUNK_ROWS = 8192
MAX_LINEARIZED_ELEMENTS = 4_000_000
"""Rows x states x weights in one call of `linearize`, which also differentiates by the weights."""


@np.errstate(all="ignore")
def evaluate_rates(
    field: VectorField, scaling: OdeScaling, points: Array, with_jacobians: bool
) -> tuple[Array, Array | None]:
    """Return the rates (rows, states) at `points`, and the Jacobians (rows, states, variables)."""
    scaling.check_domain(points)
    x = torch.from_numpy(scaling.transform_values(points)).to(field.weights)
    scaled_rates = np.concatenate([as_array(field.evaluate(part)) for part in x.split(CHUNK_ROWS)])
    rates = scaling.invert_rates(scaled_rates, points)
    if not with_jacobians:
        return rates, None
    if (size := points.size * field.output_count) > MAX_VALUES:
        raise InputError(
            "simulation_too_large",
            f'"derivatives" would hold {size:,} values, and the limit is {MAX_VALUES:,}. '
            "Send fewer rows.",
        )
    row_count = MAX_LINEARIZED_ELEMENTS // (field.output_count * (len(field.weights) + 1)) + 1
    parts = [field.linearize(part, field.weights.detach()) for part in x.split(row_count)]
    jacobians = np.concatenate([as_array(part.input_jacobian.permute(2, 1, 0)) for part in parts])
    rate_scales = scaling.compute_state_scales(points) / scaling.time_scale
    jacobians *= rate_scales[:, :, None] / scaling.scale
    for name, transform in scaling.transforms.items():
        index = scaling.variables.index(name)
        tape = compile_tape([transform.build_derivative(Variable(name))], [name])
        slopes, curvatures, _ = differentiate_tape(tape, np.zeros(0), points.T[[index]])
        jacobians[:, :, index] *= slopes.T
        if index < scaling.state_count:  # The rate's own scale depends on the state.
            jacobians[:, index, index] -= rates[:, index] * curvatures[0, 0] / slopes[0]
    return rates, jacobians
