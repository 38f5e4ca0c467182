"""Training stages of the branch's correction network, and of a given trunk."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from kan_engine.arrays import IndexArray
from kan_engine.networks.deep_operator import DeepOperator
from kan_engine.networks.network import Network
from kan_engine.optim.factory import create_optimizer
from kan_engine.optim.loop import train
from kan_engine.optim.optimizer import Optimizer
from kan_engine.optim.rows import Rows
from kan_engine.optim.soap import Soap
from kan_engine.optim.squared_error import SquaredError
from kan_engine.spec.metrics import StopReason
from kan_engine.spec.network import NetworkSpec
from kan_engine.spec.operator import OperatorTask
from kan_engine.tasks.base import Job
from kan_engine.tasks.operator.basis import OutputBasis
from kan_engine.tasks.operator.objective import build_objective
from kan_engine.tasks.operator.problem import BranchProblem
from kan_engine.tasks.operator.symmetries import Symmetry, augment_samples

BATCH_SIZE = 128
TRUNK_STEPS = 2_000
TRUNK_BATCH_SIZE = 512
STEP_FRACTIONS = {"lm": 0.02}
"""The fraction of a stage's default steps that an optimiser takes, if not all."""


class Trainer:
    """Runs each stage on the job's device, and returns float64 networks on the CPU."""

    def __init__(self, job: Job) -> None:
        self.job, training = job, job.spec.training
        self.optimizer_name = (
            OperatorTask.default_optimizer if training.optimizer == "auto" else training.optimizer
        )
        default_dtype = "float32" if self.optimizer_name in ("soap", "adam") else "float64"
        self.dtype = getattr(torch, training.dtype or default_dtype)
        self.stop_reason: StopReason = "converged"
        """Of the latest stage."""

    def initialize_correction(
        self, problem: BranchProblem, operator: DeepOperator, spec: NetworkSpec
    ) -> DeepOperator:
        """Add an untrained network whose outputs have the size of the linear map's errors."""
        examples = problem.examples.take(problem.dataset.split.train)
        residuals = problem.compute_residuals(operator, examples)
        scale = math.sqrt(np.mean(examples.weights * np.square(residuals).sum(axis=1)))
        features = torch.from_numpy(examples.features)
        network = Network.build(spec, features, residuals.shape[1], self.job.spec.seed)
        return operator._replace(correction=network, correction_scale=max(scale, 1e-12))

    def train_correction(
        self,
        problem: BranchProblem,
        operator: DeepOperator,
        samples: IndexArray,
        *,
        stage: str,
        steps: int,
        weight_decay: float,
        symmetries: Sequence[Symmetry] = (),
        rate_factor: float = 1.0,
    ) -> DeepOperator:
        """Train on `samples`. The validation samples select the weights, unless among them."""
        spec, held_out = self.job.spec, np.setdiff1d(problem.dataset.split.validation, samples)
        network = self._move_to_device(operator.branch)
        examples = augment_samples(problem, samples, symmetries, spec.seed)
        validation = problem.examples.take(held_out) if len(held_out) else None
        objective = build_objective(problem, operator, network, examples, validation)
        # Raises if the normal equations of a requested LM would not fit in memory.
        spec.training.select_optimizer(len(network.weights), examples.projections.size)
        weight_decay *= math.sqrt(len(samples) / len(examples.weights))
        result = train(
            objective,
            network.weights,
            self._create_optimizer(network, weight_decay, rate_factor),
            self.job.progress,
            steps=math.ceil(steps * STEP_FRACTIONS.get(self.optimizer_name, 1.0)),
            stage=stage,
            patience=spec.training.patience or 0,
            tolerance=1e-6,
        )
        self.stop_reason = result.stop_reason
        weights = result.weights.cpu().double()
        return operator._replace(correction=operator.branch.with_weights(weights))

    def train_trunk(self, spec: NetworkSpec, basis: OutputBasis) -> Network:
        """Fit a given trunk to the output basis, weighting each component by its variance."""
        points = torch.from_numpy(basis.points)
        values = torch.from_numpy(basis.values).flatten(1)
        trunk = Network.build(spec, points, values.shape[1], self.job.spec.seed)
        importance = np.tile(np.sqrt(basis.variances), basis.values.shape[1])
        network = self._move_to_device(trunk)
        parts = points, values, torch.from_numpy(importance).expand_as(values).contiguous()
        result = train(
            SquaredError(network, Rows(*(part.to(network.weights) for part in parts))),
            network.weights,
            Soap(network, TRUNK_BATCH_SIZE, seed=self.job.spec.seed),
            self.job.progress,
            steps=TRUNK_STEPS,
            stage="trunk",
        )
        return trunk.with_weights(result.weights.cpu().double())

    def _move_to_device(self, network: Network) -> Network:
        return network.with_weights(network.weights).to(self.job.device, self.dtype)

    def _create_optimizer(
        self, network: Network, weight_decay: float, rate_factor: float
    ) -> Optimizer:
        training, seed = self.job.spec.training, self.job.spec.seed
        if training.optimizer != "auto":
            return create_optimizer(training.optimizer, training, seed, function=network)
        return Soap(
            network,
            training.batch_size or BATCH_SIZE,
            seed=seed,
            learning_rate=training.learning_rate,
            rate_factor=rate_factor,
            weight_decay=weight_decay,
        )
