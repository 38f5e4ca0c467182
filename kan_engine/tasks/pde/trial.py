"""Train one network on one window, in rounds that each draw new collocation points."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from kan_engine.networks.network import Network
from kan_engine.optim.factory import create_optimizer
from kan_engine.optim.loop import train
from kan_engine.optim.objective import Ridge
from kan_engine.optim.optimizer import Optimizer
from kan_engine.spec.training import OptimizerName
from kan_engine.tasks.base import Job
from kan_engine.tasks.pde.architectures import Architecture
from kan_engine.tasks.pde.collocation import Collocation, draw_collocation, draw_points
from kan_engine.tasks.pde.measurements import MeasuredValues, Misfit
from kan_engine.tasks.pde.objective import ConstantSteps, PdeObjective
from kan_engine.tasks.pde.problem import PdeProblem, Window
from kan_engine.tasks.pde.solution import Solution, encode_points

NETWORK_SAMPLE_ROWS = 512
NOISE_SELECTION_ROUND = 3
"""Earlier residuals show the network's error, not the measurements' noise."""
MAX_CONSTANT_UNIT = 100.0
"""As a multiple of the constant's size. It limits the steps of one that has no effect yet."""
POINT_GROWTH = 1.25
MIN_RESUMED_DAMPING = 1e-14
MAX_RESUMED_DAMPING = 1.0


class TrainingContext(NamedTuple):
    job: Job
    problem: PdeProblem
    measured: MeasuredValues | None

    @property
    def optimizer_name(self) -> OptimizerName:
        training = self.job.spec.training
        return training.select_optimizer(1, 1)

    def create_optimizer(self) -> Optimizer:
        return create_optimizer(self.optimizer_name, self.job.spec.training, self.job.spec.seed)

    def sample_inputs(self, window: Window) -> Tensor:
        """Return (rows, inputs) of the network's inputs over the window."""
        generator = torch.Generator().manual_seed(0)
        points = draw_points(window.scaling, {}, NETWORK_SAMPLE_ROWS, generator)
        inputs = encode_points(window.scaling, points, self.problem.value_space)[0]
        return inputs.T.contiguous().to(self.problem.device)


class Trial:
    def __init__(
        self,
        context: TrainingContext,
        window: Window,
        architecture: Architecture,
        network: Network,
        constants: Tensor,
    ) -> None:
        self.context, self.window, self.architecture = context, window, architecture
        self.problem, spec = context.problem, context.job.spec
        self.config = self.problem.config
        self.solution = Solution(network, window.scaling, constants)
        self.measured = context.measured and context.measured.subsample(
            self.config.measurements.max_search_values
        )
        self.data_share = self.config.measurements.initial_share
        self.residuals_per_weight = self.config.collocation.residuals_per_weight
        self.round_count, self.cost, self.training_residual = 0, 0.0, math.inf
        self.scores: list[float] = []
        """The score at the start and after each round, since the network last grew."""
        self._is_overfitted = False
        self._generator = torch.Generator().manual_seed(spec.seed)
        self._optimizer = context.create_optimizer()
        self._draw_points()
        self._best = self.score, self.solution

    @property
    def score(self) -> float:
        """The residual on fresh points, which has a floor in proportion to any misfit."""
        floor = self.config.measurements.negligible_residual * (
            self.misfit.size if self.misfit else 0
        )
        score = math.hypot(self.collocation.residual, floor)
        return score if math.isfinite(score) else math.inf

    @property
    def point_count(self) -> int:
        config, weight_count = self.config.collocation, len(self.solution.weights)
        residual_count = min(
            self.residuals_per_weight * weight_count, config.max_jacobian_entries / weight_count
        )
        return max(config.min_points, int(residual_count / len(self.problem.system.equations)))

    @property
    def has_stalled(self) -> bool:
        """Whether a larger network is likely to gain faster."""
        return self._has_gained_little(self.architecture.stall_rounds)

    @property
    def is_exhausted(self) -> bool:
        """Whether more rounds are unlikely to help."""
        return self._has_gained_little(self.config.search.exhaustion_rounds)

    def _has_gained_little(self, round_count: int) -> bool:
        earlier, recent = self.scores[1:-round_count], self.scores[-round_count:]
        return bool(earlier) and not self.config.search.stall_factor * min(recent) < min(earlier)

    def run_round(self, stage: str) -> None:
        objective, penalty = self.build_objective(self.collocation)
        config, is_lm = self.config.search, self.context.optimizer_name == "lm"
        if is_lm:
            damping = max(self._optimizer.state["damping"], MIN_RESUMED_DAMPING)
            self._optimizer.state = {"damping": min(damping, MAX_RESUMED_DAMPING)}
        result = train(
            objective,
            objective.initial_unknowns,
            self._optimizer,
            self.context.job.progress,
            steps=config.round_steps if is_lm else config.first_order_round_steps,
            stage=stage,
            penalty=penalty,
        )
        self.solution = objective.build_solution(result.weights)
        self.training_residual = math.sqrt(result.loss * objective.row_count / self.point_count)
        self.round_count += 1
        self.cost += max(result.step_count, 1) * _estimate_step_cost(objective, is_lm)
        self._adapt_point_count()
        self._draw_points()
        self._adapt_settings()

    def build_objective(self, collocation: Collocation) -> tuple[PdeObjective, Ridge | None]:
        """With measurements, a Gaussian prior on the weights keeps them from fitting the noise."""
        blocks, solution = list(collocation.blocks), self.solution
        if self.misfit:
            blocks.append(self.misfit.weight_block(self.data_share, self.point_count))
        objective = PdeObjective(solution, blocks, self._choose_constant_steps(collocation))
        if not self.misfit:
            return objective, None
        precision = self.noise_variance / self.config.measurements.weight_prior_std**2
        is_weight = torch.cat([torch.ones_like(solution.weights), 0 * solution.constants])
        return objective, Ridge(is_weight * (precision / objective.row_count))

    @property
    def noise_variance(self) -> float:
        """Of a weighted residual of the measurements."""
        assert self.misfit
        return (
            self.data_share * self.point_count / self.misfit.weights.numel() * self.misfit.size**2
        )

    def grow_network(self, max_parameters: float) -> bool:
        """Continue with a larger network. Return False if there is none within the limit."""
        seed = int(torch.randint(2**31, (), generator=self._generator))
        inputs, factor = self.context.sample_inputs(self.window), self.config.search.growth_factor
        network = self.architecture.grow_network(self.solution.network, inputs, factor, seed)
        if network is None or len(network.weights) > max_parameters:
            return False
        self.solution = Solution(network, self.window.scaling, self.solution.constants)
        self.scores = []
        if self.context.optimizer_name != "lm":  # Their state has the shape of the weights.
            self._optimizer = self.context.create_optimizer()
        self._draw_points()
        return True

    def prepare_final_rounds(self, point_factor: float) -> None:
        """Use every measurement, and more points, which lowers the error that sampling causes."""
        max_values = self.config.measurements.max_values
        self.measured = self.context.measured and self.context.measured.subsample(max_values)
        self.residuals_per_weight *= point_factor
        self._draw_points()

    def restore_best_solution(self) -> None:
        """Undo the last rounds if they clearly raised the score."""
        best_score, best_solution = self._best
        if not self.score <= self.config.search.stall_factor * best_score:
            self.solution = best_solution
            self._draw_points()

    def _draw_points(self) -> None:
        self.collocation = draw_collocation(
            self.window, self.solution, self.point_count, self._generator, self.config.collocation
        )
        self.misfit: Misfit | None = self.measured and self.measured.compute_misfit(
            self.problem, self.solution, self.round_count >= NOISE_SELECTION_ROUND
        )
        self.scores.append(self.score)

    def _adapt_point_count(self) -> None:
        if self._is_overfitted:
            limit = self.config.collocation.max_residuals_per_weight
            self.residuals_per_weight = min(POINT_GROWTH * self.residuals_per_weight, limit)

    def _adapt_settings(self) -> None:
        if self.score < self._best[0]:
            self._best = self.score, self.solution
        residual = self.collocation.residual
        self._is_overfitted = (
            residual > self.config.collocation.max_generalization_gap * self.training_residual
        )
        if self.misfit:
            # At this share, neither the network's error nor the noise biases the constants.
            limits = self.config.measurements
            lowest = max(limits.min_share, self.data_share / limits.max_share_decay)
            self.data_share = min(max(residual / self.misfit.size, lowest), limits.initial_share)

    def _choose_constant_steps(self, collocation: Collocation) -> ConstantSteps:
        """Give each constant the unit in which its weighted residuals have a slope of about 1."""
        problem, constants = self.problem, self.solution.constants
        squares, slopes = torch.zeros_like(constants), torch.zeros_like(constants)
        for block, weights in collocation.blocks if len(constants) else ():
            jets = self.solution.compute_jets(block.points, block.space)
            values, _, gradients = block.linearize(jets, constants)
            squares += (gradients * weights).square().sum(dim=(1, 2))
            slopes += (gradients * weights * values * weights).sum(dim=(1, 2))
        sizes = constants.abs().maximum(problem.initial_values.abs())
        max_units = MAX_CONSTANT_UNIT * sizes.where(sizes > 0, 1.0)
        units = (self.point_count / squares).sqrt().minimum(max_units)
        lower, upper = problem.lower_bounds, problem.upper_bounds
        is_held = ((constants <= lower) & (slopes > 0)) | ((constants >= upper) & (slopes < 0))
        return ConstantSteps(units.nan_to_num() * ~is_held, lower, upper)


def _estimate_step_cost(objective: PdeObjective, is_lm: bool) -> float:
    """Return seconds for the passes through the network, `J'J` and its factorisation."""
    weight_count, rows = len(objective.solution.weights), objective.row_count
    passes = sum(
        block.points.shape[1] * weight_count * (len(block.space.channels) + 4)
        for block, _ in objective.blocks
    )
    if not is_lm:
        return 5e-4 + 5e-10 * passes
    return (
        3e-3
        + 1.2e-9 * passes
        + weight_count * (rows * (4e-9 + weight_count / 6e10) + weight_count**2 / 6e10)
    )
