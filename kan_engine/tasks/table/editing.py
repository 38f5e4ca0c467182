"""Edit and retrain a table model."""

import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from kan_engine.models.base import Model
from kan_engine.models.table import TableModel
from kan_engine.networks.ensemble import Ensemble, get_base_function
from kan_engine.networks.function import Function
from kan_engine.networks.local_correction import LocalCorrection
from kan_engine.networks.network import Network
from kan_engine.optim.objective import LeadingWeightsPenalty, Penalty, Ridge
from kan_engine.spec.edits import ExtendGrid, RemoveInput, Retrain, is_editable
from kan_engine.tasks.base import Job
from kan_engine.tasks.editing import edit_network
from kan_engine.tasks.table import report as table_report
from kan_engine.tasks.table.budget import ComputeBudget
from kan_engine.tasks.table.problem import TableProblem
from kan_engine.tasks.table.training import SAMPLE_ROWS, train_network
from kan_engine.tasks.table.warm_start import build_problem_from_parent

STEPS_PER_LM_STEP = {"lm": 1, "lbfgs": 10, "adam": 15}
"""The steps that each optimiser takes on a table for one of Levenberg-Marquardt."""
ROWS_PER_WEIGHT = 10
RIDGE_PRECISION = 10.0
"""Of the prior on each weight while sparsifying."""


class TableEditTrainer:
    """Trains between edits. Trial steps on a large table use a subsample."""

    penalty_scale = 1.0

    def __init__(self, problem: TableProblem, weights: int) -> None:
        self.full_problem, self.sampled_problem = (
            problem,
            problem.subsample(max(SAMPLE_ROWS, ROWS_PER_WEIGHT * weights)),
        )
        self.x = problem.non_test.x

    def train_network(
        self, network: Network, steps: int | None, stage: str, penalty: Penalty | None
    ) -> Tensor:
        if steps is None:
            budget = ComputeBudget(self.full_problem.job.progress, self.full_problem.job.device)
            return train_network(self.full_problem, budget, network, stage).network.weights
        problem = self.sampled_problem
        steps *= STEPS_PER_LM_STEP[problem.create_optimizer(network).name]
        if penalty:
            # The sparsity penalty ignores curvature, so noisy data needs a prior as well.
            variance = self.compute_error(network) ** 2 / problem.train.y.numel()
            ridge = Ridge(network.weights.new_tensor(RIDGE_PRECISION * variance))
            penalty = LeadingWeightsPenalty(len(network.weights), penalty, ridge)
        # A penalty raises the held-out error on purpose, so that must not choose the weights.
        early_stop = penalty is None
        network = problem.fit(
            network, steps=steps, stage=stage, penalty=penalty, early_stop=early_stop
        )
        return network.weights

    def compute_error(self, network: Network) -> float:
        return math.sqrt(self.sampled_problem.compute_loss(network))


def edit_table_model(job: Job, parent: TableModel) -> tuple[Model, list[str]]:
    problem = build_problem_from_parent(job)
    members, notices = _select_members(job, parent.describe_structure().networks)
    editors = [edit_network(job, m, TableEditTrainer(problem, len(m.weights))) for m in members]
    drafts = [editor.network for editor in editors]
    column_indices = parent.encoding.column_indices
    active_mask = np.any([draft.layers[0].active_mask.any(axis=1) for draft in drafts], axis=0)
    # A model needs one column even if it is constant, to know how many rows are asked for.
    kept_mask = np.isin(
        column_indices, column_indices[active_mask] if active_mask.any() else column_indices[0]
    )
    for draft in drafts:
        draft.take_inputs(np.flatnonzero(kept_mask))
    unused_columns = [
        parent.encoding.columns[index].name for index in np.unique(column_indices[~kept_mask])
    ]
    if unused_columns:
        notices.append(f"The model no longer reads {', '.join(map(repr, unused_columns))}.")
    networks = [draft.build_network() for draft in drafts]
    function: Function = networks[0]
    if isinstance(base := get_base_function(parent.function), Ensemble) and len(networks) > 1:
        function = Ensemble(networks, base.member_weights)
    if isinstance(parent.function, LocalCorrection):
        notices.append("Edits apply to the networks, without the parent's local correction.")
    encoding = problem.encoding.drop_columns(unused_columns)
    model = table_report.build_table_model(
        TableProblem(problem.dataset, encoding, parent.decoding), function
    )
    inputs = tuple(column.name for column in encoding.columns)
    task = model.card.task.model_copy(update={"inputs": inputs})
    return model.with_card(task=task), [*editors[0].notices, *notices]


def _select_members(job: Job, members: Sequence[Network]) -> tuple[Sequence[Network], list[str]]:
    """Return the networks to edit: all, if every edit applies to each member alike."""
    applies_to_all = all(
        isinstance(edit, RemoveInput | ExtendGrid | Retrain) for edit in job.spec.edits
    )
    if len(members) == 1 or (
        applies_to_all and all(is_editable(member.spec) for member in members)
    ):
        return members, []
    return members[:1], [f"The parent averages {len(members)} networks. This is the first, edited."]
