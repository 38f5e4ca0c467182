"""Settle a regression's outliers, row weights and loss before any network is trained."""

from typing import NamedTuple

import numpy as np

from kan_engine.arrays import Array, FloatArray, IndexArray
from kan_engine.losses.registry import LOSSES
from kan_engine.spec.noise import MAX_LISTED_OUTLIERS, LikelihoodSummary, NoiseName, Outlier
from kan_engine.spec.tables import RegressionTask
from kan_engine.stats.likelihood import build_outlier_notices
from kan_engine.stats.noise import NoiseModel, estimate_scale, fill_missing_sigma, fit_noise_model
from kan_engine.stats.screening import Screening, sample_rows, screen_target
from kan_engine.tasks.base import Job
from kan_engine.tasks.table.dataset import NoiseWeights, TableDataset, compute_std
from kan_engine.tasks.table.preprocessing import fit_encoding, fit_identity_scaling

MAX_PILOT_INPUTS = 30
ENCODING_CHUNK_ELEMENTS = 2_000_000
TRIMMED_LOSS = "trimmed"
"""The card's name for squared error with a weight of 0 on the outliers."""


class _TargetFit(NamedTuple):
    """One target's values and pilot predictions, in the non-test rows that have it."""

    rows: IndexArray
    observed: FloatArray
    predicted: FloatArray
    outlier_mask: Array
    sigma: FloatArray | None


def build_screened_dataset(job: Job) -> TableDataset:
    """Return the job's table without its outlying target cells, and with its noise weights.

    The split is that of the unscreened table, and test rows are never screened.
    """
    dataset, task, loss_name = TableDataset(job), job.spec.task, job.spec.training.loss
    if not isinstance(task, RegressionTask):
        return dataset
    loss = LOSSES["squared" if loss_name == "auto" else loss_name]
    is_weighted = bool(task.sigma) or task.noise != "auto" or loss.is_robust
    removes_outliers = loss_name == "auto" or loss.is_robust
    if not (is_weighted or removes_outliers):
        summary = LikelihoodSummary(noise="constant", loss=loss.name)
        dataset.likelihoods = dict.fromkeys(task.targets, summary)
        return dataset
    if "target_fits" not in job.cache:
        job.cache["target_fits"] = _screen_targets(dataset, task, is_weighted)
    fits: list[_TargetFit] = job.cache["target_fits"]
    if not removes_outliers:
        fits = [fit._replace(outlier_mask=np.zeros_like(fit.outlier_mask)) for fit in fits]
    for index, (name, fit) in enumerate(zip(task.targets, fits, strict=True)):
        is_trimmed = fit.outlier_mask.any() and not loss.is_robust
        dataset.likelihoods[name] = LikelihoodSummary(
            noise="sigma"
            if name in task.sigma
            else "constant"
            if task.noise == "auto"
            else task.noise,
            loss=TRIMMED_LOSS if is_trimmed else loss.name,
            outlier_count=int(fit.outlier_mask.sum()),
            outliers=_list_outliers(fit),
        )
        dataset.remove_target_cells(index, fit.rows[fit.outlier_mask])
    if notices := build_outlier_notices(dataset.likelihoods):
        dataset.notices += [*notices, "Training and validation scores leave out the outliers."]
    if is_weighted:
        dataset.loss, dataset.noise_weights = loss, _compute_noise_weights(dataset, task, fits)
    return dataset


def _screen_targets(
    dataset: TableDataset, task: RegressionTask, needs_predictions: bool
) -> list[_TargetFit]:
    encoding = fit_encoding(dataset, fit_identity_scaling)
    chunk_rows = max(1, ENCODING_CHUNK_ELEMENTS // len(encoding.features))

    def encode_rows(rows: IndexArray, features: IndexArray | slice) -> FloatArray:
        chunks = np.split(rows, range(chunk_rows, len(rows), chunk_rows))
        cells = (dataset.get_cells(encoding.columns, chunk) for chunk in chunks)
        return np.concatenate([encoding.encode_cells(each)[:, features] for each in cells])

    def screen_rows(rows: IndexArray, y: FloatArray, sigma: FloatArray | None) -> Screening | None:
        """A large table is screened whole only if a sample of it has outliers."""
        sample = sample_rows(y)
        features = _select_features(encode_rows(rows[sample], slice(None)), y[sample])
        if len(sample) < len(y) and not needs_predictions:
            x = encode_rows(rows[sample], features)
            if not screen_target(x, y[sample], None if sigma is None else sigma[sample]):
                return None
        x = encode_rows(rows, features)
        return screen_target(x, y, sigma, needs_predictions=needs_predictions)

    fits, non_test = [], dataset.split.non_test
    for name, values in zip(task.targets, dataset.get_targets(non_test).T, strict=True):
        rows, observed, sigma = non_test[np.isfinite(values)], values[np.isfinite(values)], None
        if name in task.sigma:
            column = dataset.job.profile.get_column(task.sigma[name])
            sigma = fill_missing_sigma(dataset.get_cells([column], rows)[:, 0])
        tolerances = sigma
        if (weights := dataset.get_row_weights(rows)) is not None:
            tolerances = (1.0 if sigma is None else sigma) / np.sqrt(weights)
        screening = screen_rows(rows, observed, tolerances)
        predicted, mask = screening or (observed, np.zeros(len(rows), dtype=bool))
        fits.append(_TargetFit(rows, observed, predicted, mask, sigma))
    return fits


def _select_features(x: FloatArray, y: FloatArray) -> IndexArray:
    """Return the indices of the features that correlate best with the ranks of `y`."""
    x = x / np.abs(x).max(axis=0).clip(min=1e-300)
    ranks = y.argsort().argsort() - (len(y) - 1) / 2
    correlations = np.abs(ranks @ x) / x.std(axis=0).clip(min=1e-6)
    return np.sort(np.argsort(-correlations, kind="stable")[:MAX_PILOT_INPUTS])


def _list_outliers(fit: _TargetFit) -> tuple[Outlier, ...]:
    flagged = np.flatnonzero(fit.outlier_mask)
    order = np.argsort(-np.abs(fit.observed - fit.predicted)[flagged], kind="stable")
    return tuple(
        Outlier(
            row=int(fit.rows[index]) + 1,
            value=float(fit.observed[index]),
            predicted=float(fit.predicted[index]),
            weight=0.0,
        )
        for index in flagged[order[:MAX_LISTED_OUTLIERS]]
    )


def _compute_noise_weights(
    dataset: TableDataset, task: RegressionTask, fits: list[_TargetFit]
) -> NoiseWeights:
    """Noise follows the pilot's predictions: weights from the observed values bias a fit low."""
    shape = len(dataset.job.frame), len(fits)
    factors, levels, stds, loss_scales = np.zeros(shape), np.zeros(shape), [], []
    for index, fit in enumerate(fits):
        inliers = ~fit.outlier_mask
        rows, observed = fit.rows[inliers], fit.observed[inliers]
        predicted = fit.predicted[inliers].clip(observed.min(), observed.max())
        sigma = None if fit.sigma is None else fit.sigma[inliers]
        kind = "constant" if task.noise == "auto" else task.noise
        noise = fit_noise_model(predicted, predicted - observed, kind, sigma=sigma)
        if sigma is None and kind != "constant" and np.array_equal(predicted, observed):
            noise = _build_nominal_noise(kind, observed)
        noise_stds = noise.compute_std(predicted, sigma)
        weights = (noise_stds.min() / noise_stds) ** 2
        weights /= weights.mean()
        deviations = observed - np.average(observed, weights=weights)
        std = compute_std(np.sqrt(weights) * deviations) or 1.0
        factors[rows, index], levels[:, index] = np.sqrt(weights) / std, np.median(predicted)
        levels[rows, index] = predicted
        stds.append(std)
        # A table too small for a pilot has no residuals, and its loss stays close to squared.
        residuals = (predicted - observed) * factors[rows, index]
        loss_scales.append(estimate_scale(residuals) if residuals.any() else 1.0)
    return NoiseWeights(factors, levels, np.array(stds), np.array(loss_scales))


def _build_nominal_noise(kind: NoiseName, observed: FloatArray) -> NoiseModel:
    """Return the noise model of a table too small for a pilot. Its floor keeps zeros finite."""
    floor = float(np.abs(observed[observed != 0]).min(initial=np.abs(observed).max())) or 1.0
    if kind == "relative":
        return NoiseModel(floor / 10, relative=1.0)
    return NoiseModel(np.sqrt(floor), poisson=1.0)
