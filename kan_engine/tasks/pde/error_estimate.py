"""Estimate a solution's error by solving the linearised equations for it (defect correction).

The error e of a solution with the residual r satisfies L e = -r, where L is the linearised
operator. An undamped Gauss-Newton step solves that in the network's tangent space. It finds the
smooth part of the error, which L can amplify; the rest is of the size of the remaining residual.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from kan_engine.tasks.pde.collocation import draw_collocation, draw_points
from kan_engine.tasks.pde.objective import ConstantSteps, PdeObjective
from kan_engine.tasks.pde.problem import PdeProblem, Window
from kan_engine.tasks.pde.solution import Solution

SAMPLE_POINTS = 4096
RELATIVE_DAMPINGS = (1e-15, 1e-13, 1e-11, 1e-9)
"""As multiples of the largest curvature, tried in turn until the factorisation succeeds."""
ERROR_PER_RESIDUAL = 0.3
"""Of the part that the tangent space cannot represent."""
MIN_RELATIVE_STD = 0.01
"""The error of a field that is nearly constant is relative to this fraction of its scale."""


class ErrorEstimate(NamedTuple):
    """Tensors have one entry a field, in the user's units."""

    corrected: Solution
    mean_squared_errors: Tensor
    means: Tensor
    variances: Tensor

    @property
    def relative_errors(self) -> Tensor:
        min_stds = MIN_RELATIVE_STD * self.corrected.field_scales[:, 0]
        errors = self.mean_squared_errors.sqrt() / self.variances.sqrt().maximum(min_stds)
        return errors.nan_to_num(torch.inf, torch.inf)


def estimate_error(
    problem: PdeProblem, window: Window, solution: Solution, point_count: int
) -> ErrorEstimate:
    """Estimate the error of a forward problem on `window`, given its initial state."""
    generator, config = torch.Generator().manual_seed(point_count), problem.config.collocation
    collocation = draw_collocation(window, solution, point_count, generator, config)
    fixed = ConstantSteps(0 * solution.constants, problem.lower_bounds, problem.upper_bounds)
    objective = PdeObjective(solution, collocation.blocks, fixed)
    unknowns = objective.initial_unknowns
    model, zeros = objective.linearize(unknowns), torch.zeros_like(unknowns)
    curvature = model.jacobian.square().mean(dim=1).max()
    steps = (model.solve(damping * curvature, zeros) for damping in RELATIVE_DAMPINGS)
    step = next((each for each in steps if each is not None), zeros + torch.nan)
    remaining = (model.residuals + step @ model.jacobian).norm() / model.residuals.norm()
    rough_error = ERROR_PER_RESIDUAL * collocation.residual * remaining.nan_to_num(1.0)
    corrected = replace(solution, correction=step[: len(solution.weights)])
    points = draw_points(window.scaling, {}, SAMPLE_POINTS, generator).to(problem.device)
    values, corrected_values = (
        each.compute_jets(points, problem.value_space)[0] for each in (solution, corrected)
    )
    squared_errors = (corrected_values - values).square().mean(dim=1)
    squared_errors += (rough_error * solution.field_scales[:, 0]).square()
    return ErrorEstimate(corrected, squared_errors, values.mean(dim=1), values.var(dim=1))


def combine_estimates(estimates: list[ErrorEstimate], fractions: Tensor) -> ErrorEstimate:
    """Pool the estimates of windows that cover these `fractions` of the domain."""
    _, *columns = zip(*estimates, strict=True)
    squared_errors, means, variances = map(torch.stack, columns)
    mean = fractions @ means
    variance = fractions @ (variances + (means - mean).square())
    return ErrorEstimate(estimates[-1].corrected, fractions @ squared_errors, mean, variance)
