"""The search for noisy data: train diverse networks, and average the best of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from kan_engine.arrays import as_array
from kan_engine.spec.network import NetworkSpec
from kan_engine.tasks.table.architectures import Architecture
from kan_engine.tasks.table.budget import ComputeBudget
from kan_engine.tasks.table.problem import TableProblem
from kan_engine.tasks.table.trial import Trial, select_best_trial


@dataclass(frozen=True)
class EnsembleSearchConfig:
    """The search's thresholds."""

    max_members: int = 10
    max_trials: int = 30
    min_member_weight: float = 0.1
    """As a fraction of the best member's weight."""
    min_z_score: float = 2.5
    """The standard errors by which fewer members must beat all of them."""
    weight_exponent: int = 3
    """A member's weight is its validation loss to the minus this power."""
    priority_exponent: float = 0.7
    plateau_ratio: float = 0.97
    """Training continues while a round multiplies the validation loss by less than this."""
    max_parameters: int = 480
    min_parameter_limit: int = 100
    max_wide_parameters: int = 1500
    """Of a member on a table with many inputs or outputs."""


CONFIG = EnsembleSearchConfig()


class MemberConfig(NamedTuple):
    architecture: Architecture
    prior_weight_multiplier: float | None = None


FINE_GRID_CONFIGS = (
    MemberConfig(Architecture(("add",), (), NetworkSpec(grid=80))),
    MemberConfig(Architecture(("add",), (), NetworkSpec(grid=200, normalizer="none"))),
)
MEMBER_CONFIGS = (
    MemberConfig(Architecture(("add", "lean"), (6,))),
    MemberConfig(Architecture(("mix", "add", "lean", "lean"), (8, 5, 4))),
    MemberConfig(Architecture(("add", "lean", "lean"), (5, 4))),
    MemberConfig(Architecture(("add", "lean", "add"), (3, 3), NetworkSpec(grid=12))),
    MemberConfig(Architecture(("mix", "add"), (16,))),
    MemberConfig(Architecture(("lean", "lean"), (6,))),
    MemberConfig(Architecture(("mix",))),
    MemberConfig(Architecture(("add",), (), NetworkSpec(grid=8))),
    MemberConfig(Architecture(("add",), (), NetworkSpec(grid=24))),
    *FINE_GRID_CONFIGS,
    MemberConfig(Architecture(("mix", "add", "lean"), (8, 6), NetworkSpec(spread=0.8))),
    MemberConfig(Architecture(("add", "lean"), (3,), NetworkSpec(grid=12))),
    MemberConfig(Architecture(("mix", "add", "lean"), (8, 6)), prior_weight_multiplier=0.5),
    MemberConfig(Architecture(("add", "lean", "lean"), (5, 4)), prior_weight_multiplier=0.5),
)


class EnsembleSearch:
    """Trains each configuration once, then repeats them in order of priority."""

    def __init__(
        self,
        problem: TableProblem,
        budget: ComputeBudget,
        extra_architectures: Sequence[Architecture] = (),
    ) -> None:
        self.problem = problem
        self.budget = budget
        self.trials: list[Trial] = []
        configs = (MEMBER_CONFIGS[0], *map(MemberConfig, extra_architectures), *MEMBER_CONFIGS[1:])
        # Without validation rows, only the evidence can tell whether a network has overfitted.
        configs = tuple(
            config
            for config in configs
            if problem.validation or config.prior_weight_multiplier is None
        )
        self._specs = {
            config: spec
            for config in configs
            if (spec := self._size_architecture(config.architecture))
        }
        self._losses: dict[MemberConfig, list[float]] = {config: [] for config in self._specs}

    @property
    def best_loss(self) -> float:
        return select_best_trial(*self.trials).validation_loss if self.trials else np.inf

    def add_first_trial(self) -> Self:
        """Train the first configuration, even if the run's limits allow it no step."""
        for config in list(self._specs)[:1]:
            self._record_batch(config, self._train_batch(config, len(self.trials)))
        return self

    def add_trials(self, cost_limit: float) -> None:
        self.train_configs(
            [config for config in self._specs if not self._losses[config]], cost_limit
        )
        self.train_configs(self._plan_repeats(), cost_limit)

    def train_configs(self, configs: Sequence[MemberConfig], cost_limit: float = np.inf) -> None:
        """Train a batch of seeds of each of `configs` that is within the parameter limit."""
        configs = [config for config in configs if config in self._specs]
        calls = [
            partial(self._train_batch, config, seed_offset)
            for seed_offset, config in enumerate(configs, start=len(self.trials))
        ]
        for config, trials in zip(configs, self.budget.run_calls(calls, cost_limit), strict=False):
            self._record_batch(config, trials)

    def select_members(self, max_affordable: int) -> list[tuple[Trial, float]]:
        """Return the best trials within the run's limits, each with its ensemble weight."""
        training = self.problem.job.spec.training
        max_count = training.max_members or min(CONFIG.max_members, max_affordable)
        remaining_parameters = training.max_parameters or np.inf
        selected: list[Trial] = []
        for trial in sorted(self.trials, key=lambda trial: trial.validation_loss):
            parameter_count = len(trial.network.weights)
            if (
                len(selected) < max_count
                and parameter_count <= remaining_parameters
                and self._compute_ensemble_weight(trial.validation_loss) >= CONFIG.min_member_weight
            ):
                selected.append(trial)
                remaining_parameters -= parameter_count
        selected = selected[: self._count_useful_members(selected)]
        total = sum(self._compute_ensemble_weight(trial.validation_loss) for trial in selected)
        return [
            (trial, self._compute_ensemble_weight(trial.validation_loss) / total)
            for trial in selected
        ]

    def _count_useful_members(self, ranked: Sequence[Trial]) -> int:
        """Return how many to average: all, unless fewer have a significantly lower loss."""
        problem = self.problem
        if not problem.validation or len(ranked) < 2:
            return len(ranked)
        member_weights = np.array(
            [self._compute_ensemble_weight(trial.validation_loss) for trial in ranked]
        )[:, None, None]
        outputs = [as_array(trial.network.evaluate(problem.validation.x)) for trial in ranked]
        means = np.cumsum(member_weights * outputs, axis=0) / np.cumsum(member_weights, axis=0)
        losses = problem.compute_row_losses(means, problem.dataset.split.validation)
        gains = losses[-1] - losses
        is_significant = gains.mean(axis=1) > CONFIG.min_z_score * gains.std(axis=1) / np.sqrt(
            gains.shape[1]
        )
        return (
            1 + int(np.argmax(is_significant * gains.mean(axis=1)))
            if is_significant.any()
            else len(ranked)
        )

    def _compute_ensemble_weight(self, validation_loss: float) -> float:
        """Return the unnormalised weight. Fitted weights did no better on test rows."""
        return ((self.best_loss + 1e-30) / (validation_loss + 1e-30)) ** CONFIG.weight_exponent

    def _train_batch(self, config: MemberConfig, seed_offset: int) -> list[Trial]:
        spec, multiplier = self._specs[config], config.prior_weight_multiplier
        return _train_until_plateau(
            Trial.start_seeds(self.problem, self.budget, spec, multiplier, seed_offset)
        )

    def _record_batch(self, config: MemberConfig, trials: list[Trial]) -> None:
        self.trials += trials
        self._losses[config].append(select_best_trial(*trials).validation_loss)

    def _plan_repeats(self) -> list[MemberConfig]:
        """Return the configurations to train again, each as often as its loss deserves."""
        count = min(CONFIG.max_trials - len(self._specs), len(self.problem.train.x) // 10)
        priorities = [
            (self._compute_ensemble_weight(losses[0]) ** CONFIG.priority_exponent / repeat, config)
            for config, losses in self._losses.items()
            # A single layer has one optimum, so another seed would only repeat it.
            if losses and config.architecture.widths
            for repeat in range(1, count + 1)
        ]
        priorities.sort(key=lambda pair: -pair[0])
        min_priority = CONFIG.min_member_weight / CONFIG.max_members
        return [config for priority, config in priorities[:count] if priority >= min_priority]

    def _size_architecture(self, architecture: Architecture) -> NetworkSpec | None:
        problem, residual_count = self.problem, self.problem.train.y.numel()
        # Each input must be able to reach a few nodes.
        min_for_width = min(
            3 * len(problem.encoding.features) + 60 * len(problem.decoding.output_names),
            CONFIG.max_wide_parameters,
        )
        max_count = max(
            min(2 * residual_count, CONFIG.max_parameters),
            CONFIG.min_parameter_limit,
            min_for_width,
        )
        parameter_cap = problem.job.spec.training.max_parameters or max_count
        return architecture.fit_to_parameter_limit(
            problem, min(max_count, parameter_cap), max_growth=1.5 if residual_count > 2000 else 1
        )


def _train_until_plateau(trials: list[Trial]) -> list[Trial]:
    """Train each trial until its validation loss stops falling."""
    if len(trials[0].network.layers) == 1:
        return Trial.train_together(trials, 8, 2, "train")
    improving, finished = Trial.train_together(trials, 5, 5, "train"), []
    while improving:
        pairs = zip(improving, Trial.train_together(improving, 2, 6, "train"), strict=True)
        improving = []
        for trial, continued in pairs:
            if continued.validation_loss < CONFIG.plateau_ratio * trial.validation_loss:
                improving.append(continued)
            else:
                finished.append(select_best_trial(continued, trial))
    return finished
