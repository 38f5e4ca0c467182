"""Forward sensitivities in batched tensor operations, so that they stay on a GPU.

These mirror the functions of the same names in `kernels.ode`. All steps are differentiated
at once and chained by a parallel prefix scan, so the number of kernel launches is logarithmic in
the length of a segment.
"""

import torch
from torch import Tensor

from kan_engine.kernels.tableau import Tableau


def differentiate_steps(
    tableau: Tableau, sizes: Tensor, weight_jacobian: Tensor, state_jacobian: Tensor
) -> tuple[Tensor, Tensor]:
    """Each step's Jacobians: (steps, states, weights), and (steps, states, states) by its start.

    The arguments are the Jacobians of the rates, as (steps, stages, states, columns).
    """
    a, (step_count, stage_count, state_count, _) = tableau.a.tolist(), state_jacobian.shape
    identity = torch.eye(state_count, dtype=sizes.dtype, device=sizes.device)
    # The derivatives of the step's end by each stage's point, and by each stage's rates.
    point_jacobians, rate_jacobians = {stage_count: identity.expand(step_count, -1, -1)}, []
    for stage in reversed(range(stage_count)):
        rate_jacobians.append(
            sizes[:, None, None] * combine_later_stages(a, stage, point_jacobians)
        )
        point_jacobians[stage] = rate_jacobians[-1] @ state_jacobian[:, stage]
    step_weight_jacobian = torch.cat(rate_jacobians[::-1], dim=2) @ weight_jacobian.flatten(1, 2)
    return step_weight_jacobian, torch.stack(list(point_jacobians.values())).sum(dim=0)


def combine_later_stages(
    a: list[list[float]], stage: int, point_jacobians: dict[int, Tensor]
) -> Tensor:
    """The sum of a[later][stage] * point_jacobians[later]: a transposed Runge-Kutta stage."""
    (coefficient, first), *others = (
        (a[later][stage], jacobian) for later, jacobian in point_jacobians.items()
    )
    total = coefficient * first
    for coefficient, term in others:
        if term.is_cpu:  # Rounding each product keeps results independent of fused multiply-add.
            total += coefficient * term
        elif coefficient:
            total.add_(term, alpha=coefficient)
    return total


def propagate_sensitivities(
    weight_jacobian: Tensor,
    start_jacobian: Tensor,
    is_first: Tensor,
    previous: Tensor | None,
    length: int,
) -> Tensor:
    """(steps, states, weights + states): each step's end by the weights and its segment's start.

    `is_first` (steps) marks the first step of each segment, `previous` is the result for the step
    before these, and `length` is the most steps in a segment.
    """
    is_first = is_first[:, None, None]
    sensitivities = torch.cat([weight_jacobian, start_jacobian.where(is_first, 0.0)], dim=2)
    transition = start_jacobian.masked_fill(is_first, 0.0)
    if previous is not None:
        sensitivities[0] += transition[0] @ previous
    for level in range((min(length, len(sensitivities)) - 1).bit_length()):
        distance = 2**level
        sensitivities[distance:] += transition[distance:] @ sensitivities[:-distance]
        transition[distance:] = transition[distance:] @ transition[:-distance]
    return sensitivities
