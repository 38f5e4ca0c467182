"""Choose and train the network of one window: a race of architectures, then growth of the best."""

import math
from collections.abc import Sequence

from torch import Tensor

from kan_engine.networks.network import Network
from kan_engine.spec.metrics import StopReason
from kan_engine.tasks.pde.architectures import Architecture
from kan_engine.tasks.pde.error_estimate import estimate_error
from kan_engine.tasks.pde.problem import Window
from kan_engine.tasks.pde.scale_estimation import check_finite_terms, enlarge_scaling
from kan_engine.tasks.pde.trial import TrainingContext, Trial

MAX_RESCALINGS = 4
INITIAL_ERROR_RATIO = 0.2
ERROR_RATIO_DECAY = 0.8
"""In a round, so that one high estimate does not postpone the next one for long."""
FINAL_POINT_FACTOR = 2.0
FINAL_ROUNDS = 2
WINDOW_COST_EXPONENT = 0.7
"""A window's share of the cost limits is its fraction of the time axis to this power."""


class WindowSearch:
    def __init__(
        self, context: TrainingContext, window: Window, fraction: float, label: str
    ) -> None:
        """`fraction` is the window's part of the time axis, and `label` prefixes stage names."""
        self.context, self.window, self.fraction = context, window, fraction
        self.trials: list[Trial] = []
        self.stop_reason: StopReason | None = None
        """Set if a limit of the run ended the refinement."""
        self._label = label
        self._config, self._progress = context.problem.config.search, context.job.progress
        self._error_ratios: dict[Trial, float] = {}
        """The last error estimate over the residual, which predicts when to estimate again."""
        self._finished: Trial | None = None
        self._is_racing = True

    @property
    def best(self) -> Trial:
        return self._finished or min(self.trials, key=lambda trial: trial.score)

    @property
    def is_promising(self) -> bool:
        """Whether the best trial is near enough to the solution for refinement to reach it."""
        if self._finished:
            return True
        is_close = self.best.score <= self._config.max_window_residual
        return is_close and self._estimate_error(self.best) <= self._config.max_window_error

    def race_architectures(
        self, architectures: Sequence[Architecture], constants: Tensor, may_rescale: bool
    ) -> None:
        """Train each for a short stage. With `may_rescale`, start again if a field is too large."""
        context, rescalings_left = self.context, MAX_RESCALINGS * may_rescale
        seed, field_count = context.job.spec.seed, len(context.problem.system.fields)
        while (count := len(self.trials)) < len(architectures) and not self._finished:
            architecture, inputs = architectures[count], context.sample_inputs(self.window)
            network = architecture.build_network(inputs, field_count, seed)
            trial = self.add_trial(architecture, network, constants)
            share = 1 / (len(architectures) - count + 1) if len(architectures) > 1 else 1.0
            with self._progress.limit_fraction(share):
                self._run_stage(
                    trial, architecture.race_rounds, architecture.min_rounds, rescalings_left > 0
                )
            if rescalings_left and (scaling := enlarge_scaling(context.problem, trial.solution)):
                self.window = context.problem.create_window(scaling)
                self.trials, self._finished, rescalings_left = [], None, rescalings_left - 1
            elif trial.score <= self._config.max_decisive_residual:
                return

    def add_trial(self, architecture: Architecture, network: Network, constants: Tensor) -> Trial:
        trial = Trial(self.context, self.window, architecture, network, constants)
        check_finite_terms(self.window.regions, trial.collocation.residuals)
        self.trials.append(trial)
        return trial

    def refine_best(self) -> Trial:
        """Train the best trial, and grow it whenever it stalls, until it is accurate or costly."""
        config, active, self._is_racing = self._config, list(self.trials), False
        max_parameters = self.context.job.spec.training.max_parameters or config.max_parameters
        scores_before_growth: dict[Trial, float] = {}
        while active and not self._is_over:
            # A trial that is behind may be on a plateau, so it gets a small part of the budget.
            trial = min(active, key=lambda each: each.score * each.cost**2)
            if trial.misfit and self._is_accurate(trial):
                self._finished = trial
                break
            if trial.has_stalled or len(trial.scores) > config.max_stage_rounds:
                score = min(trial.scores)
                has_gained = score * config.min_growth_gain < scores_before_growth.get(
                    trial, math.inf
                )
                scores_before_growth[trial] = score
                is_growing = has_gained and trial.grow_network(max_parameters)
                if not is_growing and trial.is_exhausted:
                    active.remove(trial)
                    continue
            self._run_stage(trial, 1)
        best = self.best
        best.restore_best_solution()
        if (best.measured or not self._finished) and not self._progress.stop_reason:
            best.prepare_final_rounds(FINAL_POINT_FACTOR)
            for _ in range(FINAL_ROUNDS):
                best.run_round(f"{self._label}final")
        self.stop_reason = None if self._finished else self._progress.stop_reason
        return best

    @property
    def _cost(self) -> float:
        """Scaled to the whole time axis."""
        return sum(trial.cost for trial in self.trials) / self.fraction**WINDOW_COST_EXPONENT

    @property
    def _is_over(self) -> bool:
        max_cost = self._config.max_cost
        if self.context.problem.task.tolerance:
            max_cost *= self._config.tolerance_cost_factor
        return bool(self._finished or self._progress.stop_reason or self._cost > max_cost)

    @property
    def _target_error(self) -> float:
        """The errors of successive windows add up, so each gets a part."""
        config = self._config
        default = config.target_error * max(1.0, self._cost / config.target_cost) ** 2
        return (self.context.problem.task.tolerance or default) * math.sqrt(self.fraction)

    def _run_stage(
        self, trial: Trial, max_rounds: int, min_rounds: int = 0, may_rescale: bool = False
    ) -> None:
        for round_number in range(1, max_rounds + 1):
            if self._is_over:
                return
            size = len(trial.solution.weights)
            trial.run_round(f"{self._label}{trial.architecture.name} {size}")
            if may_rescale and enlarge_scaling(self.context.problem, trial.solution):
                return
            if self._is_accurate(trial):
                self._finished = trial
            if round_number >= min_rounds and trial.has_stalled:
                return

    def _is_accurate(self, trial: Trial) -> bool:
        residual = trial.collocation.residual
        if trial.misfit:
            floor = trial.config.measurements.negligible_residual * trial.misfit.size
            is_exact = max(residual, trial.misfit.size) <= self._target_error
            # Another architecture may fit the measurements better, so the race is never cut short.
            return is_exact or (not self._is_racing and trial.has_stalled and residual <= floor)
        ratio = self._error_ratios.get(trial, INITIAL_ERROR_RATIO)
        self._error_ratios[trial] = max(ratio * ERROR_RATIO_DECAY, INITIAL_ERROR_RATIO)
        is_likely = ratio * residual <= self._target_error
        is_small = residual <= self._config.max_converged_residual
        return is_likely and is_small and self._estimate_error(trial) <= self._target_error

    def _estimate_error(self, trial: Trial) -> float:
        estimate = estimate_error(trial.problem, trial.window, trial.solution, trial.point_count)
        error = float(estimate.relative_errors.max())
        self._error_ratios[trial] = error / max(trial.collocation.residual, 1e-300)
        return error
