"""Training on a table, from the run's spec to its model."""

import copy
import math
from functools import partial

from kan_engine.models.table import TableModel
from kan_engine.networks.ensemble import Ensemble, get_base_function, get_networks
from kan_engine.networks.function import Function
from kan_engine.networks.grid_extension import extend_grid
from kan_engine.networks.network import Network
from kan_engine.spec.lineage import make_mismatch_error
from kan_engine.spec.network import LeanSpec, MultSpec, NetworkSpec
from kan_engine.tasks.base import Job
from kan_engine.tasks.table.budget import ComputeBudget
from kan_engine.tasks.table.convolution import fit_shared_encoding, select_convolution_optimizer
from kan_engine.tasks.table.correction_search import add_correction
from kan_engine.tasks.table.dataset import TableDataset
from kan_engine.tasks.table.likelihood import build_screened_dataset
from kan_engine.tasks.table.preprocessing import (
    fit_decoding,
    fit_encoding,
    fit_standard_target_scaling,
    fit_uncentered_target_scaling,
)
from kan_engine.tasks.table.problem import TableProblem
from kan_engine.tasks.table.report import build_table_model
from kan_engine.tasks.table.search import allows_correction, search_members
from kan_engine.tasks.table.training import TrainedNetwork, train_network
from kan_engine.tasks.table.warm_start import build_problem_from_parent

POLISH_FRACTION = 0.1

type Members = list[tuple[TrainedNetwork, float]]


def fit_table(job: Job) -> TableModel:
    job = select_convolution_optimizer(job)
    budget, training = ComputeBudget(job.progress, job.device), job.spec.training
    parent_problem = build_problem_from_parent(job) if job.parent else None
    dataset = parent_problem.dataset if parent_problem else build_screened_dataset(job)
    should_polish = training.polish and len(dataset.split.validation) > 0
    with budget.limit_phase(1 - POLISH_FRACTION * should_polish):
        with budget.limit_phase(1 / (1 + len(training.grids))):
            members = (
                _train_from_parent(parent_problem, budget)
                if parent_problem
                else _train_from_scratch(dataset, budget)
            )
        for grid_index, grid in enumerate(training.grids):
            with budget.limit_phase(1 / (len(training.grids) - grid_index)):
                members = _extend_members(members, grid, budget)
    problem, function = (
        members[0][0].problem,
        _combine_members([member.network for member, _ in members], members),
    )
    problem.stop_reason = budget.stop_reason or members[0][0].stop_reason
    polished = None
    if should_polish and not job.progress.stop_reason:
        calls = [member.polish_network for member, _ in members]
        polished = _combine_members(budget.run_phases(calls), members)
    if job.parent or (allows_correction(members[0][0]) and not budget.stop_reason):
        function, polished = add_correction(problem, function, polished)
    return build_table_model(problem, function, polished)


def _train_from_scratch(dataset: TableDataset, budget: ComputeBudget) -> Members:
    spec = dataset.job.spec.network
    if not spec or not spec.layers:
        return search_members(dataset, budget)
    inputs, outputs = dataset.task.get_network_shape(dataset.job.profile)
    ends_in_product = _ends_in_product(spec.resolve_defaults(inputs, outputs), inputs)
    decoding = fit_decoding(
        dataset, fit_uncentered_target_scaling if ends_in_product else fit_standard_target_scaling
    )
    encoding = fit_shared_encoding(dataset) if spec.has_convolutions else fit_encoding(dataset)
    problem = TableProblem(dataset, encoding, decoding)
    network = Network.build(spec, problem.train.x, outputs, dataset.job.spec.seed)
    return [(train_network(problem, budget, network), 1.0)]


def _ends_in_product(spec: NetworkSpec, feature_count: int) -> bool:
    """Return whether an output has no additive term that could represent the target's mean."""
    last = spec.layers[-1]
    inputs = spec.lay_out_layers(feature_count, last.width or 0)[-1].input_count
    if isinstance(last, LeanSpec):
        return last.multiplied == inputs != 1
    return isinstance(last, MultSpec) and last.additive != last.width and last.order > 1


def _train_from_parent(problem: TableProblem, budget: ComputeBudget) -> Members:
    job = problem.job
    assert job.parent
    function = copy.deepcopy(get_base_function(job.parent.function)).to(job.device, problem.dtype)
    networks = get_networks(function)
    if job.spec.training.grids and any(type(network) is not Network for network in networks):
        raise make_mismatch_error(
            'The parent was edited, so use the edit "extend_grid", not "grids".'
        )
    member_weights = function.member_weights if isinstance(function, Ensemble) else (1.0,)
    calls = [partial(train_network, problem, budget, network) for network in networks]
    return list(zip(budget.run_phases(calls), member_weights, strict=True))


def _extend_members(members: Members, grid: int, budget: ComputeBudget) -> Members:
    """Extend each member to `grid` and retrain it, unless its validation loss rises."""
    problem, rejection_reasons = members[0][0].problem, []
    extended: Members = []
    training = problem.job.spec.training
    remaining_parameters = (training.max_parameters or math.inf) - sum(
        len(member.network.weights) for member, _ in members
    )
    for member, member_weight in members:
        network = extend_grid(member.network, grid, problem.train.x)
        added_count = len(network.weights) - len(member.network.weights)
        with budget.limit_phase(1 / (len(members) - len(extended))):
            candidate = (
                train_network(problem, budget, network, f"grid_{grid}")
                if added_count <= remaining_parameters
                else None
            )
        if candidate and candidate.validation_loss <= member.validation_loss:
            member, remaining_parameters = candidate, remaining_parameters - added_count
        else:
            rejection_reasons.append(
                "raised the held-out error" if candidate else 'passed "max_parameters"'
            )
        extended.append((member, member_weight))
    if rejection_reasons:
        scope = (
            f" for {len(rejection_reasons)} of {len(members)} members" if len(members) > 1 else ""
        )
        problem.dataset.notices.append(
            f"Grid {grid} {rejection_reasons[0]}{scope}, so that step was undone."
        )
    return extended


def _combine_members(networks: list[Network], members: Members) -> Function:
    return (
        Ensemble(networks, [member_weight for _, member_weight in members])
        if len(members) > 1
        else networks[0]
    )
