"""One column's likelihood, which is a noise model and a loss, and its selection from residuals."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from kan_engine.arrays import Array
from kan_engine.losses.base import Loss
from kan_engine.losses.registry import LOSSES
from kan_engine.spec.noise import MAX_LISTED_OUTLIERS, LikelihoodSummary, NoiseName, Outlier
from kan_engine.stats.noise import DEFAULT_NOISE_CONFIG, NoiseConfig, NoiseModel, fit_noise_model
from kan_engine.stats.outliers import (
    DEFAULT_OUTLIER_CONFIG,
    OutlierConfig,
    find_isolated_rows,
    find_outliers,
)

DEFAULT_ROBUST_LOSS = "cauchy"
MAX_REWEIGHTINGS = 12
REWEIGHTING_TOLERANCE = 0.02
"""IRLS stops when no prediction moves by more than this many standard deviations."""
INITIAL_SCALE_FACTORS = (0.25, 0.25, 0.25, 0.25)
"""The first IRLS steps narrow the loss, to escape a fit that a high-leverage outlier holds."""
MAX_NOTICE_ROWS = 10


@dataclass(frozen=True)
class Measurements:
    """One target or state, and what the request says of its noise. Arrays have one entry a row."""

    observed: Array
    """Finite values, measured from their true zero."""
    noise: NoiseName = "auto"
    loss: str = "auto"
    sigma: Array | None = None
    """Given standard deviations. They are used up to one fitted factor."""
    inputs: Array | None = None
    """(rows, coordinates). With them, residuals that neighbouring rows share are no outliers."""
    parameter_count: float = 0
    """The degrees of freedom that the fit to these rows used."""
    noise_config: NoiseConfig = DEFAULT_NOISE_CONFIG
    outlier_config: OutlierConfig = DEFAULT_OUTLIER_CONFIG


class Likelihood(NamedTuple):
    """A noise model and a loss, evaluated at the predictions that they were selected from."""

    measurements: Measurements
    predicted: Array
    noise: NoiseModel
    loss: Loss
    outlier_mask: Array
    """The rows to report as down-weighted. None is set under a loss that is not robust."""

    @property
    def stds(self) -> Array:
        return self.noise.compute_std(self.predicted, self.measurements.sigma)

    @property
    def robust_weights(self) -> Array:
        """The IRLS weight of each row, in (0, 1]."""
        return self.loss.compute_weights((self.predicted - self.measurements.observed) / self.stds)

    @property
    def residual_weights(self) -> Array:
        """The factor on each residual for weighted least squares. It gives unit variance."""
        return np.sqrt(self.robust_weights) / self.stds

    def compute_negative_log_likelihood(self, predicted: Array) -> float:
        """Score other predictions of the same rows, with the standard deviations held fixed."""
        stds = self.stds
        losses = self.loss.compute_values((predicted - self.measurements.observed) / stds)
        return float(np.sum(losses / 2 + np.log(stds)))

    def build_summary(self, row_indices: Array) -> LikelihoodSummary:
        """Return the card's entry. `row_indices` are the rows' 0-based indices in the dataset."""
        weights, flagged = self.robust_weights, np.flatnonzero(self.outlier_mask)
        listed = flagged[np.argsort(weights[flagged], kind="stable")][:MAX_LISTED_OUTLIERS]
        return LikelihoodSummary(
            noise=self.noise.kind if self.measurements.sigma is None else "sigma",
            loss=self.loss.name,
            outlier_count=len(flagged),
            outliers=tuple(
                Outlier(
                    row=int(row_indices[index]) + 1,
                    value=float(self.measurements.observed[index]),
                    predicted=float(self.predicted[index]),
                    weight=float(weights[index]),
                )
                for index in listed
            ),
        )


def select_likelihood(measurements: Measurements, predicted: Array) -> Likelihood:
    """Select the noise model and the loss that the request leaves open, from finite predictions.

    The loss is robust only if there are outliers and most of them are isolated. Least squares
    masks outliers, so `predicted` should come from a robust fit or from held-out rows.
    """
    observed, config = measurements.observed, measurements.outlier_config
    residuals = predicted - observed
    noise = fit_noise_model(
        predicted,
        residuals,
        measurements.noise,
        sigma=measurements.sigma,
        parameter_count=measurements.parameter_count,
        config=measurements.noise_config,
    )
    stds = noise.compute_std(predicted, measurements.sigma)
    mask = find_outliers(observed, predicted, stds, measurements.parameter_count, config)
    loss_name = measurements.loss
    if loss_name == "auto":
        has_outliers = mask.any()
        if has_outliers and measurements.inputs is not None:
            rows = np.flatnonzero(mask)
            rows = rows[:: -(-len(rows) // config.max_tested_rows)]
            is_isolated = find_isolated_rows(rows, residuals, measurements.inputs, config)
            has_outliers = is_isolated.mean() >= 0.5
        loss_name = DEFAULT_ROBUST_LOSS if has_outliers else "squared"
    loss = LOSSES[loss_name]
    return Likelihood(measurements, predicted, noise, loss, mask & loss.is_robust)


def fit_by_reweighting(
    measurements: Measurements, predicted: Array, refit: Callable[[Array], Array]
) -> Likelihood:
    """Run IRLS from a least-squares fit, and select the likelihood along the way.

    Args:
        predicted: The predictions of the initial fit.
        refit: Given a factor for each residual, continues the weighted least-squares fit and
            returns its predictions. Its last call leaves the fit that the result describes.
    """

    def iterate(settings: Measurements, predicted: Array) -> Likelihood:
        likelihood = select_likelihood(settings, predicted)
        for _ in range(MAX_REWEIGHTINGS):
            previous = likelihood
            likelihood = select_likelihood(settings, refit(previous.residual_weights))
            change = np.abs(likelihood.predicted - previous.predicted) / likelihood.stds
            if change.max() < REWEIGHTING_TOLERANCE:
                break
        return likelihood

    if measurements.loss == "squared":
        return iterate(measurements, predicted)
    robust_settings = replace(measurements, loss=DEFAULT_ROBUST_LOSS)
    for factor in INITIAL_SCALE_FACTORS:
        current = select_likelihood(robust_settings, predicted)
        predicted = refit(current._replace(noise=current.noise.scale_std(factor)).residual_weights)
    if measurements.loss != "auto":
        return iterate(measurements, predicted)
    robust = iterate(robust_settings, predicted)
    if select_likelihood(measurements, robust.predicted).loss.is_robust:
        return robust
    return iterate(replace(measurements, loss="squared"), robust.predicted)


def build_outlier_notices(summaries: dict[str, LikelihoodSummary]) -> list[str]:
    """Return one notice for each target or state that has down-weighted rows."""
    notices = []
    for name, summary in summaries.items():
        if summary.outliers:
            rows = sorted(outlier.row for outlier in summary.outliers[:MAX_NOTICE_ROWS])
            listed = ", ".join(map(str, rows)) + (", ..." * (summary.outlier_count > len(rows)))
            notices.append(
                f"{summary.outlier_count:,} value(s) of {name!r} lie far from the fit and were "
                f"down-weighted as outliers: row(s) {listed}. Check them. To give them full "
                'weight, set "training.loss" to "squared".'
            )
    return notices
