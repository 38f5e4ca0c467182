"""Validate a run and count its parameters, without queueing it."""

import re

from kan_engine.spec.base import InputError
from kan_engine.spec.columns import EMPTY_PROFILE, Profile
from kan_engine.spec.dynamics import OdeTask
from kan_engine.spec.expression import collect_constants
from kan_engine.spec.formula import FormulaSpec
from kan_engine.spec.network import ParameterCount
from kan_engine.spec.pde import PdeTask
from kan_engine.spec.run import RunSpec
from kan_engine.spec.task import Task
from kan_store.tables import Dataset
from service.bodies import LimitedRequest
from service.context import Context, Ctx
from service.ingest.storage import open_dataset
from service.jobs.costs import MAX_INLINE_BYTES, Cost, estimate_fixed_cost, estimate_query_cost
from service.routing import RoutePolicy, create_router
from service.schemas import Id, ResponseModel

router = create_router("runs")

MAX_CHECKED_CELLS = 200_000
ROW_CHECK_SECONDS = 0.05
_SLOW_TASK_KINDS = re.compile(rb'"(ode|pde)"')
_ERRORS_INDEPENDENT_OF_LATER_ROWS = ("repeated_time", "constant_varies")


class PreviewRequest(RunSpec):
    dataset_id: Id | None = None
    """Required, except for a PDE."""
    check_constants: bool = True
    """False accepts any name as a constant and ignores the constants' settings, so that a form can
    list the constants before it has their `guesses`."""


class Preview(ResponseModel):
    task: Task
    """The task with its default columns resolved."""
    count: ParameterCount | None
    """Null if the layers are chosen during the run."""
    task_constants: list[str]
    """The names that the task's `guesses` may have: its constants, and an ODE's hidden states."""
    formula_constants: list[str]
    """The constants of the formula's `expressions`."""


async def _estimate_preview_cost(request: LimitedRequest) -> Cost | None:
    """An ODE's preview reads rows and a PDE's expands derivatives, so they need a job process."""
    if request.body_size > MAX_INLINE_BYTES or _SLOW_TASK_KINDS.search(await request.body()):
        return await estimate_fixed_cost(ROW_CHECK_SECONDS)(request)
    return await estimate_query_cost(request)


@router.post("/run-previews")
@RoutePolicy(read_only=True, cost=_estimate_preview_cost)
def preview_run(request: PreviewRequest, ctx: Ctx) -> Preview:
    """The columns that a run would read and its network's size, or why it would be refused.

    For an ODE task, the first 200,000 cells are also checked, as for repeated times.
    """
    if request.dataset_id is None and request.requires_dataset:
        raise InputError("invalid_request", 'Give a "dataset_id".')
    dataset = ctx.get(Dataset, request.dataset_id) if request.dataset_id else None
    profile = dataset.profile if dataset else EMPTY_PROFILE
    task_constants, formula_constants = _list_constants(request, profile)
    if not request.check_constants:
        request = _declare_constants(request, task_constants, formula_constants)
    spec = request.resolve_columns(profile)
    task, network = spec.task, spec.network
    count = (
        network.count_parameters(*task.get_network_shape(profile))
        if network and network.layers
        else None
    )
    if dataset and isinstance(task, OdeTask):
        _check_trajectories(ctx, dataset, spec, task)
    return Preview(
        task=task, count=count, task_constants=task_constants, formula_constants=formula_constants
    )


def _list_constants(spec: RunSpec, profile: Profile) -> tuple[list[str], list[str]]:
    """Return the names that the task's `guesses` may have, and those that the formula's may."""
    task_constants: list[str] = []
    variables = [column.name for column in profile.columns]
    if isinstance(task := spec.task, OdeTask):
        rates = task.build_known_rates() if task.known else None
        expressions = [*(rates or ()), *task.build_bolus_factors().values()]
        task_constants = [*collect_constants(expressions), *task.hidden_names]
        variables += task.hidden_names
    elif isinstance(task, PdeTask):
        task_constants = list(collect_constants(task.system.residuals))
    formula = spec.formula if isinstance(spec.formula, FormulaSpec) else FormulaSpec()
    formulas = formula.parse_expressions(tuple(variables))
    return task_constants, list(collect_constants(formulas.values()))


def _declare_constants(
    request: PreviewRequest, task_constants: list[str], formula_constants: list[str]
) -> PreviewRequest:
    """Give each constant a neutral guess. A PDE's are fixed, as it may have no data to fit them."""
    updates = {}
    for field, names in (("task", task_constants), ("formula", formula_constants)):
        if isinstance(part := getattr(request, field), OdeTask | PdeTask | FormulaSpec):
            bounds = dict.fromkeys(names, (1.0, 1.0)) if isinstance(part, PdeTask) else {}
            settings = {"guesses": dict.fromkeys(names, 1.0), "bounds": bounds}
            updates[field] = part.model_copy(update=settings)
    return request.model_copy(update=updates)


def _check_trajectories(ctx: Context, dataset: Dataset, spec: RunSpec, task: OdeTask) -> None:
    """Raise the `InputError` that the worker would raise on reading the dataset's first rows."""
    from kan_engine.data.trajectory_splits import read_and_split  # It loads torch.

    file = open_dataset(ctx.store.blobs, dataset)
    max_rows = MAX_CHECKED_CELLS // len(spec.columns)
    batch = next(file.iter_batches(max_rows, columns=list(spec.columns), use_threads=False))
    try:
        read_and_split(batch.to_pandas(), task, spec.split)
    except InputError as error:
        if len(batch) == dataset.rows or error.code in _ERRORS_INDEPENDENT_OF_LATER_ROWS:
            raise
