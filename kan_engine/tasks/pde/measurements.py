"""The measured values of an inverse problem, as residuals beside those of the equations."""

import math
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from kan_engine.arrays import IndexArray, as_array
from kan_engine.spec.base import InputError
from kan_engine.stats.likelihood import Likelihood, Measurements, select_likelihood
from kan_engine.tasks.pde.blocks import AffineBlock
from kan_engine.tasks.pde.objective import WeightedBlock
from kan_engine.tasks.pde.problem import PdeProblem
from kan_engine.tasks.pde.solution import Solution

MIN_RELATIVE_MISFIT = 1e-12


class Misfit(NamedTuple):
    """How a solution differs from the measurements."""

    block: AffineBlock
    weights: Tensor
    """(1, values). They give each residual the standard deviation `size`."""
    size: float
    """The typical noise, as a fraction of the field's scale."""
    likelihoods: dict[str, Likelihood]

    def weight_block(self, share: float, point_count: int) -> WeightedBlock:
        """Give the mean squared misfit `share` times the weight of an equation's."""
        factor = math.sqrt(share * point_count / self.weights.numel())
        return WeightedBlock(self.block, self.weights * factor)


class MeasuredValues(NamedTuple):
    """One entry for each cell that has a value, its coordinates and any standard deviation."""

    points: Tensor
    """(coordinates, values)"""
    values: Tensor
    sigmas: Tensor
    """NaN for a field that has no `sigma`."""
    field_indices: IndexArray
    row_indices: IndexArray
    loss: str

    @classmethod
    def from_frame(cls, problem: PdeProblem, frame: pd.DataFrame, loss: str) -> Self:
        task = problem.task

        def read_columns(*names: str) -> np.ndarray:
            return frame[list(names)].to_numpy(float, na_value=np.nan).T

        points, parts = read_columns(*task.coordinates), []
        for name in task.measured or ():
            columns = read_columns(name, task.sigma.get(name, name))
            rows = np.flatnonzero(np.isfinite(np.vstack([points, columns])).all(axis=0))
            sigmas = columns[1, rows] if name in task.sigma else np.full(len(rows), np.nan)
            field_indices = np.full(len(rows), task.fields.index(name))
            parts.append((columns[0, rows], sigmas, field_indices, rows))
        values, sigmas, field_indices, rows = map(np.concatenate, zip(*parts, strict=True))
        if len(values) <= len(problem.constant_names):
            raise InputError(
                "too_few_rows",
                f"{len(values)} value(s) have all their coordinates, which is too few for "
                f"{len(problem.constant_names)} constant(s). Add measurements.",
            )
        tensors = map(problem.to_tensor, (points[:, rows], values, sigmas))
        return cls(next(tensors), next(tensors), next(tensors), field_indices, rows, loss)

    def get_field_values(self, field_index: int) -> Tensor:
        return self.values[torch.from_numpy(self.field_indices == field_index)]

    def subsample(self, max_count: int) -> Self:
        if len(self.values) <= max_count:
            return self
        kept = np.sort(np.random.default_rng(0).choice(len(self.values), max_count, replace=False))
        indices = torch.from_numpy(kept)
        return self._replace(
            points=self.points[:, indices],
            values=self.values[indices],
            sigmas=self.sigmas[indices],
            field_indices=self.field_indices[kept],
            row_indices=self.row_indices[kept],
        )

    def iter_fields(self, problem: PdeProblem) -> Iterator[tuple[str, IndexArray]]:
        """Yield the name of each measured field, with the indices of its values."""
        for index in np.unique(self.field_indices):
            yield problem.system.fields[index], np.flatnonzero(self.field_indices == index)

    def compute_misfit(self, problem: PdeProblem, solution: Solution, is_fitted: bool) -> Misfit:
        """Weight each value by its noise, which is selected only once the solution `is_fitted`."""
        task, field_count = problem.task, len(problem.system.fields)
        mask = problem.to_tensor(self.field_indices == np.arange(field_count)[:, None])[None]
        block = AffineBlock.from_targets(self.points, problem.value_space, mask, self.values)
        jets = solution.compute_jets(self.points, problem.value_space)
        observed, predicted = as_array(self.values), as_array((jets * mask).sum(dim=(0, 1)))
        scales = np.array(solution.scaling.field_scales)[self.field_indices]
        weights, likelihoods, stds = np.empty(len(observed)), {}, np.empty(len(observed))
        for name, indices in self.iter_fields(problem):
            measurements = Measurements(
                observed[indices],
                task.noise if is_fitted else "constant",
                self.loss if is_fitted else "squared",
                as_array(self.sigmas)[indices] if name in task.sigma else None,
                as_array(self.points).T[indices],
                len(problem.constant_names),
            )
            likelihood = likelihoods[name] = select_likelihood(measurements, predicted[indices])
            stds[indices] = np.maximum(likelihood.stds, MIN_RELATIVE_MISFIT * scales[indices])
            weights[indices] = np.sqrt(likelihood.robust_weights) / stds[indices]
        size = float(np.mean((stds / scales) ** -2) ** -0.5)
        return Misfit(block, problem.to_tensor(weights * size)[None], size, likelihoods)
