"""The optimiser for a job."""

from kan_engine.networks.function import Function
from kan_engine.optim.batched_lm import BatchedLevenbergMarquardt
from kan_engine.optim.graphed_adam import GraphedAdam
from kan_engine.optim.lbfgs import Lbfgs
from kan_engine.optim.lm import INITIAL_DAMPING
from kan_engine.optim.optimizer import Optimizer
from kan_engine.spec.training import OptimizerName, TrainingSpec


def create_optimizer(
    name: OptimizerName,
    training: TrainingSpec,
    seed: int,
    *,
    damping: float = INITIAL_DAMPING,
    function: Function | None = None,
) -> Optimizer:
    """Return a new optimiser. `damping` is for LM, and `function` preconditions L-BFGS."""
    if name == "adam":
        return GraphedAdam(training.learning_rate, training.batch_size, seed)
    return Lbfgs(function) if name == "lbfgs" else BatchedLevenbergMarquardt(damping)


def choose_optimizer(
    training: TrainingSpec, weight_count: int, residual_count: int, seed: int
) -> Optimizer:
    """Return the optimiser that `training` selects for a problem of this size."""
    return create_optimizer(training.select_optimizer(weight_count, residual_count), training, seed)
