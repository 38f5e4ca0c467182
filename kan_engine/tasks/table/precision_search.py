"""The search for one small network that fits noise-free data to high precision.

Most physical laws are products of powers, or simple functions of a few of them, and a logarithm
makes such a product a sum. Successive halving selects among small architectures on linear and
logarithmic scales. The best is then refined by grid extension and widening.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from kan_engine.spec.network import MAX_GRID, NetworkSpec
from kan_engine.tasks.table import preprocessing
from kan_engine.tasks.table.architectures import Architecture, count_parameters, widen_network
from kan_engine.tasks.table.budget import ComputeBudget
from kan_engine.tasks.table.dataset import TableDataset
from kan_engine.tasks.table.preprocessing import Scaler, fit_decoding, fit_encoding
from kan_engine.tasks.table.problem import TableProblem
from kan_engine.tasks.table.trial import NOISE_FREE_PRIOR_MULTIPLIER, Trial, select_best_trial


@dataclass(frozen=True)
class PrecisionSearchConfig:
    """The search's thresholds. Losses are mean squared errors over the target's variance."""

    rounding_loss: float = 1e-11**2
    """Refinement stops at this loss."""
    solved_loss: float = 1e-7**2
    """No further candidate is tried at this loss."""
    refinement_loss: float = 0.01**2
    """A single layer below this loss is refined before deeper candidates are tried."""
    max_useful_loss: float = 0.12**2
    """Above this loss the data is taken to be noisy."""
    max_parameters: int = 500
    min_parameter_limit: int = 16
    cost_budget: float = 2.0
    """For successive halving, and again for refinement."""
    halving_schedule: tuple[tuple[int, int], ...] = ((6, 2), (3, 3))
    """For each rung of successive halving: the trials that are kept, and their training rounds."""
    round_steps: int = 15
    max_failures: int = 4
    """Refinement stops after this many consecutive iterations without progress."""
    min_progress_ratio: float = 1.5
    min_growth_ratio: float = 1.2
    """The factor by which a larger network must lower the loss."""
    max_parameters_per_residual: float = 0.75


CONFIG = PrecisionSearchConfig()


_SPLINE_BASIS = NetworkSpec(basis="bspline", degree=5, grid=2)
_RBF_BASIS = NetworkSpec(grid=8, spread=1.6)
_LOG_LOG_SCALERS = preprocessing.fit_log_scaling, preprocessing.fit_log_target_scaling
_LOG_INPUT_SCALERS = preprocessing.fit_log_scaling, preprocessing.fit_uncentered_target_scaling
_LINEAR_SCALERS = preprocessing.fit_standard_scaling, preprocessing.fit_uncentered_target_scaling

type SearchCandidate = tuple[tuple[Scaler, Scaler], Architecture]
"""How the inputs and the targets are scaled, and the network."""

SINGLE_LAYER_CANDIDATES = (
    (_LOG_LOG_SCALERS, Architecture(("add",), (), _SPLINE_BASIS)),
    (_LINEAR_SCALERS, Architecture(("add",), (), _SPLINE_BASIS)),
    (_LINEAR_SCALERS, Architecture(("product",), (), _SPLINE_BASIS)),
    (_LOG_INPUT_SCALERS, Architecture(("product",), (), _SPLINE_BASIS)),
)
MULTILAYER_CANDIDATES = (
    (_LOG_INPUT_SCALERS, Architecture(("mix", "add", "product"), (5, 2), _RBF_BASIS)),
    (_LINEAR_SCALERS, Architecture(("mix", "add", "product"), (6, 2), _RBF_BASIS)),
    (_LOG_LOG_SCALERS, Architecture(("mix", "add"), (6,), _RBF_BASIS)),
    (_LOG_INPUT_SCALERS, Architecture(("mix", "product"), (3,), _RBF_BASIS)),
    (_LOG_INPUT_SCALERS, Architecture(("mix", "lean"), (6,), _RBF_BASIS)),
    (_LOG_LOG_SCALERS, Architecture(("mix", "add", "add"), (4, 2), _RBF_BASIS)),
    (_LOG_INPUT_SCALERS, Architecture(("mix", "product", "add"), (5, 2), _RBF_BASIS)),
    (_LINEAR_SCALERS, Architecture(("add", "product"), (2,), _SPLINE_BASIS)),
    (_LINEAR_SCALERS, Architecture(("product", "add"), (3,), _SPLINE_BASIS)),
    (_LOG_LOG_SCALERS, Architecture(("add", "add"), (2,), _SPLINE_BASIS)),
    (_LINEAR_SCALERS, Architecture(("mix", "add"), (8,), _RBF_BASIS)),
)
NOISY_DATA_ARCHITECTURES = (
    Architecture(("add",), (), _SPLINE_BASIS),
    MULTILAYER_CANDIDATES[0][1],
    MULTILAYER_CANDIDATES[2][1],
    MULTILAYER_CANDIDATES[3][1],
)
"""The architectures that the ensemble search also tries."""


def search_precise_network(dataset: TableDataset, budget: ComputeBudget) -> Trial | None:
    """Return the best trial, or None if no candidate is within the parameter limit."""

    @cache
    def build_problem(inputs: Scaler, targets: Scaler) -> TableProblem:
        return TableProblem(dataset, fit_encoding(dataset, inputs), fit_decoding(dataset, targets))

    def start_candidate(candidate: SearchCandidate, seed_offset: int) -> Trial | None:
        problem = build_problem(*candidate[0])
        spec = candidate[1].fit_to_parameter_limit(problem, _get_parameter_limit(problem))
        if spec is None:
            return None
        return _run_first_round(
            Trial.start_seeds(problem, budget, spec, NOISE_FREE_PRIOR_MULTIPLIER, seed_offset)
        )

    def add_candidates(candidates: Sequence[SearchCandidate]) -> None:
        if not any(map(_is_solved, trials)):
            calls = [partial(start_candidate, c, k) for k, c in enumerate(candidates, len(trials))]
            trials.extend(filter(None, budget.run_calls(calls, cost_limit, _is_solved)))

    cost_limit = budget.spent + CONFIG.cost_budget
    trials: list[Trial] = []
    add_candidates(SINGLE_LAYER_CANDIDATES)
    # A single layer of the right form is limited only by its grid, which is cheap to extend.
    if trials and (best := select_best_trial(*trials)).validation_loss < CONFIG.refinement_loss:
        trials = [refine_network(trial) if trial is best else trial for trial in trials]
    add_candidates(MULTILAYER_CANDIDATES)
    for survivor_count, rounds in CONFIG.halving_schedule:
        trials = sorted(trials, key=lambda trial: trial.validation_loss)[:survivor_count]
        if not trials or _is_solved(trials[0]):
            break
        calls = [partial(t.train_rounds, rounds, CONFIG.round_steps, "search") for t in trials]
        for index, continued in enumerate(budget.run_calls(calls, cost_limit)):
            trials[index] = select_best_trial(trials[index], continued)
        if all(trial.validation_loss > CONFIG.max_useful_loss for trial in trials):
            break
    return select_best_trial(*trials) if trials else None


def refine_network(trial: Trial) -> Trial:
    """Alternate training, grid extension and widening while the validation loss falls."""
    budget, failure_count, iteration = trial.budget, 0, 0
    cost_limit = budget.spent + CONFIG.cost_budget
    while (
        failure_count < CONFIG.max_failures
        and CONFIG.rounding_loss < trial.validation_loss < CONFIG.max_useful_loss
        and budget.is_within(cost_limit)
    ):
        grown, iteration = _grow_network(trial, iteration), iteration + 1
        candidate = grown.train_rounds(2, CONFIG.round_steps, "refine") if grown else trial
        loss_ratio = trial.validation_loss / max(candidate.validation_loss, 1e-300)
        # A larger network must lower the loss by a margin.
        trial = (
            candidate
            if loss_ratio > (1.0 if grown is trial else CONFIG.min_growth_ratio)
            else trial
        )
        failure_count = 0 if loss_ratio > CONFIG.min_progress_ratio else failure_count + 1
    return trial


def _is_solved(trial: Trial | None) -> bool:
    return trial is not None and trial.validation_loss <= CONFIG.solved_loss


def _run_first_round(seeds: Sequence[Trial]) -> Trial:
    if [layer.kind for layer in seeds[0].network.spec.layers] == ["add"]:
        # It is linear in its weights, and needs no damping.
        return replace(seeds[0], damping=1e-12).train_rounds(4, 2, "search")
    return select_best_trial(*Trial.train_together(seeds, 2, 10, "search"))


def _grow_network(trial: Trial, iteration: int) -> Trial | None:
    network, problem = trial.network, trial.problem
    if iteration % 2 == 0:
        return trial
    if iteration % 4 == 1 or len(network.layers) == 1:
        if problem.job.spec.network:
            return None
        growth = 2.0 if network.spec.basis == "bspline" else 1.5
        grown = trial.extend_grid(min(round(growth * network.spec.grid), MAX_GRID))
    else:
        grown = trial.with_network(
            widen_network(network, problem, problem.job.spec.seed + iteration)
        )
    return (
        grown
        if count_parameters(problem, grown.network.spec) <= _get_parameter_limit(problem)
        else None
    )


def _get_parameter_limit(problem: TableProblem) -> float:
    parameter_cap = problem.job.spec.training.max_parameters or CONFIG.max_parameters
    # Validation rows would expose a curve that merely passes through a few training rows.
    min_limit = CONFIG.min_parameter_limit if problem.validation else 0
    return min(
        parameter_cap,
        CONFIG.max_parameters,
        max(min_limit, CONFIG.max_parameters_per_residual * problem.train.y.numel()),
    )
