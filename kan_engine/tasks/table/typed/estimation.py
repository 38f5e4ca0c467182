"""Maximum-likelihood estimation of typed constants, with the noise model and the loss selected."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from kan_engine.arrays import Array
from kan_engine.optim.progress import Progress
from kan_engine.stats.estimates import compute_log_likelihood
from kan_engine.stats.likelihood import Likelihood, fit_by_reweighting, select_likelihood
from kan_engine.stats.noise import compute_noise_cost
from kan_engine.symbolic.estimation.problem import ConstantProblem
from kan_engine.symbolic.estimation.search import ConstantSearch
from kan_engine.symbolic.weighting import TargetSample
from kan_engine.tasks.table.typed.misfit import has_misfit, has_residual_trend, has_white_residuals
from kan_engine.tasks.table.typed.noise_mixture import fit_noise_mixture
from kan_engine.tasks.table.typed.pilot_weights import list_pilot_weights

MAX_ROUNDS = 12
MAX_STALE_ROUNDS = 4
"""Consecutive rounds without improvement that are tried while the residuals show a misfit."""
CONSTANTS_PER_STALE_ROUND = 2
"""Without a misfit, the search ends after one stale round for this many nonlinear constants,
and one round earlier if the residuals are white noise."""
MIN_LOG_LIKELIHOOD_GAIN = 2.0
MIN_COST_REDUCTION = 1e-3
MIN_CONSTANT_CHANGE = 1e-3
MIN_CONSTANT_NOISE_PROBABILITY = 0.15


class Estimation(NamedTuple):
    """Fitted constants. `likelihoods` has one entry for each expression of the problem."""

    constants: Array
    likelihoods: Sequence[Likelihood]
    weights: Array
    """The factor on each cell's residual, which gives it unit variance."""
    is_converged: bool


class ConstantEstimator:
    """Alternates a global search at fixed weights with iteratively reweighted least squares.

    Args:
        samples: The observed cells of each expression of `problem`, in the same order.
    """

    def __init__(
        self,
        problem: ConstantProblem,
        samples: Sequence[TargetSample],
        guesses: Mapping[str, float],
        seed: int,
    ) -> None:
        self._problem, self._samples = problem, samples
        self._search = ConstantSearch(problem, guesses, np.random.default_rng(seed))
        self._masks = [problem.cell_outputs == index for index in range(len(samples))]
        # A shared constant takes its degree of freedom from the targets in proportion.
        parameters_per_cell = len(problem.names) / len(problem.observed)
        self._measurements = [
            replace(sample.measurements, parameter_count=parameters_per_cell * len(sample.observed))
            for sample in samples
        ]
        self._constants = np.zeros(len(problem.names))

    def estimate_constants(self, progress: Progress) -> Estimation:
        """Run search rounds, each reported as a step. The first one ignores the budget."""
        best = self._fit_from_guesses(progress) or self._search_globally(progress)
        best = self._reselect_noise(best)
        weights = self._normalize_weights(best.weights)
        return best._replace(constants=self._search.normalize_constants(best.constants, weights))

    def _fit_from_guesses(self, progress: Progress) -> Estimation | None:
        """Return the optimum next to the guesses, if its residuals leave nothing to search for."""
        if (start := self._search.get_guessed_start()) is None:
            return None
        weights = np.hstack([sample.row_weights for sample in self._samples])
        found = self._search.refine_constants(start, self._normalize_weights(weights), False)
        if not np.isfinite(found.costs[0]):
            return None
        estimation = self._fit_likelihood(found.constants[0])
        if not _is_conclusive(estimation):
            return None
        self._report_step(estimation, progress)
        return estimation

    def _search_globally(self, progress: Progress) -> Estimation:
        pilot_weights = list_pilot_weights(self._samples)
        first_constants = self._find_first_constants(pilot_weights, progress)
        best = self._fit_likelihood(first_constants)
        nonlinear_count, stale_count = int((~self._problem.is_linear).sum()), 0
        min_stale_count = min(-(-nonlinear_count // CONSTANTS_PER_STALE_ROUND), MAX_STALE_ROUNDS)
        for _ in range(MAX_ROUNDS):
            self._report_step(best, progress)
            is_suspect = not best.is_converged or any(map(has_misfit, best.likelihoods))
            max_stale_count = (
                MAX_STALE_ROUNDS if is_suspect else min_stale_count - _is_conclusive(best)
            )
            if not nonlinear_count or stale_count >= max_stale_count or progress.stop_reason:
                break
            # The weights of a wrong fit can hide the rows that it misses.
            uses_pilot = is_suspect and stale_count % 2 == 1
            better = self._find_better_constants(best, pilot_weights if uses_pilot else None)
            stale_count += 1
            if better is not None:
                previous, best = best, self._fit_likelihood(better)
                # Reweighting can lead back to the optimum that the round started from.
                if not np.allclose(best.constants, previous.constants, MIN_CONSTANT_CHANGE, 0):
                    stale_count = 0
        if any(map(has_misfit, best.likelihoods)) and not progress.stop_reason:
            best = self._fit_clustered_outliers(first_constants) or best
        return best

    def _report_step(self, estimation: Estimation, progress: Progress) -> None:
        residuals = self._problem.predict_cells(estimation.constants) - self._problem.observed
        progress.report_step("typed formula", float(np.mean(residuals**2)))

    def _reselect_noise(self, best: Estimation) -> Estimation:
        """Refit few rows under noise that grows with the value, if that is far more probable.

        The residuals of a fit under constant noise favour it, and can make large values outliers.
        """
        likelihood, measurements = best.likelihoods[0], self._measurements[0]
        mixture = fit_noise_mixture(self._problem, best.constants, self._samples[0], likelihood)
        if not mixture or likelihood.noise.kind != "constant" or has_residual_trend(likelihood):
            return best
        probabilities = mixture.compute_kind_probabilities()
        is_improbable = probabilities["constant"] < MIN_CONSTANT_NOISE_PROBABILITY
        if not (is_improbable or likelihood.outlier_mask.any()):
            return best
        is_poisson = is_improbable and probabilities["poisson"] > probabilities["relative"]
        self._measurements = [replace(measurements, noise="poisson" if is_poisson else "relative")]
        refitted = self._fit_likelihood(best.constants)
        [other] = refitted.likelihoods
        if is_improbable:
            is_better = other.outlier_mask.sum() <= likelihood.outlier_mask.sum()
        else:
            gain = compute_log_likelihood(other) - compute_log_likelihood(likelihood)
            is_better = not other.outlier_mask.any() and gain > -MIN_LOG_LIKELIHOOD_GAIN
        return refitted if refitted.is_converged and is_better else best

    def _fit_clustered_outliers(self, constants: Array) -> Estimation | None:
        """Return the fit in which neighbouring rows may be outliers too, if the other rows fit.

        The automatic loss takes such rows for signal, which a typed formula cannot grow to follow.
        """
        originals = self._measurements
        self._measurements = [replace(each, inputs=None) for each in originals]
        estimation = self._fit_likelihood(constants)
        self._measurements = originals
        likelihoods = [
            likelihood._replace(measurements=measurements)
            for likelihood, measurements in zip(estimation.likelihoods, originals, strict=True)
        ]
        if any(map(has_misfit, likelihoods)):
            return None
        return estimation._replace(likelihoods=likelihoods)

    def _find_first_constants(self, pilot_weights: Array, progress: Progress) -> Array:
        for _ in range(MAX_STALE_ROUNDS):
            found = self._search.run_round(pilot_weights)
            if np.isfinite(found.costs).any():
                return min(found.constants[np.isfinite(found.costs)], key=self._score_constants)
            if progress.stop_reason:
                break
        raise UndefinedFormulaError(found.constants[0])

    def _find_better_constants(self, best: Estimation, pilot_weights: Array | None) -> Array | None:
        if pilot_weights is not None:
            found = self._search.run_round(pilot_weights, best.constants)
            scores = [*map(self._score_constants, found.constants)]
            max_score = self._score_constants(best.constants) - MIN_LOG_LIKELIHOOD_GAIN
            return found.constants[np.argmin(scores)] if min(scores) < max_score else None
        weights = self._normalize_weights(best.weights)
        found = self._search.run_round(weights[None], best.constants)
        residuals = self._problem.predict_cells(best.constants) - self._problem.observed
        max_cost = (1 - MIN_COST_REDUCTION) * np.sum((residuals * weights) ** 2)
        is_better = self._search.compute_tie_limit(found.costs[0], weights) < max_cost
        return found.constants[0] if is_better else None

    def _score_constants(self, constants: Array) -> float:
        """Return a negative log likelihood that compares fits made under different weights."""
        predicted, score = self._problem.predict_cells(constants), 0.0
        if not np.isfinite(predicted).all():
            return np.inf
        for measurements, mask in zip(self._measurements, self._masks, strict=True):
            likelihood = select_likelihood(measurements, predicted[mask])
            if measurements.loss == "auto":
                # Its tails are cheap enough that fitting one outlier does not pay for a misfit.
                score += compute_noise_cost(
                    measurements.observed - predicted[mask], likelihood.stds
                )
            else:
                score += likelihood.compute_negative_log_likelihood(predicted[mask])
        return score

    def _fit_likelihood(self, constants: Array) -> Estimation:
        """Reweight one target at a time, with the weights of the others held."""
        self._constants = constants
        weights, likelihoods = np.zeros(len(self._problem.observed)), {}
        indices = range(len(self._samples))
        if len(indices) > 1:
            predicted = self._problem.predict_cells(constants)
            for index, mask in enumerate(self._masks):
                likelihood = select_likelihood(self._measurements[index], predicted[mask])
                weights[mask] = self._samples[index].row_weights * likelihood.residual_weights
        for index in [*indices] * min(len(indices), 2):
            mask = self._masks[index]
            likelihoods[index] = likelihood = fit_by_reweighting(
                self._measurements[index],
                self._problem.predict_cells(self._constants)[mask],
                partial(self._refit_target, index, weights),
            )
            weights[mask] = self._samples[index].row_weights * likelihood.residual_weights
        final = self._search.refine_constants(self._constants, self._normalize_weights(weights))
        predicted = self._problem.predict_cells(final.constants[0])
        return Estimation(
            final.constants[0],
            [likelihoods[k]._replace(predicted=predicted[self._masks[k]]) for k in indices],
            weights,
            bool(final.is_converged[0]),
        )

    def _refit_target(self, index: int, weights: Array, residual_weights: Array) -> Array:
        weights[self._masks[index]] = self._samples[index].row_weights * residual_weights
        self._constants = self._search.refine_constants(
            self._constants, self._normalize_weights(weights), is_final=False
        ).constants[0]
        return self._problem.predict_cells(self._constants)[self._masks[index]]

    def _normalize_weights(self, weights: Array) -> Array:
        """Scale the weights so that squares cannot overflow, as they would on exact data."""
        weights = weights / weights.max()
        return weights / (np.abs(weights * self._problem.observed).max() or 1.0)


def _is_conclusive(estimation: Estimation) -> bool:
    return estimation.is_converged and all(map(has_white_residuals, estimation.likelihoods))


class UndefinedFormulaError(Exception):
    """No start gives a finite value in every cell. `constants` is one of those tried."""

    def __init__(self, constants: Array) -> None:
        super().__init__("No start gives a finite value in every cell.")
        self.constants = constants
