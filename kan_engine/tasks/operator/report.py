"""The scores and the card of an operator model."""

from typing import NamedTuple

import numpy as np

from kan_engine.arrays import IndexArray
from kan_engine.models.operator import OperatorModel, predict_targets
from kan_engine.spec.card import ModelCard, ModelColumn
from kan_engine.spec.metrics import Metrics, Scores, finite_or_none
from kan_engine.spec.operator import OperatorSummary
from kan_engine.stats.scores import compute_scores
from kan_engine.tasks.operator.search import Candidate, OperatorSearch

MAX_UNEXPLAINED_FRACTION = 0.5


class SampleScores(NamedTuple):
    scores: Scores
    relative_errors: dict[str, float | None]


def score_samples(candidate: Candidate, samples: IndexArray) -> SampleScores:
    problem, targets = candidate.problem, candidate.problem.dataset.task.targets
    table = problem.dataset.table.select_samples(samples)
    features = problem.examples.features[samples]
    predicted = predict_targets(problem.encoding, candidate.operator, table, features)
    actual = np.stack([table.values[name] for name in targets], axis=1)
    relative_errors = {}
    for name, values, estimates in zip(targets, actual.T, predicted.T, strict=True):
        mask = np.isfinite(values)
        errors, norms = (
            np.bincount(table.sample_indices[mask], np.square(part[mask]))
            for part in (estimates - values, values)
        )
        ratios = np.sqrt(errors[norms > 0] / norms[norms > 0])
        relative_errors[name] = finite_or_none(float(ratios.mean())) if len(ratios) else None
    has_target = np.isfinite(actual).any(axis=1)
    scores = compute_scores(actual[has_target], predicted[has_target], targets)
    return SampleScores(scores, relative_errors)


def build_model(search: OperatorSearch, selected: Candidate, final: Candidate) -> OperatorModel:
    """Return the model of `final`. Without test samples, `selected` gives the held-out scores."""
    dataset, job, operator = search.dataset, search.job, final.operator
    task, split, is_polished = dataset.task, dataset.split, final is not selected
    held_out = None
    if len(split.test):
        held_out = score_samples(final, split.test)
    elif len(split.validation):
        held_out = score_samples(selected, split.validation)
    parameter_count = sum(len(network.weights) for network in operator.networks)
    metrics = Metrics(
        parameters=parameter_count,
        train=score_samples(final, split.non_test if is_polished else split.train).scores,
        held_out=held_out and held_out.scores,
        held_out_from=held_out and ("test" if len(split.test) else "validation"),
        polished=is_polished,
        optimizer=search.trainer.optimizer_name if operator.correction else "ridge",
        steps=job.progress.step,
        seconds=job.progress.seconds,
        stop_reason=search.stop_reason,
    )
    scalings = final.problem.encoding.scalings
    summary = OperatorSummary(
        samples=dataset.table.sample_count,
        sensors={each.name: len(each.points) for each in dataset.sensors},
        transforms={n: each.nonlinearity for n, each in scalings.items() if not each.is_linear},
        input_components=final.problem.encoding.components.shape[1],
        output_components=operator.linear.output_count,
        is_linear=operator.correction is None,
        symmetries=tuple(symmetry.name for symmetry in final.symmetries),
        trunk=operator.trunk.spec,
        trunk_parameters=len(operator.trunk.weights),
        relative_error=held_out.relative_errors if held_out else dict.fromkeys(task.targets),
    )
    card = ModelCard(
        task=task,
        parameters=parameter_count,
        network=operator.branch.spec,
        operator=summary,
        columns=_describe_columns(search),
        metrics=metrics,
        notices=(*dataset.notices, *_list_notices(selected)),
    )
    return OperatorModel(card, final.problem.encoding, operator)


def _describe_columns(search: OperatorSearch) -> tuple[ModelColumn, ...]:
    task, profile = search.dataset.task, search.job.profile
    # Sample labels only group the rows of one request, so those of training are not kept.
    is_number = profile.get_column(task.sample).type == "number"
    sample = ModelColumn(name=task.sample, type="number" if is_number else "category", role="input")
    others = (
        ModelColumn(
            **dict(profile.get_column(name)), role="target" if name in task.targets else "input"
        )
        for name in task.columns[1:]
    )
    return sample, *others


def _list_notices(selected: Candidate) -> list[str]:
    problem, split = selected.problem, selected.problem.dataset.split
    if not len(split.validation):
        return []
    examples = problem.examples.take(split.validation)
    deviations = examples.projections - problem.examples.projections[split.train].mean(axis=0)
    errors = np.square(deviations).sum(axis=1) + problem.trunk_errors[split.validation]
    variance = np.mean(examples.weights * errors)
    if selected.loss <= MAX_UNEXPLAINED_FRACTION * variance or selected.loss < 1e-20:
        return []
    return [
        "The model explains less than half of the variation between held-out samples. The targets "
        "may be noisy or depend on an input that the task lacks, or more samples are needed."
    ]
