"""The KAN-ODE papers' method: single shooting with Adam at a given learning rate."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from kan_engine.arrays import Array
from kan_engine.dynamics.meshing import MAX_STEPS_PER_INTERVAL, make_mesh
from kan_engine.dynamics.rollout import Rollout
from kan_engine.dynamics.shooting import SampleTerms, ShootingObjective
from kan_engine.dynamics.trainer import FitState
from kan_engine.kernels.tableau import DORMAND_PRINCE
from kan_engine.optim.loop import train
from kan_engine.spec.training import TrainingSpec
from kan_engine.tasks.ode.problem import OdeProblem

DEFAULT_EPOCHS = 5000
MAX_STEP_SIZE = 0.5
"""In scaled time, where rates are about 1."""


def uses_single_shooting(training: TrainingSpec) -> bool:
    return training.optimizer in ("auto", "adam") and training.learning_rate is not None


def train_single_shooting(
    problem: OdeProblem, fit: FitState, steps: int, stage: str, *, select_by_validation: bool
) -> FitState:
    """Each trajectory is one segment from its first sample, with no prior and no noise model.

    With `select_by_validation`, the weights that forecast the validation samples best are kept.
    """
    data, trainer, scale = (
        fit.data,
        problem.trainer,
        problem.scaling.scale[: fit.field.output_count],
    )
    counts = (
        np.ceil(data.durations / MAX_STEP_SIZE).clip(1, MAX_STEPS_PER_INTERVAL).astype(np.int64)
    )
    rollout = Rollout(fit.field, DORMAND_PRINCE, make_mesh(data, len(data), counts))
    residual_weights = np.broadcast_to(scale / trainer.loss_scale**0.5, fit.path.shape)
    terms = SampleTerms(np.where(data.observed, data.values, fit.path), residual_weights)
    continuity_weight = None if data.observed[data.offsets[:-1]].all() else 1.0
    objective = ShootingObjective(
        rollout, data, terms, continuity_weight, gradient_method=trainer.training.gradient
    )
    objective.loss_scale = trainer.loss_scale

    def compute_validation_mse(weights: Tensor, path: Array) -> float:
        return problem.compute_split_mses(
            replace(fit, field=fit.field.with_weights(weights), path=path)
        )[1]

    objective.validation_function = compute_validation_mse if select_by_validation else None
    result = train(
        objective,
        objective.initial_unknowns,
        trainer.create_optimizer(fit),
        trainer.progress,
        steps=steps,
        stage=stage,
        penalty=trainer.build_penalty(fit),
        patience=trainer.training.patience or 0,
    )
    return trainer.apply_result(fit, objective, result)
