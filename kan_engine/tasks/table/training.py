"""Training one network as it is given, with as much regularisation as its data call for."""

import math
from dataclasses import dataclass, replace

from kan_engine.networks.network import Network
from kan_engine.optim.adam import Adam
from kan_engine.optim.graphed_adam import GraphedAdam
from kan_engine.optim.loop import train
from kan_engine.spec.metrics import StopReason
from kan_engine.tasks.table.budget import ComputeBudget
from kan_engine.tasks.table.convolution import ConvolutionFit, train_convolutional_network
from kan_engine.tasks.table.problem import TableProblem
from kan_engine.tasks.table.trial import (
    MAX_PRIOR_WEIGHTS,
    NOISE_FREE_PRIOR_MULTIPLIER,
    Trial,
    select_best_trial,
)

DEFAULT_STEPS = {"lm": 300, "lbfgs": 1000, "adam": 3000}
EARLY_STOPPING_STEPS = {"lm": 20, "lbfgs": 100, "adam": 0}
MIN_EPOCHS = 12
ROUND_STEPS = 10
NOISE_FREE_LOSS = 1e-5
"""A held-out error this low cannot come from fitting noise."""
COST_BUDGET = 20.0
SAMPLE_ROWS = 3000
SAMPLE_GROWTH_FACTOR = 12
POLISH_LEARNING_RATE = 1e-3


@dataclass(frozen=True)
class UnregularizedFit:
    """A network that trained with no prior, and stopped early by the validation rows."""

    problem: TableProblem
    network: Network
    validation_loss: float
    stop_reason: StopReason
    step_count: int

    def polish_network(self) -> Network:
        """Train briefly on all non-test rows, since no validation rows remain to stop it."""
        problem, spec = self.problem, self.problem.job.spec
        optimizer = problem.create_optimizer(self.network)
        if isinstance(optimizer, Adam):
            rate = spec.training.learning_rate or POLISH_LEARNING_RATE
            optimizer = GraphedAdam(rate, spec.training.batch_size, spec.seed)
        objective, steps = (
            problem.build_objective(self.network, problem.non_test),
            math.ceil(self.step_count / 10),
        )
        weights, progress = self.network.weights, problem.job.progress
        outcome = train(objective, weights, optimizer, progress, steps=steps, stage="polish")
        return self.network.with_weights(outcome.weights)


type TrainedNetwork = Trial | UnregularizedFit | ConvolutionFit


def train_network(
    problem: TableProblem, budget: ComputeBudget, network: Network, stage: str = "train"
) -> TrainedNetwork:
    """Continue from the network's weights. The prior needs LM and an unpruned network."""
    weights, name = len(network.weights), problem.create_optimizer(network).name
    if name == "adam" and network.spec.has_convolutions:
        return train_convolutional_network(problem, network, stage)
    if name != "lm" or weights > MAX_PRIOR_WEIGHTS or type(network) is not Network:
        return _train_unregularized(problem, budget, network, stage)
    sample = problem.subsample(max(SAMPLE_ROWS, 10 * weights))
    with budget.limit_phase(1.0 if sample is problem else 0.7):
        with budget.progress.limit_fraction(0.3):
            trial = Trial.from_network(
                sample, budget, network, NOISE_FREE_PRIOR_MULTIPLIER
            ).train_rounds(4, ROUND_STEPS, stage)
        if trial.validation_loss > NOISE_FREE_LOSS:
            with budget.progress.limit_fraction(0.5):
                trial = select_best_trial(
                    Trial.from_network(sample, budget, network, None).train_rounds(8, 5, stage),
                    trial,
                )
        trial = _train_to_convergence(trial, stage)
    return train_on_increasing_samples(trial, problem, COST_BUDGET)


def train_on_increasing_samples(
    trial: Trial, full_problem: TableProblem, cost_limit: float
) -> Trial:
    """Train on growing subsamples up to all training rows, which share `cost_limit`."""
    rows, sample = len(full_problem.dataset.split.train), len(trial.problem.train.x)
    if rows <= sample:
        return trial
    sizes = [rows]
    while sizes[0] > 2 * SAMPLE_GROWTH_FACTOR * sample:
        sizes.insert(0, sizes[0] // SAMPLE_GROWTH_FACTOR)
    for size in sizes:
        trial = trial.with_problem(full_problem.subsample(size))
        steps = min(max(round(cost_limit / len(sizes) / trial.step_cost), 2), 30)
        rounds = -(-steps // ROUND_STEPS)
        trial = replace(
            trial.train_rounds(rounds, steps // rounds, "all_rows"), stop_reason=trial.stop_reason
        )
    return trial


def _train_to_convergence(trial: Trial, stage: str) -> Trial:
    """Train until the validation loss stops falling, and return the best round."""
    budget, training = trial.budget, trial.problem.job.spec.training
    patience = EARLY_STOPPING_STEPS["lm"] if training.patience is None else training.patience
    cost_limit = math.inf if training.max_steps else budget.spent + COST_BUDGET
    best, steps_without_gain = trial, 0
    for _ in range(math.ceil((training.max_steps or DEFAULT_STEPS["lm"]) / ROUND_STEPS)):
        if not budget.is_within(cost_limit):
            break
        previous, trial = (
            trial,
            trial.train_rounds(1, min(patience or ROUND_STEPS, ROUND_STEPS), stage),
        )
        steps_without_gain = (
            0
            if trial.validation_loss < 0.99 * best.validation_loss
            else steps_without_gain + ROUND_STEPS
        )
        best = select_best_trial(best, trial)
        if trial.stop_reason in ("converged", "diverged") and not trial.loss < 0.99 * previous.loss:
            return replace(best, stop_reason=trial.stop_reason)
        if 0 < patience <= steps_without_gain:
            return replace(best, stop_reason="early_stop")
    return replace(best, stop_reason="max_steps")


def _train_unregularized(
    problem: TableProblem, budget: ComputeBudget, network: Network, stage: str
) -> UnregularizedFit:
    training, optimizer = problem.job.spec.training, problem.create_optimizer(network)
    weights, steps = len(network.weights), DEFAULT_STEPS[optimizer.name]
    if isinstance(optimizer, Adam):
        steps = max(steps, MIN_EPOCHS * len(problem.train.x) // optimizer.batch_size)
    elif optimizer.name == "lm":
        smaller, larger = sorted((weights, problem.train.y.numel()))
        step_seconds = budget.costs.estimate_step_seconds(
            smaller, larger, use_float32_jacobian=False
        )
        steps = min(steps, max(ROUND_STEPS, round(COST_BUDGET / step_seconds)))
    outcome = train(
        problem.build_objective(network, problem.train, problem.validation),
        network.weights,
        optimizer,
        problem.job.progress,
        steps=training.max_steps or steps,
        stage=stage,
        patience=EARLY_STOPPING_STEPS[optimizer.name]
        if training.patience is None
        else training.patience,
    )
    network = network.with_weights(outcome.weights)
    return UnregularizedFit(
        problem,
        network,
        problem.estimate_validation_loss(network, weights),
        outcome.stop_reason,
        outcome.step_count,
    )
