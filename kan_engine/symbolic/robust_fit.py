"""Estimate the row weights of a search from its candidates, by robust fits of them."""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from kan_engine.arrays import Array
from kan_engine.losses.registry import LOSSES
from kan_engine.stats.likelihood import DEFAULT_ROBUST_LOSS, fit_by_reweighting, select_likelihood
from kan_engine.stats.noise import estimate_scale
from kan_engine.stats.outliers import DEFAULT_OUTLIER_CONFIG
from kan_engine.symbolic.config import SearchConfig
from kan_engine.symbolic.description_length import DescriptionLength
from kan_engine.symbolic.forms import Form, Input, normalize_form, unfreeze_coefficients
from kan_engine.symbolic.neighbors import iter_term_removals
from kan_engine.symbolic.problem import UNDEFINED_ERRORS, Candidate, RegressionProblem
from kan_engine.symbolic.weighting import TargetSample


class RowWeights(NamedTuple):
    weights: Array
    outlier_indices: frozenset[int] = frozenset()


def build_problem(
    inputs: Sequence[Input], sample: TargetSample, weights: Array, config: SearchConfig
) -> RegressionProblem:
    prior = replace(DescriptionLength.for_table(len(inputs)), dimensions=sample.dimensions)
    multiplier = 1.0 if sample.multiplier is None else sample.multiplier
    target, weights = sample.observed / multiplier, weights * multiplier
    return RegressionProblem(inputs, sample.columns, target, prior, weights=weights, config=config)


@dataclass
class _FormFit:
    """A form whose constants follow the weights that it is refitted with."""

    form: Form
    problem: RegressionProblem
    sample: TargetSample

    def predict_rows(self) -> Array:
        """Return the form's values. A row at which it is undefined gets no residual."""
        values = self.problem.evaluate_form(self.form)
        if self.sample.multiplier is not None:
            values *= self.sample.multiplier
        return np.where(np.isfinite(values), values, self.sample.observed)

    def refit_form(self, weights: Array) -> Array:
        inputs, config = self.problem.inputs, self.problem.config
        if fit := build_problem(inputs, self.sample, weights / weights.max(), config).fit_form(
            self.form
        ):
            self.form = fit.form
        return self.predict_rows()


def estimate_row_weights(
    inputs: Sequence[Input],
    candidates: Sequence[Candidate],
    sample: TargetSample,
    config: SearchConfig,
) -> RowWeights:
    """Select the likelihood of `sample` by IRLS. `candidates` are in order of their scores."""
    initial_weights = sample.compute_initial_weights()
    problem = build_problem(inputs, sample, initial_weights, config)
    fit = _FormFit(candidates[0].form, problem, sample)
    if sample.is_fitted_exactly(fit.predict_rows()):
        return RowWeights(initial_weights)
    if sample.measurements.loss != "squared" and len(candidates) > 1:
        with suppress(*UNDEFINED_ERRORS):
            fit = _select_pilot(fit, candidates)
    parameter_count = int(problem.compile_form(fit.form).free_mask.sum())
    likelihood = fit_by_reweighting(
        replace(sample.measurements, parameter_count=parameter_count),
        fit.predict_rows(),
        lambda weights: fit.refit_form(weights * sample.row_weights),
    )
    outlier_indices = frozenset(np.flatnonzero(likelihood.outlier_mask).tolist())
    return RowWeights(sample.compute_weights(likelihood), outlier_indices)


def _select_pilot(best: _FormFit, candidates: Sequence[Candidate]) -> _FormFit:
    """Return the form that outliers are judged by: the best one, or a shorter one with outliers.

    The best least-squares form can have a spike at each outlier, which hides them all.
    """
    sample, config, loss = best.sample, best.problem.config, LOSSES[DEFAULT_ROBUST_LOSS]
    weights = sample.compute_noise_weights(
        select_likelihood(sample.measurements, best.predict_rows())
    )
    sample_size = min(len(weights), config.max_selection_sample_size)
    pilot, min_score = best, np.inf
    for form in _propose_pilots(best.problem, candidates):
        fit = replace(best, form=form)
        predicted = fit.predict_rows()
        for _ in range(config.pilot_reweightings):
            residuals = (predicted - sample.observed) * weights
            robust_weights = loss.compute_weights(residuals, 0.5 * estimate_scale(residuals))
            predicted = fit.refit_form(weights * np.sqrt(robust_weights))
        errors = np.abs(predicted - sample.observed) * weights
        has_outliers = errors.max() > DEFAULT_OUTLIER_CONFIG.min_score * estimate_scale(errors)
        score = sample_size * sample.compute_log_error(predicted, weights, is_robust=True)
        score += best.problem.description_length.measure_form(fit.form)
        if score < min_score and (has_outliers or form is best.form):
            pilot, min_score = fit, score
    return pilot


def _propose_pilots(problem: RegressionProblem, candidates: Sequence[Candidate]) -> list[Form]:
    """Return the best form, a selection of shorter candidates, and it without each term."""
    best, max_count = candidates[0], problem.config.max_pilot_count
    shorter = sorted((c for c in candidates if c.length < best.length), key=lambda c: c.length)
    forms = [best.form, *(each.form for each in shorter[:: len(shorter) // max_count + 1])]
    for form in itertools.islice(iter_term_removals(best.form), max_count):
        with suppress(*UNDEFINED_ERRORS):
            forms.append(unfreeze_coefficients(normalize_form(form)) or best.form)
    return forms
