"""Assemble the windows' networks into a model, and judge whether it solves its equations."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from kan_engine.models.pde import PdeModel
from kan_engine.spec.card import ModelCard, ModelColumn
from kan_engine.spec.estimates import Estimate
from kan_engine.spec.metrics import Metrics, Scores, StopReason, finite_or_none
from kan_engine.spec.pde import PdeReport
from kan_engine.tasks.pde.error_estimate import (
    MIN_RELATIVE_STD,
    ErrorEstimate,
    combine_estimates,
    estimate_error,
)
from kan_engine.tasks.pde.inverse_report import report_inverse_problem
from kan_engine.tasks.pde.problem import PdeProblem
from kan_engine.tasks.pde.search import WindowSearch
from kan_engine.tasks.pde.trial import TrainingContext

MAX_INVERSE_ERROR = 0.3
"""The measurements' noise limits an inverse problem's error, which only has to be informative."""
TOLERANCE_SLACK = 2.0
"""Two error estimates of one solution, from different points, can differ by this factor."""


def build_model(context: TrainingContext, searches: Sequence[WindowSearch]) -> PdeModel:
    problem, task, trials = context.problem, context.problem.task, [s.best for s in searches]
    inverse = report_inverse_problem(trials[0]) if context.measured else None
    error = inverse.error if inverse else _estimate_accumulated_error(problem, searches)
    errors, residuals = error.relative_errors.tolist(), _pool_residuals(problem, searches)
    fixed = {name: Estimate(value=value) for name, value in problem.initial_constants.items()}
    stop_reasons = (search.stop_reason for search in searches if search.stop_reason)
    stop_reason = next(stop_reasons, None)
    failure = _describe_failure(problem, residuals, errors, stop_reason, inverse is not None)
    axis = problem.time_axis or 0
    solutions = sorted((each.solution for each in trials), key=lambda s: s.scaling.limits[axis])
    equation_count = len(task.equations)
    report = PdeReport(
        converged=failure is None,
        residual=finite_or_none(max(residuals)),
        equation_residuals=tuple(map(finite_or_none, residuals[:equation_count])),
        condition_residuals=tuple(map(finite_or_none, residuals[equation_count:])),
        error_estimate=finite_or_none(max(errors)),
        field_errors=dict(zip(task.fields, map(finite_or_none, errors), strict=True)),
        constants=fixed | (inverse.constants.constants if inverse else {}),
        measurements=inverse.scores if inverse else None,
        time=None if problem.time_axis is None else task.coordinates[problem.time_axis],
        windows=tuple(each.scaling.limits[axis][0] for each in solutions[1:]),
    )
    networks = [each.network.with_weights(each.weights).cpu() for each in solutions]
    parameter_count = sum(len(each.weights) for each in networks) + len(problem.constant_names)
    counts = [each.spec.count_parameters(each.input_count, each.output_count) for each in networks]
    card = ModelCard(
        task=task,
        parameters=parameter_count,
        edges=sum(count.edges for count in counts),
        network=networks[0].spec,
        network_inputs=networks[0].input_count,
        pde=report,
        fit_statistics=inverse.constants.statistics if inverse else None,
        columns=(
            *(
                ModelColumn(name=name, type="number", role="input", minimum=low, maximum=high)
                for name, (low, high) in zip(task.coordinates, problem.system.limits, strict=True)
            ),
            *(ModelColumn(name=name, type="number", role="target") for name in task.fields),
        ),
        metrics=_build_metrics(
            context,
            searches,
            parameter_count,
            stop_reason or ("early_stop" if failure else "converged"),
        ),
        likelihoods=inverse.likelihoods if inverse else {},
        notices=(
            *([failure] if failure else _describe_constant_fields(problem, error)),
            *(inverse.notices if inverse else ()),
        ),
    )
    scaling = trials[0].solution.scaling
    return PdeModel(card, networks, scaling.field_shifts, scaling.field_scales)


def _estimate_accumulated_error(
    problem: PdeProblem, searches: Sequence[WindowSearch]
) -> ErrorEstimate:
    """Start each window's error from that of the window before it."""
    estimates: list[ErrorEstimate] = []
    for trial in (search.best for search in searches):
        previous = estimates[-1].corrected if estimates else None
        window = problem.create_window(trial.solution.scaling, previous)
        estimates.append(estimate_error(problem, window, trial.solution, trial.point_count))
    return combine_estimates(estimates, problem.to_tensor([each.fraction for each in searches]))


def _pool_residuals(problem: PdeProblem, searches: Sequence[WindowSearch]) -> list[float]:
    """Return each term's RMS residual on fresh points, over the windows in which it applies."""
    squares, fractions = torch.zeros(2, len(problem.terms), dtype=torch.float64)
    for search in searches:
        trial = search.best
        for region, rms in zip(trial.window.regions, trial.collocation.residuals, strict=True):
            if region.terms:
                indices = slice(region.first_index, region.first_index + len(region.terms))
                squares[indices] += search.fraction * rms.square()
                fractions[indices] += search.fraction
    return (squares / fractions).sqrt().nan_to_num(math.inf, math.inf).tolist()


def _build_metrics(
    context: TrainingContext,
    searches: Sequence[WindowSearch],
    parameter_count: int,
    stop_reason: StopReason,
) -> Metrics:
    """The scores are relative residuals: on the collocation points, and on fresh ones."""

    def pool_scores(residuals: Sequence[float], points_factor: int) -> Scores:
        pairs = zip(searches, residuals, strict=True)
        rms = math.hypot(*(search.fraction**0.5 * residual for search, residual in pairs))
        rows = points_factor * sum(search.best.point_count for search in searches)
        return Scores(rows=rows, rmse=finite_or_none(rms))

    pool_factor, progress = context.problem.config.collocation.pool_factor, context.job.progress
    return Metrics(
        parameters=parameter_count,
        train=pool_scores([each.best.training_residual for each in searches], 1),
        held_out=pool_scores([each.best.collocation.residual for each in searches], pool_factor),
        held_out_from="validation",
        optimizer=context.optimizer_name,
        steps=progress.step,
        seconds=progress.seconds,
        stop_reason=stop_reason,
    )


def _describe_failure(
    problem: PdeProblem,
    residuals: Sequence[float],
    errors: Sequence[float],
    stop_reason: StopReason | None,
    is_inverse: bool,
) -> str | None:
    """Return the notice of a solve that has not converged, or None."""
    config, tolerance = problem.config.search, problem.task.tolerance
    max_error = TOLERANCE_SLACK * tolerance if tolerance else config.converged_error
    residual, error = max(residuals), max(errors)
    field = problem.task.fields[errors.index(error)]
    if residual > config.max_converged_residual:
        text = problem.terms[residuals.index(residual)].text
        finding = f"the residual of {text[:80]!r} is {residual:.2g} of the size of its terms"
        advice = (
            "Check for conditions that contradict each other or the equations, and for jumps, "
            "such as at a corner. Smooth a jump with tanh."
        )
    elif is_inverse and error > MAX_INVERSE_ERROR:
        finding = f"{field} is uncertain by {error:.2g} of its standard deviation"
        advice = "Add conditions or measurements."
    elif not is_inverse and error > max_error:
        finding = (
            f"the estimated error of {field} is {error:.2g} of its standard deviation, although "
            f"the residual is only {residual:.2g}"
        )
        advice = 'Set "tolerance" to train for longer, or continue from this model.'
    else:
        return None
    if stop_reason in ("max_steps", "max_seconds"):
        advice = f'Raise "training.{stop_reason}".'
    return f"The solve has not converged: {finding}. {advice}"


def _describe_constant_fields(problem: PdeProblem, error: ErrorEstimate) -> list[str]:
    scales: Tensor = error.corrected.field_scales[:, 0]
    if not (error.variances.sqrt() < MIN_RELATIVE_STD**2 * scales).all():
        return []
    return [
        f"The solution for {', '.join(problem.task.fields)} is constant. If the problem has "
        "another one, add a condition that excludes this one, such as a value at a point."
    ]
