"""Compatibility checks between a run and its parent model's card."""

from kan_engine.spec.base import InputError
from kan_engine.spec.capabilities import HasFixedStructure
from kan_engine.spec.card import ModelCard
from kan_engine.spec.columns import Profile
from kan_engine.spec.dynamics import OdeTask
from kan_engine.spec.edits import check_edits
from kan_engine.spec.pde import PdeTask
from kan_engine.spec.run import RunSpec
from kan_engine.spec.tables import TableTask

_ODE_STRUCTURE_FIELDS = (
    "variables",
    "states",
    "network_inputs",
    "network_outputs",
    "known",
    "field",
    "conserved",
)


def check_parent(run: RunSpec, profile: Profile, parent: ModelCard | None) -> None:
    """Raise `InputError` unless the resolved `run` and its edits are compatible with `parent`."""
    check_edits(run.edits, parent)
    if parent is None:
        return
    task, parent_task = run.task, parent.task
    if task.kind != parent_task.kind:
        raise make_mismatch_error(
            f"The parent's task is {parent_task.kind}, so a {task.kind} run cannot use it."
        )
    if run.network:
        raise make_mismatch_error('A run goes on with its parent\'s network. Leave "network" out.')
    if isinstance(task, TableTask):
        _check_table_parent(task, profile, parent)
    elif isinstance(task, HasFixedStructure):
        _check_structure(run, task, parent)
    elif isinstance(task, PdeTask):
        _check_pde_parent(run, task, parent)
    elif isinstance(task, OdeTask) and any(
        getattr(parent_task, name) != getattr(task, name) for name in _ODE_STRUCTURE_FIELDS
    ):
        raise make_mismatch_error(
            "The parent model has other states, inputs, known terms or conserved quantities than "
            "this task. Use the parent's task, or train without a parent."
        )


def make_mismatch_error(detail: str) -> InputError:
    return InputError("parent_mismatch", detail)


def _check_structure(run: RunSpec, task: HasFixedStructure, parent: ModelCard) -> None:
    if run.edits:
        detail = f'A task of kind {run.task.kind!r} does not support "edits". Leave it out.'
        raise InputError("invalid_edit", detail)
    for name in task.structure_fields:
        if getattr(task, name) != getattr(parent.task, name):
            raise make_mismatch_error(
                f'The parent model has another "{name}" than this task. Use the parent\'s task, '
                "or train without a parent."
            )


def _check_pde_parent(run: RunSpec, task: PdeTask, parent: ModelCard) -> None:
    if run.edits:
        raise InputError("invalid_edit", 'The solution of a PDE has no edits. Leave "edits" out.')
    task.check_settings(parent.network, run.training, run.split)
    assert isinstance(parent.task, PdeTask)
    shapes = [(each.domain, each.fields, set(each.periodic)) for each in (task, parent.task)]
    if shapes[0] != shapes[1]:
        raise make_mismatch_error(
            'The parent model has another "domain", "fields" or "periodic" than this task. '
            "Use the parent's, or train without a parent."
        )


def _check_table_parent(task: TableTask, profile: Profile, parent: ModelCard) -> None:
    if parent.network is None:
        raise make_mismatch_error("The parent is a formula. Go on from its run's network model.")
    targets = tuple(column.name for column in parent.columns if column.role == "target")
    if task.target_names != targets:
        raise make_mismatch_error(
            f"The parent predicts {list(targets)}, not {list(task.target_names)}. "
            'Leave "task" out to use the parent\'s.'
        )
    input_types = {name: profile.get_column(name).type for name in task.inputs or ()}
    for column in parent.columns:
        if column.role == "input" and input_types.get(column.name) != column.type:
            raise make_mismatch_error(
                f"The parent needs the {column.type} column {column.name!r} among the run's inputs."
            )
