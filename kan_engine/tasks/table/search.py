"""Select the scalings, networks and regularisation for a run that gives no network."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from kan_engine.networks.network import Network
from kan_engine.tasks.table import precision_search
from kan_engine.tasks.table.architectures import choose_default_network
from kan_engine.tasks.table.budget import ComputeBudget
from kan_engine.tasks.table.dataset import TableDataset
from kan_engine.tasks.table.ensemble_search import FINE_GRID_CONFIGS, EnsembleSearch
from kan_engine.tasks.table.feature_selection import rank_columns
from kan_engine.tasks.table.preprocessing import fit_decoding, fit_deskewed_scaling, fit_encoding
from kan_engine.tasks.table.problem import TableProblem
from kan_engine.tasks.table.training import (
    SAMPLE_ROWS,
    TrainedNetwork,
    train_network,
    train_on_increasing_samples,
)
from kan_engine.tasks.table.trial import Trial


@dataclass(frozen=True)
class TableSearchConfig:
    """The thresholds that select among the searches and size them."""

    precision_search_rows: int = 1000
    single_network_loss: float = 1e-3**2
    """Below this relative mean squared error, the precision search gives the model."""
    max_loss_ratio: float = 0.7
    """Another scaling replaces the default one below this fraction of its loss."""
    max_unscreened_inputs: int = 30
    selected_input_counts: tuple[int, int] = (16, 250)
    """The input counts that are tried on a wider table."""
    max_lm_classes: int = 8
    """Each class adds to the Jacobian, and beyond this many Adam gets further in the same time."""
    max_encoded_elements: int = 32_000_000
    min_full_data_steps: int = 6
    """The fewest steps on all rows that justify another member."""


CONFIG = TableSearchConfig()


def search_members(
    dataset: TableDataset, budget: ComputeBudget
) -> list[tuple[TrainedNetwork, float]]:
    """Return the model's members and their weights, trained on all of the training rows."""
    dataset = _subsample_to_memory_limit(dataset)
    default_problem, spec = _build_default_problem(dataset), dataset.job.spec
    selected: list[tuple[Trial, float]] = []
    has_many_classes = dataset.classes and len(dataset.classes.classes) > CONFIG.max_lm_classes
    if has_many_classes and spec.training.optimizer == "auto":
        default_problem.training = spec.training.model_copy(update={"optimizer": "adam"})
    if default_problem.training.select_optimizer(1, 1) == "lm":
        with budget.limit_phase(
            0.8 if len(dataset.split.train) > CONFIG.precision_search_rows else 1.0
        ):
            selected = _search_on_samples(_select_inputs(default_problem, budget), budget)
    if not selected:
        network = Network.build(
            choose_default_network(default_problem),
            default_problem.train.x,
            default_problem.train.y.shape[1],
            spec.seed,
        )
        return [(train_network(default_problem, budget, network), 1.0)]
    full_problem = selected[0][0].problem
    if len(full_problem.train.x) < len(dataset.split.train):
        full_problem = TableProblem(dataset, full_problem.encoding, full_problem.decoding)
    cost_limit = _get_full_data_budget(dataset) / len(selected)
    calls = [partial(train_on_increasing_samples, t, full_problem, cost_limit) for t, _ in selected]
    return [
        (replace(trial, stop_reason="converged"), member_weight)
        for trial, (_, member_weight) in zip(budget.run_phases(calls), selected, strict=True)
    ]


def allows_correction(best_member: TrainedNetwork) -> bool:
    """Return whether the run searched for an ensemble, to which it may add a local correction."""
    spec = best_member.problem.job.spec
    return (
        not (spec.network and spec.network.layers)
        and spec.training.max_members != 1
        and spec.training.select_optimizer(1, 1) == "lm"
        and best_member.validation_loss >= CONFIG.single_network_loss
    )


def _subsample_to_memory_limit(dataset: TableDataset) -> TableDataset:
    """Subsample the rows if indicator features would exceed the memory limit."""
    inputs, rows = dataset.task.get_network_shape(dataset.job.profile)[0], len(dataset.split.train)
    max_rows = max(CONFIG.max_encoded_elements, 2 * rows * len(dataset.inputs)) // inputs
    if rows <= max_rows:
        return dataset
    dataset.notices.append(
        f"The columns make {inputs:,} inputs, so to bound memory the search trained on "
        f'{max_rows:,} of the {rows:,} training rows. A given "network" trains on all of them.'
    )
    return dataset.subsample(max_rows)


def _build_default_problem(dataset: TableDataset) -> TableProblem:
    return TableProblem(dataset, fit_encoding(dataset, fit_deskewed_scaling), fit_decoding(dataset))


def _select_inputs(default_problem: TableProblem, budget: ComputeBudget) -> TableProblem:
    """Keep the subset of the ranked inputs that gives the better first network."""
    dataset = default_problem.dataset
    if len(dataset.inputs) <= CONFIG.max_unscreened_inputs:
        return default_problem
    ranked = rank_columns(default_problem)
    options = [
        _build_default_problem(dataset.select_inputs(ranked[:count]))
        for count in CONFIG.selected_input_counts
    ]
    searches = [EnsembleSearch(_subsample_for_search(option), budget) for option in options]
    for search in searches:
        with budget.progress.limit_fraction(0.15):
            search.add_first_trial()
    chosen = options[searches[1].best_loss < searches[0].best_loss]
    if dropped_count := len(ranked) - len(chosen.dataset.inputs):
        dataset.notices.append(
            f"The model does not read the {dropped_count:,} inputs of least importance."
        )
    return chosen


def _search_on_samples(
    default_problem: TableProblem, budget: ComputeBudget
) -> list[tuple[Trial, float]]:
    dataset, precise_trial = default_problem.dataset, None
    if not dataset.classes and len(dataset.inputs) <= CONFIG.max_unscreened_inputs:
        with budget.limit_phase(0.4):
            precise_trial = precision_search.search_precise_network(
                dataset.subsample(CONFIG.precision_search_rows), budget
            )
        with budget.limit_phase(
            1.0
            if precise_trial and precise_trial.validation_loss < CONFIG.single_network_loss
            else 0.3
        ):
            precise_trial = precise_trial and precision_search.refine_network(precise_trial)
    if precise_trial and precise_trial.validation_loss < CONFIG.single_network_loss:
        return [(precise_trial, 1.0)]
    search = EnsembleSearch(_subsample_for_search(default_problem), budget)
    cost_limit = budget.spent + _get_ensemble_budget(search.problem)
    if precise_trial:
        start_alternative = partial(_start_search_from, precise_trial, search.problem.dataset)
        phases: list[Callable[[], EnsembleSearch]] = [search.add_first_trial, start_alternative]
        _, alternative = budget.run_phases(phases)
        if alternative.best_loss < CONFIG.max_loss_ratio * search.best_loss:
            # The logarithm may win only because it stretches part of a fast oscillation.
            search.train_configs(FINE_GRID_CONFIGS)
        if alternative.best_loss < CONFIG.max_loss_ratio * search.best_loss:
            search = alternative
    elif not search.add_first_trial().trials:
        return []
    search.add_trials(cost_limit)
    weight_count = max(len(trial.network.weights) for trial in search.trials)
    residual_count = len(dataset.split.train) * len(default_problem.decoding.output_names)
    step_cost = budget.costs.estimate_step_seconds(
        weight_count, residual_count, use_float32_jacobian=True
    )
    return search.select_members(
        max_affordable=math.ceil(
            _get_full_data_budget(dataset) / (CONFIG.min_full_data_steps * step_cost)
        )
    )


def _start_search_from(precise_trial: Trial, dataset: TableDataset) -> EnsembleSearch:
    """Return an ensemble search in the scalings of `precise_trial`, with it as first trial."""
    problem = TableProblem(dataset, precise_trial.problem.encoding, precise_trial.problem.decoding)
    search = EnsembleSearch(
        problem, precise_trial.budget, precision_search.NOISY_DATA_ARCHITECTURES
    )
    search.trials.append(precise_trial.with_problem(problem).train_rounds(1, 5, "train"))
    return search.add_first_trial()


def _subsample_for_search(problem: TableProblem) -> TableProblem:
    """Use fewer rows for more outputs, since the cost is proportional to their product."""
    return problem.subsample(
        max(
            CONFIG.precision_search_rows,
            round(SAMPLE_ROWS / math.sqrt(len(problem.decoding.output_names))),
        )
    )


def _get_ensemble_budget(sample: TableProblem) -> float:
    residual_count = sample.train.y.numel()
    # A local correction lowers the error more than further members would.
    if sample.training.max_centers:
        return min(max(1.5 + residual_count / 400, 2.6), 9.0)
    return min(3.0 + residual_count / 250, 9.0)


def _get_full_data_budget(dataset: TableDataset) -> float:
    return 5.0 * math.sqrt(max(len(dataset.split.train) / 6000, 1.0))
