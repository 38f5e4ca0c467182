"""Architecture search in order of complexity, until the residuals are white noise."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from kan_engine.dynamics.forecasts import compute_simulation_mse
from kan_engine.dynamics.trainer import FitState
from kan_engine.stats.noise import NoiseModel
from kan_engine.tasks.ode.candidates import Candidate, TrainingStrategy, list_candidates
from kan_engine.tasks.ode.config import SEARCH_CONFIG
from kan_engine.tasks.ode.initial_state_robustness import (
    compute_perturbed_mse,
    train_on_perturbed_starts,
)
from kan_engine.tasks.ode.initialization import pretrain_by_gradient_matching
from kan_engine.tasks.ode.problem import OdeProblem
from kan_engine.tasks.ode.regularization_path import (
    fit_linear_model,
    fit_regularization_path,
    initialize_from_linear_model,
)
from kan_engine.tasks.ode.selection_metrics import (
    compute_excursion_mse,
    compute_windowed_mse,
    estimate_generalization_mse,
)
from kan_engine.tasks.ode.shooting_schedule import polish_fit, run_shooting_schedule


@dataclass(frozen=True)
class OdeTrial:
    problem: OdeProblem
    train_state: FitState
    """To the training samples."""
    final_state: FitState
    """The one to deliver: polished, if the job asks for that."""

    @cached_property
    def simulation_mse(self) -> float:
        return compute_simulation_mse(self.final_state)

    @cached_property
    def perturbed_mse(self) -> float:
        return compute_perturbed_mse(self.final_state) + SEARCH_CONFIG.target_mse

    @cached_property
    def validation_mse(self) -> float:
        return self.problem.compute_split_mses(self.train_state)[1] + SEARCH_CONFIG.target_mse

    @cached_property
    def is_at_noise_floor(self) -> bool:
        """Whether its free simulation leaves only noise, with far fewer weights than samples."""
        final = self.final_state
        if (
            final.effective_parameter_count > final.data.observed.sum() / 2
            and not self.validation_mse < SEARCH_CONFIG.negligible_mse
        ):
            return False
        has_white_residuals = (
            self.simulation_mse < SEARCH_CONFIG.max_open_loop_ratio * final.path_mse
            and final.correlation_length < SEARCH_CONFIG.max_white_correlation
        )
        return has_white_residuals or (
            final.is_noise_free and self.simulation_mse < SEARCH_CONFIG.negligible_mse
        )

    @cached_property
    def signal_variance(self) -> float:
        data = self.final_state.data
        return float(np.nanvar(data.values[:, data.observed.any(axis=0)], axis=0).mean())

    @cached_property
    def windowed_mse(self) -> float:
        return compute_windowed_mse(self.final_state)

    @property
    def tracks_windows(self) -> bool:
        return self.windowed_mse < SEARCH_CONFIG.tracking_mse_fraction * self.signal_variance

    @property
    def is_chaotic(self) -> bool:
        """Whether short simulations track the data although the full simulation diverges."""
        return (
            self.simulation_mse > SEARCH_CONFIG.diverged_mse_fraction * self.signal_variance
            and self.tracks_windows
        )

    @property
    def is_unreliable(self) -> bool:
        is_sensitive = self.perturbed_mse - self.simulation_mse > max(
            5 * SEARCH_CONFIG.max_perturbation_mse, self.simulation_mse
        )
        # Hidden states, with a free start each, can absorb a misfit and leave the residuals white.
        is_overfitted = (
            self.problem.task.hidden_states
            and self.validation_mse > SEARCH_CONFIG.max_validation_ratio * self.perturbed_mse
        )
        return not self.is_at_noise_floor or is_sensitive or bool(is_overfitted)

    @cached_property
    def rank(self) -> tuple[bool, float]:
        """Lower is better. Validation counts only for an unreliable fit.

        The end of a trajectory often lies where its beginning never went, and so says little of a
        fit that has since explained it.
        """
        final = self.final_state
        if not self.is_unreliable:
            return (
                False,
                np.log(self.perturbed_mse)
                + SEARCH_CONFIG.parameter_penalty
                * final.effective_parameter_count
                / final.data.observed.sum(),
            )
        expected = estimate_generalization_mse(self.problem.trainer, final, self.perturbed_mse)
        if final.effective_parameter_count > final.data.observed.sum() / 6:
            # So few samples leave the forecast open, and one that stays near them is the safer.
            expected += min(
                compute_excursion_mse(final), SEARCH_CONFIG.max_excursion_ratio * expected
            )
        score = np.log(expected) + SEARCH_CONFIG.validation_weight * np.log(
            self.validation_mse / expected
        )
        if (
            score > np.log(SEARCH_CONFIG.diverged_mse_fraction * self.signal_variance)
            and self.tracks_windows
        ):
            # Under chaos every free simulation is lost, and one that stays at the mean would win.
            score = min(
                score,
                np.log(
                    SEARCH_CONFIG.diverged_mse_fraction * self.signal_variance + self.windowed_mse
                ),
            )
        return True, score


def search_networks(problem: OdeProblem) -> OdeTrial:
    spec, progress = problem.job.spec, problem.job.progress
    candidates, get_linear_model = (
        list_candidates(problem.task, spec.network, spec.seed),
        cache(lambda: fit_linear_model(problem)),
    )
    if progress.steps_left < SEARCH_CONFIG.min_search_steps:
        candidates = candidates[:1]
    trials: dict[Candidate, OdeTrial] = {}
    best_candidate, total_cost = candidates[0], 0.0
    for candidate in candidates:
        if (
            len(trials) >= SEARCH_CONFIG.exploration_trials
            and candidate.uses_regularization_path != best_candidate.uses_regularization_path
        ):
            continue
        first = progress.step
        with progress.limit_fraction(1.0 if candidate is candidates[-1] else 0.5):
            trial = trials[candidate] = _train_candidate(problem, candidate, get_linear_model)
        if candidate is not best_candidate and trial.rank < trials[best_candidate].rank:
            best_candidate = candidate
        total_cost += (
            (progress.step - first)
            * len(trial.train_state.field.weights)
            * problem.non_test.values.size
        )
        if (
            candidate is candidates[-1]
            or progress.stop_reason
            or total_cost > SEARCH_CONFIG.cost_budget
        ):
            break
        if _should_stop(trials[best_candidate], list(trials.values())):
            break
    return trials[best_candidate]


def run_trial(problem: OdeProblem, fit: FitState) -> OdeTrial:
    """Train by shooting, polish, and reduce sensitivity to the initial state if needed."""
    with problem.job.progress.limit_fraction(0.6 if problem.should_polish else 1.0):
        target_mse = SEARCH_CONFIG.target_mse * (100 if problem.should_polish else 1)
        fit = run_shooting_schedule(problem.trainer, fit, "shooting", target_mse=target_mse)
    return _improve_robustness(
        OdeTrial(problem, fit, polish_fit(problem, fit) if problem.should_polish else fit)
    )


def _train_candidate(
    problem: OdeProblem, candidate: Candidate, get_linear_model: Callable[[], FitState]
) -> OdeTrial:
    if candidate.uses_regularization_path:
        start = initialize_from_linear_model(problem, candidate.config, get_linear_model())
        return _improve_robustness(OdeTrial(problem, *fit_regularization_path(problem, start)))
    noise = problem.noise
    if candidate.strategy is TrainingStrategy.NOISE_FREE:
        noise = NoiseModel(
            np.full_like(noise.floor, 1e-3),
            np.zeros_like(noise.relative),
            np.zeros_like(noise.floor),
        )
    return run_trial(problem, pretrain_by_gradient_matching(problem, candidate.config, noise))


def _improve_robustness(trial: OdeTrial) -> OdeTrial:
    if (
        trial.final_state.is_noise_free
        or trial.problem.job.progress.stop_reason
        or not trial.is_at_noise_floor
    ):
        return trial
    signal = trial.final_state.path[:, : len(trial.problem.task.states)].var(axis=0).mean()
    if trial.perturbed_mse - trial.simulation_mse < min(
        max(SEARCH_CONFIG.max_perturbation_mse, trial.simulation_mse),
        SEARCH_CONFIG.max_perturbation_fraction * signal,
    ):
        return trial
    robust_trial = OdeTrial(
        trial.problem,
        trial.train_state,
        train_on_perturbed_starts(trial.problem.trainer, trial.final_state),
    )
    return robust_trial if robust_trial.perturbed_mse < trial.perturbed_mse else trial


def _should_stop(best: OdeTrial, trials: list[OdeTrial]) -> bool:
    similar_count = sum(
        abs(np.log(trial.perturbed_mse / best.perturbed_mse)) < SEARCH_CONFIG.agreement_tolerance
        for trial in trials
    )
    # Noise can hide what the first, additive network misses, so it is always compared with another.
    is_reliable = not best.is_unreliable and (
        len(trials) > 1 or best.simulation_mse < SEARCH_CONFIG.negligible_mse
    )
    is_chaotic = (
        best.is_chaotic
        and best.final_state.correlation_length < SEARCH_CONFIG.max_white_correlation
        and sum(t.is_chaotic for t in trials) > 1
    )
    return (
        is_reliable
        or is_chaotic
        or (
            similar_count >= SEARCH_CONFIG.agreement_count
            and best.perturbed_mse < SEARCH_CONFIG.max_perturbation_mse
        )
    )
