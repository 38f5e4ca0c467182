"""From a fit to a model, with the scores of its free simulations."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from kan_engine.arrays import Array
from kan_engine.dynamics.forecasts import Forecast
from kan_engine.dynamics.trainer import FitState
from kan_engine.models.ode import OdeModel
from kan_engine.networks.network import Network
from kan_engine.spec.card import ModelCard, ModelColumn
from kan_engine.spec.dynamics import Dynamics
from kan_engine.spec.metrics import Metrics, Scores
from kan_engine.stats.likelihood import build_outlier_notices
from kan_engine.stats.scores import compute_scores
from kan_engine.tasks.ode.diagnostics import diagnose_scores, find_divergent_samples
from kan_engine.tasks.ode.inference import Inference, infer_from_shooting
from kan_engine.tasks.ode.likelihoods import StateLikelihoods, summarize_shooting_fit
from kan_engine.tasks.ode.problem import OdeProblem


def build_ode_model(
    problem: OdeProblem,
    fit: FitState,
    polished: FitState | None = None,
    *,
    likelihoods: StateLikelihoods | None = None,
    notices: Sequence[str] = (),
    is_chaotic: bool | None = None,
    inference: Inference | None = None,
    simulate: Callable[[FitState], Forecast] | None = None,
) -> OdeModel:
    """Score a fit to the training samples, and make the model.

    Args:
        polished: The fit after further training on the validation samples. It is the one
            delivered, and only test samples can score it.
        is_chaotic: The result of the caller's test for chaos, which its `notices` report. None
            tests here if the fit is poor.
        simulate: Replaces `problem.simulate_fit` on all samples, for `fit` and for `polished`.
    """
    final, sample_split, progress = polished or fit, problem.split, problem.job.progress
    trained = ~sample_split.test if polished else sample_split.train
    simulate = simulate or partial(problem.simulate_fit, data=problem.data)
    simulated = _expose_divergence(problem, final, simulate(final))
    inference = inference or infer_from_shooting(problem, final, simulated.path)
    likelihoods = likelihoods or summarize_shooting_fit(problem, final)
    held_out, source = None, None
    if sample_split.test.any():
        held_out, source = _score_samples(problem, simulated, sample_split.test), "test"
    elif sample_split.validation.any():
        unpolished = simulate(fit) if polished else simulated
        held_out, source = (
            _score_samples(problem, unpolished, sample_split.validation),
            "validation",
        )
    metrics = Metrics(
        parameters=final.field.network_weight_count + len(inference.constants),
        train=_score_samples(problem, simulated, trained),
        held_out=held_out,
        held_out_from=source,
        polished=polished is not None,
        optimizer=problem.trainer.select_optimizer(final),
        steps=progress.step,
        seconds=progress.seconds,
        stop_reason=progress.stop_reason or final.stop_reason,
    )
    network, mean_initial_state = final.field.network, problem.compute_mean_initial_state(final)
    kan = network if isinstance(network, Network) else None
    columns = _describe_columns(problem)
    inlier_scores = metrics.train
    if likelihoods.outlier_mask.any():
        inlier_scores = _score_samples(problem, simulated, trained, likelihoods.outlier_mask)
    diagnoses = (
        [] if is_chaotic else diagnose_scores(final, metrics, inlier_scores, columns, is_chaotic)
    )
    card = ModelCard(
        task=problem.task,
        parameters=metrics.parameters,
        edges=kan.spec.count_parameters(kan.input_count, kan.output_count).edges if kan else 0,
        network=kan.spec if kan else None,
        network_inputs=kan.input_count if kan else 0,
        dynamics=_describe_dynamics(problem, final, inference, likelihoods.outlier_mask),
        fit_statistics=inference.statistics,
        columns=columns,
        metrics=metrics,
        likelihoods=likelihoods.summaries,
        notices=(
            *problem.notices,
            *build_outlier_notices(likelihoods.summaries),
            *notices,
            *diagnoses,
        ),
    )
    return OdeModel(
        card,
        final.field.cpu(),
        problem.scaling,
        final.noise,
        mean_initial_state,
        problem.job.spec.split,
        inference.posterior,
        inference.population,
    )


def _expose_divergence(problem: OdeProblem, fit: FitState, simulated: Forecast) -> Forecast:
    """Score a trajectory by its simulation from the default hidden states, if that diverges.

    A user's simulation starts the hidden states at their mean, not at each trajectory's own.
    """
    task = problem.task
    if set(task.hidden_names) <= set(task.initial) or len(problem.data.offsets) < 3:
        return simulated
    if task.per_series or task.build_bolus_factors():  # `fit.field` alone does not simulate these.
        return simulated
    path = problem.simulate_from_default_states(fit, simulated.path[problem.data.offsets[:-1]])
    is_divergent = find_divergent_samples(problem.data, path)
    return simulated._replace(path=np.where(is_divergent[:, None], path, simulated.path))


def _score_samples(
    problem: OdeProblem, simulated: Forecast, samples: Array, excluded: Array | bool = False
) -> Scores:
    """`excluded` masks single values, as (samples, states)."""
    names, data = problem.task.states, problem.parsed.data
    samples = samples & ~simulated.history_mask & data.observed.any(axis=1)
    path = problem.scaling.invert_values(simulated.path[samples, : len(names)])
    values = np.where(excluded, np.nan, data.values)
    return compute_scores(values[samples, : len(names)], path, names)


def _describe_dynamics(
    problem: OdeProblem, fit: FitState, inference: Inference, outlier_mask: Array
) -> Dynamics:
    task, scaling = problem.task, problem.scaling
    is_inlier = fit.data.observed & ~outlier_mask[fit.data.sample_ids]
    residuals = scaling.invert_values(fit.path) - scaling.invert_values(fit.data.values)
    counts = is_inlier.sum(axis=0).clip(min=1)
    noise = np.hypot.reduce(np.where(is_inlier, residuals, 0.0)) / np.sqrt(counts)
    initial_states = scaling.invert_values(problem.compute_mean_initial_state(fit))[
        len(task.states) :
    ]
    return Dynamics(
        constants=inference.constants,
        per_series=dict(inference.per_series),
        noise=dict(zip(task.states, noise.tolist(), strict=False)),
        hidden_starts=dict(zip(task.hidden_names, initial_states.tolist(), strict=True)),
    )


def _describe_columns(problem: OdeProblem) -> tuple[ModelColumn, ...]:
    """With the ranges that this model, or its parent, has seen."""
    task, data = problem.task, problem.parsed.data.select_samples(~problem.split.test)
    roles = {task.time: "time"} | dict.fromkeys(task.states, "state")
    roles |= dict.fromkeys(task.controls, "control") | dict.fromkeys(task.constants, "constant")
    cells = np.column_stack([data.times, data.values[:, : len(task.states)], data.exogenous_inputs])
    low, high = (extremum.reduce(cells)[: len(roles)] for extremum in (np.fmin, np.fmax))
    if problem.parent:
        parent_ranges = np.array(
            [(c.minimum, c.maximum) for c in problem.parent.card.columns], float
        ).T
        low, high = np.fmin(low, parent_ranges[0]), np.fmax(high, parent_ranges[1])
    if task.field:
        points = slice(1, 1 + len(task.states))
        low[points], high[points] = low[points].min(), high[points].max()
    profiled = {column.name: column for column in problem.job.profile.columns}
    return tuple(
        ModelColumn(**vars(profiled[name]) | {"role": role, "minimum": minimum, "maximum": maximum})
        for (name, role), minimum, maximum in zip(
            roles.items(), low.tolist(), high.tolist(), strict=True
        )
    )
