"""A comparison's status and report, computed from its runs on each request."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from operator import attrgetter
from statistics import median
from typing import Any, Literal, NamedTuple

from sqlalchemy.orm import Session, defer

from kan_engine.comparisons.analysis import build_report, compute_spread, is_cut_short, is_trained
from kan_engine.comparisons.equations import (
    describe_fitted_data,
    format_equations,
    is_typed_run,
    rank_equations,
)
from kan_engine.comparisons.lineup import format_network_label, get_network_kind
from kan_engine.spec.base import InputError, Spec
from kan_engine.spec.columns import EMPTY_PROFILE
from kan_engine.spec.comparison import Report, Result
from kan_engine.spec.metrics import Metrics, Scores
from kan_engine.spec.network import NetworkSpec
from kan_engine.spec.task import Task
from kan_store.tables import Comparison, Dataset, Model, Run, Status
from service.context import Context

Metric = Literal["rmse", "log_loss"]
MAX_LABEL_LENGTH = 200


class ComparisonEntry(Spec):
    """One network of a comparison, and its runs."""

    label: str
    network: NetworkSpec | None
    parameters: int | None
    edges: int | None
    run_ids: tuple[str, ...]


class StoredComparison(Spec):
    """The contents of `Comparison.spec`."""

    task: Task
    entries: tuple[ComparisonEntry, ...]
    has_equations: bool = False
    """Whether each entry is one run of typed equations."""

    @property
    def run_ids(self) -> list[str]:
        return [id for entry in self.entries for id in entry.run_ids]


class ComparisonReply(Report):
    id: str
    name: str | None
    dataset_id: str | None
    created_at: datetime
    task: Task
    status: Status
    """`succeeded` once all runs have ended, none was canceled, and at least one succeeded."""
    runs: dict[Status, int]
    """How many have each status."""


class _ScoredRun(NamedTuple):
    metrics: Metrics
    model: Model | None


def group_runs(
    runs: Sequence[Run], dataset: Dataset | None, labels: Sequence[str] = ()
) -> StoredComparison:
    """Group runs that differ only in their seeds. Refuses runs whose errors are not comparable.

    Runs that all have typed equations are not grouped, and `labels` names them.
    """
    first, has_equations = runs[0], all(is_typed_run(run.spec) for run in runs)
    describe_task = describe_fitted_data if has_equations else attrgetter("task")
    groups: dict[Any, list[Run]] = {}
    for run in runs:
        for field, value, expected in (
            ("dataset", run.dataset_id, first.dataset_id),
            ("task", describe_task(run.spec), describe_task(first.spec)),
            ("split", run.spec.split.freeze_defaults(), first.spec.split.freeze_defaults()),
        ):
            if value != expected:
                raise InputError(
                    "not_comparable",
                    f"Run {run.id} has another {field} than run {first.id}, so their errors come "
                    "from different rows. Compare runs that share a dataset, task and split.",
                )
        settings = run.spec.model_dump_json(exclude={"seed", "device"})
        groups.setdefault((settings, run.parent_model_id), []).append(run)
    if has_equations:
        return _list_equations(runs, labels)
    shape = first.spec.task.get_network_shape(dataset.profile if dataset else EMPTY_PROFILE)
    entries, label_counts = [], Counter[str]()
    for group in groups.values():
        network = group[0].spec.network
        count = network.count_parameters(*shape) if network and network.layers else None
        label_counts[label := format_network_label(network, *shape)] += 1
        entries.append(
            ComparisonEntry(
                label=label if label_counts[label] == 1 else f"{label} ({label_counts[label]})",
                network=network,
                parameters=count and count.parameters,
                edges=count and count.edges,
                run_ids=tuple(run.id for run in group),
            )
        )
    return StoredComparison(task=first.spec.task, entries=tuple(entries))


def _list_equations(runs: Sequence[Run], labels: Sequence[str]) -> StoredComparison:
    entries: dict[str, ComparisonEntry] = {}
    for index, run in enumerate(runs):
        label = labels[index] if labels else format_equations(run.spec)[:MAX_LABEL_LENGTH]
        label = f"{label} ({run.id})" if label in entries else label
        entries[label] = ComparisonEntry(
            label=label, network=None, parameters=None, edges=None, run_ids=(run.id,)
        )
    return StoredComparison(
        task=runs[0].spec.task, entries=(*entries.values(),), has_equations=True
    )


def describe_comparison(ctx: Context, session: Session, comparison: Comparison) -> ComparisonReply:
    stored = StoredComparison.model_validate(comparison.spec)
    model_id = Run.model_id if stored.has_equations else Run.network_model_id
    query = ctx.select(Run).add_columns(Model).outerjoin(Model, Model.id == model_id)
    query = query.where(Run.id.in_(stored.run_ids)).options(defer(Run.spec))
    runs_by_id = {run.id: (run, model) for run, model in session.execute(query)}
    metric: Metric = "log_loss" if stored.task.kind == "classification" else "rmse"
    results = [
        _summarize_entry(
            entry, [runs_by_id[id] for id in entry.run_ids if id in runs_by_id], metric
        )
        for entry in stored.entries
    ]
    counts = Counter(run.status for run, _ in runs_by_id.values())
    report = build_report(results, metric)
    if stored.has_equations:
        models = {e.label: runs_by_id.get(e.run_ids[0], (None, None))[1] for e in stored.entries}
        ranking = rank_equations({label: model.card for label, model in models.items() if model})
        report = report.model_copy(update={"ranking": ranking, "orders": (), "savings": ()})
    return ComparisonReply(
        **dict(report),
        id=comparison.id,
        name=comparison.name,
        dataset_id=comparison.dataset_id,
        created_at=comparison.created_at,
        task=stored.task,
        status=_aggregate_status(counts),
        runs=dict(counts),
    )


def _get_error(scores: Scores | None, metric: Metric) -> float | None:
    if scores is None:
        return None
    return scores.log_loss if metric == "log_loss" else scores.rmse


def _aggregate_status(counts: Counter[Status]) -> Status:
    if counts["queued"] or counts["running"]:
        return "queued" if counts["queued"] == counts.total() else "running"
    if counts["canceled"]:
        return "canceled"
    return "succeeded" if counts["succeeded"] else "failed"


def _summarize_entry(
    entry: ComparisonEntry, runs: Sequence[tuple[Run, Model | None]], metric: Metric
) -> Result:
    # A run's own metrics may be its formula's, so the network's card comes first.
    scored = [
        _ScoredRun(model.card.metrics if model else run.metrics, model)
        for run, model in runs
        if run.status == "succeeded" and run.metrics
    ]
    errors = [
        _get_error(scored_run.metrics.held_out, metric) if is_trained(scored_run.metrics) else None
        for scored_run in scored
    ]
    cut_short = Counter(
        metrics.stop_reason
        for metrics, _ in scored
        if is_cut_short(metrics, runs[0][0].spec.training)
    )
    ranked = sorted(range(len(scored)), key=lambda i: (errors[i] is None, errors[i] or 0))
    best = next((model for i in ranked if (model := scored[i].model)), None)
    failures = [run.error_detail for run, _ in runs if run.status == "failed"]
    held_out = compute_spread(errors)
    return Result(
        label=entry.label,
        kind=get_network_kind(entry.network),
        network=entry.network,
        parameters=best.card.parameters if best else entry.parameters,
        edges=best.card.edges if best else entry.edges,
        bytes=best and best.bytes,
        held_out_error=held_out.median,
        held_out=held_out,
        train=compute_spread(
            [_get_error(scored_run.metrics.train, metric) for scored_run in scored]
        ),
        seconds=median(scored_run.metrics.seconds for scored_run in scored) if scored else None,
        succeeded=len(scored),
        failed=len(failures),
        cut_short=dict(cut_short),
        untrained=sum(not is_trained(metrics) for metrics, _ in scored),
        error=failures[0] if failures else None,
        run_ids=tuple(run.id for run, _ in runs),
        model_id=best and best.id,
    )
