"""A network in training under its prior, a round of Levenberg-Marquardt steps at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch

from kan_engine.networks.grid_extension import extend_grid
from kan_engine.networks.network import Network
from kan_engine.optim.batched_lm import BatchedLevenbergMarquardt, StepRequest, prefetch_steps
from kan_engine.optim.lm import INITIAL_DAMPING
from kan_engine.optim.loop import train
from kan_engine.optim.objective import Objective, PenalizedObjective
from kan_engine.optim.prior import EdgePrior
from kan_engine.optim.quadratic import LeastSquares, NormalEquations
from kan_engine.optim.rows import Rows
from kan_engine.spec.metrics import StopReason
from kan_engine.spec.network import NetworkSpec
from kan_engine.tasks.table.budget import ComputeBudget
from kan_engine.tasks.table.problem import TableProblem

NOISE_FREE_PRIOR_MULTIPLIER = 0.01
"""For noise-free data, where the remaining loss is approximation error."""


@dataclass(frozen=True)
class TrialConfig:
    """The settings of training under the prior."""

    initial_noise_variance: float = 0.02
    """That of the first round, as a fraction of the targets' variance."""
    polish_steps: int = 30
    polish_cost_budget: float = 0.2
    min_float32_loss: float = 1e-5
    """While the loss is above this, a float32 Jacobian gives the same steps in half the time."""
    max_float32_grid: int = 24
    """On a finer grid, float32 makes the Hessian indefinite, and the evidence update fails."""
    reference_grid: int = 12
    seed_stride: int = 1 << 10
    tolerance: float = 1e-3


CONFIG = TrialConfig()

MAX_PRIOR_WEIGHTS = 2000
"""The prior makes each step factor a matrix of this size, however few the rows."""


@dataclass(frozen=True)
class Trial:
    """A network, its prior and the optimiser's damping.

    The prior's weight is the remaining loss times `prior_weight_multiplier`. If that is None,
    evidence maximisation sets the noise variance and each input's precisions.
    """

    problem: TableProblem
    budget: ComputeBudget
    network: Network
    prior: EdgePrior
    prior_weight_multiplier: float | None
    damping: float = INITIAL_DAMPING
    loss: float = math.inf
    validation_loss: float = math.inf
    """See `TableProblem.estimate_validation_loss`."""
    effective_parameter_count: float = 0.0
    stop_reason: StopReason = "max_steps"

    @classmethod
    def from_network(
        cls,
        problem: TableProblem,
        budget: ComputeBudget,
        network: Network,
        prior_weight_multiplier: float | None,
    ) -> Self:
        prior = _build_initial_prior(network, 1.0)
        trial = cls(problem, budget, network, prior, prior_weight_multiplier)
        loss = min(
            CONFIG.initial_noise_variance,
            problem.build_objective(network).compute_loss(network.weights.detach()),
        )
        return replace(
            trial,
            prior=prior.with_noise_variance(trial._estimate_noise_variance(loss, problem.train)),
        )

    @classmethod
    def from_spec(
        cls,
        problem: TableProblem,
        budget: ComputeBudget,
        spec: NetworkSpec,
        prior_weight_multiplier: float | None,
        seed_offset: int,
    ) -> Self:
        """Return an untrained network. Each `seed_offset` gives other initial weights."""
        seed = (problem.job.spec.seed << 16) + seed_offset
        network = Network.build(spec, problem.train.x, problem.train.y.shape[1], seed)
        return cls.from_network(problem, budget, network, prior_weight_multiplier)

    @classmethod
    def start_seeds(
        cls,
        problem: TableProblem,
        budget: ComputeBudget,
        spec: NetworkSpec,
        prior_weight_multiplier: float | None,
        seed_offset: int,
    ) -> list[Self]:
        """Return one untrained network for each seed that the device trains at once.

        A single layer has one optimum, and a limit on the steps is better spent on one seed.
        """
        is_single = len(spec.layers) == 1 or problem.training.max_steps
        offsets = range(1 if is_single else budget.costs.seed_count)
        return [
            cls.from_spec(
                problem, budget, spec, prior_weight_multiplier, seed_offset + CONFIG.seed_stride * k
            )
            for k in offsets
        ]

    def train_rounds(self, rounds: int, steps: int, stage: str) -> Self:
        """Continue training, and update the prior between rounds."""
        return self.train_together([self], rounds, steps, stage)[0]

    @classmethod
    def train_together(
        cls, trials: Sequence[Self], rounds: int, steps: int, stage: str
    ) -> list[Self]:
        """Run `train_rounds` for several trials. On a GPU, those of one shape are one batch."""
        progress = trials[0].budget.progress
        for _ in range(rounds):
            if progress.stop_reason and any(math.isfinite(trial.loss) for trial in trials):
                break
            trials, requests = zip(*(trial._start_round(steps) for trial in trials), strict=True)
            if len(trials) > 1 and not progress.journal.is_replaying:
                prefetch_steps(requests)
            pairs = zip(trials, requests, strict=True)
            trials = [trial._train_round(request, stage, len(trials)) for trial, request in pairs]
        return [replace(trial, validation_loss=trial._estimate_error()) for trial in trials]

    def with_problem(self, problem: TableProblem) -> Self:
        """Return the same trial on more rows of the same table."""
        noise_variance = (
            self.prior.noise_variance * len(self.problem.train.x) / len(problem.train.x)
        )
        return replace(self, problem=problem, prior=self.prior.with_noise_variance(noise_variance))

    def with_network(self, network: Network) -> Self:
        """Continue with a network of another shape that computes about the same function."""
        prior = _build_initial_prior(network, self.prior.noise_variance)
        return replace(self, network=network, prior=prior, loss=math.inf, damping=1e-4)

    def extend_grid(self, grid: int) -> Self:
        return self.with_network(extend_grid(self.network, grid, self.problem.train.x))

    def polish_network(self) -> Network:
        """Return the network after further training on all non-test rows."""
        rows = self.problem.non_test
        steps = min(CONFIG.polish_steps, math.ceil(CONFIG.polish_cost_budget / self.step_cost))
        prior = self.prior.with_noise_variance(
            self.prior.noise_variance * len(self.problem.train.x) / len(rows.x)
        )
        trial = replace(self, prior=prior)
        return trial._train_round(trial._request_steps(rows, None, steps), "polish").network

    @property
    def step_cost(self) -> float:
        return self._estimate_step_seconds(batch_size=1)

    def _estimate_step_seconds(self, batch_size: int) -> float:
        sizes = len(self.network.weights), self.problem.train.y.numel()
        return self.budget.costs.estimate_step_seconds(
            *sizes, self._use_float32_jacobian, batch_size
        )

    def _estimate_error(self) -> float:
        effective_parameter_count = (
            self.effective_parameter_count
            if self.prior_weight_multiplier is None
            else len(self.network.weights)
        )
        return self.problem.estimate_validation_loss(self.network, effective_parameter_count)

    @property
    def _use_float32_jacobian(self) -> bool:
        is_coarse = self.network.spec.grid <= CONFIG.max_float32_grid
        return (
            self.prior_weight_multiplier != NOISE_FREE_PRIOR_MULTIPLIER
            and self.loss > CONFIG.min_float32_loss
            and is_coarse
        )

    def _build_objective(self, rows: Rows, validation: Rows | None = None) -> Objective:
        return self.problem.build_objective(
            self.network, rows, validation, use_float32_jacobian=self._use_float32_jacobian
        )

    def _request_steps(self, rows: Rows, validation: Rows | None, steps: int) -> StepRequest:
        optimizer = BatchedLevenbergMarquardt(self.damping)
        problem = PenalizedObjective(self._build_objective(rows, validation), self.prior)
        return StepRequest(optimizer, problem, self.network.weights, steps)

    def _train_round(self, request: StepRequest, stage: str, batch_size: int = 1) -> Self:
        optimizer = request.optimizer
        outcome = train(
            request.problem.objective,
            request.weights,
            optimizer,
            self.budget.progress,
            steps=request.max_steps,
            stage=stage,
            penalty=self.prior,
            tolerance=CONFIG.tolerance,
            select_by_validation=False,
        )
        step_cost = self._estimate_step_seconds(batch_size)
        self.budget.add_cost((outcome.step_count + 1) * step_cost + self.budget.costs.round_latency)
        return replace(
            self,
            network=self.network.with_weights(outcome.weights),
            damping=min(optimizer.state["damping"], 1.0),
            loss=outcome.loss,
            stop_reason=outcome.stop_reason,
        )

    @torch.no_grad()
    def _start_round(self, steps: int) -> tuple[Self, StepRequest]:
        """Return the trial with its prior updated, and the request for its next steps."""
        trial, known_model = self, None
        rows, weights = self.problem.train, self.network.weights.detach()
        if math.isfinite(self.loss):
            if self.prior_weight_multiplier is None:
                model = self._build_objective(rows).linearize(weights)
                assert isinstance(model, LeastSquares | NormalEquations)
                prior, count = self.prior.update_precisions(weights, model.hessian)
                trial = replace(self, prior=prior, effective_parameter_count=count)
                known_model = weights, model
                self.budget.add_cost(1.5 * self.step_cost)
            noise_variance = trial._estimate_noise_variance(self.loss, rows)
            trial = replace(trial, prior=trial.prior.with_noise_variance(noise_variance))
        request = trial._request_steps(rows, self.problem.validation, steps)
        request.optimizer.known_model = known_model
        return trial, request

    def _estimate_noise_variance(self, loss: float, rows: Rows) -> float:
        """Return the noise variance over the residual count, which is the prior's weight."""
        if self.problem.dataset.classes:
            return (self.prior_weight_multiplier or 1.0) / (2 * len(rows.x))
        residual_count = rows.y.numel()
        return (
            (self.prior_weight_multiplier or 1.0)
            * max(loss, 1e-32)
            / max(residual_count - self.effective_parameter_count, residual_count / 10)
        )


def _build_initial_prior(network: Network, noise_variance: float) -> EdgePrior:
    """Weaken the curvature prior on a fine grid, or the evidence update would keep it smooth."""
    first, *later = EdgePrior.from_network(network, noise_variance).layer_priors
    first.precisions[:, 2] *= min(1.0, CONFIG.reference_grid / network.spec.grid) ** 4
    return EdgePrior([first, *later], noise_variance)


def select_best_trial(*trials: Trial) -> Trial:
    """Return the first trial with the lowest validation loss."""
    return min(trials, key=lambda trial: trial.validation_loss)
