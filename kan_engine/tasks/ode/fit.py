"""The ODE task: choose a network, train it, score it, and refit it on all non-test samples."""

from dataclasses import replace

from kan_engine.dynamics.prior import FieldPrior
from kan_engine.dynamics.trainer import FitState
from kan_engine.models.ode import OdeModel
from kan_engine.networks.grid_extension import extend_grid
from kan_engine.networks.network import Network
from kan_engine.spec.base import InputError
from kan_engine.tasks.base import Job
from kan_engine.tasks.ode.candidates import list_candidates
from kan_engine.tasks.ode.initialization import estimate_initial_path, initialize_fit
from kan_engine.tasks.ode.problem import OdeProblem
from kan_engine.tasks.ode.report import build_ode_model
from kan_engine.tasks.ode.search import OdeTrial, run_trial, search_networks
from kan_engine.tasks.ode.shooting_schedule import run_shooting_schedule
from kan_engine.tasks.ode.single_shooting import (
    DEFAULT_EPOCHS,
    train_single_shooting,
    uses_single_shooting,
)
from kan_engine.tasks.ode.typed_equations import fit_typed_equations, uses_implicit_solver

MAX_JACOBIAN_ELEMENTS = 20_000_000
"""Training samples are subsampled to keep samples x states x weights within this."""


def fit_ode(job: Job) -> OdeModel:
    problem, progress = OdeProblem(job), job.progress
    if uses_implicit_solver(problem):
        return fit_typed_equations(problem)
    if uses_single_shooting(job.spec.training):
        return _fit_by_single_shooting(problem)
    with progress.limit_fraction(0.7 if problem.is_subsampled else 1.0):
        with progress.limit_fraction(0.5 if job.spec.training.grids else 1.0):
            trial = (
                run_trial(problem, problem.restore_fit(problem.parent))
                if problem.parent
                else search_networks(problem)
            )
        for grid_index, grid in enumerate(job.spec.training.grids):
            with progress.limit_fraction(1 / (len(job.spec.training.grids) - grid_index)):
                trial = _try_finer_grid(problem, trial, grid)
    final = (
        _train_on_more_samples(problem, trial.final_state)
        if problem.is_subsampled
        else trial.final_state
    )
    return (
        build_ode_model(problem, trial.train_state, final)
        if problem.should_polish
        else build_ode_model(problem, final)
    )


def _fit_by_single_shooting(problem: OdeProblem) -> OdeModel:
    spec = problem.job.spec
    if problem.task.events:
        raise InputError(
            "invalid_task",
            'A "learning_rate" trains on whole paths, which cannot cross "events". Leave it out.',
        )
    steps = spec.training.max_steps or DEFAULT_EPOCHS
    if problem.parent:
        fit = problem.restore_fit(problem.parent)
    else:
        # With no search, the network is the simplest one that has a hidden layer.
        configs = [
            candidate.config for candidate in list_candidates(problem.task, spec.network, spec.seed)
        ]
        config = next((d for d in configs if d.network and len(d.network.layers) > 1), configs[0])
        fit = initialize_fit(
            problem, config, estimate_initial_path(problem, problem.noise).states, problem.noise
        )
    if problem.is_subsampled:
        fit = problem.extend_fit(fit, problem.data.select_samples(problem.split.train))
    with problem.job.progress.limit_fraction(0.8 if problem.should_polish else 1.0):
        fit = train_single_shooting(
            problem, fit, steps, "path", select_by_validation=bool(problem.split.validation.any())
        )
    if not problem.should_polish:
        return build_ode_model(problem, fit)
    extended = problem.extend_fit(fit, problem.data.select_samples(~problem.split.test))
    return build_ode_model(
        problem,
        fit,
        train_single_shooting(problem, extended, steps // 5, "polish", select_by_validation=False),
    )


def _try_finer_grid(problem: OdeProblem, trial: OdeTrial, grid: int) -> OdeTrial:
    """Return a trial on a finer grid, or `trial` if the validation error would increase."""
    fit, network = trial.train_state, trial.train_state.field.network
    if not isinstance(network, Network) or problem.job.progress.stop_reason:
        return trial
    x = problem.field_layout.gather_inputs(problem.extend_fit(fit).points)
    field = fit.field.with_network(extend_grid(network, grid, x))
    refined_trial = run_trial(
        problem, replace(fit, field=field, prior=FieldPrior.from_field(field))
    )
    return refined_trial if refined_trial.validation_mse <= trial.validation_mse else trial


def _train_on_more_samples(problem: OdeProblem, fit: FitState) -> FitState:
    allowed = ~problem.split.test if problem.should_polish else problem.split.train
    limit = max(
        MAX_JACOBIAN_ELEMENTS // (fit.field.output_count * len(fit.field.weights)),
        len(problem.non_test),
    )
    samples = problem.data.select_samples(allowed)
    if len(samples) > limit:
        problem.notices.append(f"Training used about {limit:,} of the {len(samples):,} samples.")
    return run_shooting_schedule(
        problem.trainer,
        problem.extend_fit(fit, samples.subsample(limit)),
        "polish",
        warm_start=True,
    )
