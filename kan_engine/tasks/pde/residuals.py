"""The residuals of a stored solution at any points."""

import numpy as np
import torch

from kan_engine.arrays import FloatArray
from kan_engine.models.pde import PdeModel
from kan_engine.tasks.pde.collocation import compute_term_weights
from kan_engine.tasks.pde.problem import PdeProblem
from kan_engine.tasks.pde.solution import Solution


@torch.no_grad()
def compute_residuals(model: PdeModel, cells: FloatArray) -> FloatArray:
    """Return each equation's residual over the size of its terms, as (rows, equations).

    Args:
        cells: (rows, coordinates), in the order of `model.task.coordinates`.
    """
    task, report = model.task, model.report
    problem = PdeProblem(task, torch.device("cpu"))
    constants = problem.to_tensor([report.constants[name].value for name in problem.constant_names])
    residuals = np.empty((len(cells), len(task.equations)))
    for (network, scaling), rows in model.iter_window_rows(cells):
        interior = problem.create_window(scaling).regions[0]
        block = interior.build_block(problem.to_tensor(cells[rows].T.copy()))
        solution = Solution(network, scaling, constants)
        values, weights = compute_term_weights(block, solution, problem.config.collocation)
        residuals[rows] = (values * weights).numpy().T
    return residuals
