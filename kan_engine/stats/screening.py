"""Find the gross errors in a target before any model is trained on it.

A flexible model can interpolate an outlier, and least squares spreads it over other rows, so the
residuals of the final model cannot identify one. A Gaussian process serves as a pilot model
instead: it predicts each row from the others, and says how uncertain that prediction is.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree
from scipy.special import bdtrc

from kan_engine.arrays import Array
from kan_engine.stats.gaussian_process import GaussianProcess, Kernel
from kan_engine.stats.noise import compute_noise_cost, estimate_scale
from kan_engine.stats.outliers import OutlierConfig, find_outliers


@dataclass(frozen=True)
class ScreeningConfig:
    """The thresholds of the screening. A score is a residual over its standard deviation."""

    min_rows: int = 10
    max_pilot_rows: int = 1000
    max_kernel_rows: int = 300
    """The rows that the pilot's hyperparameters are fitted to."""
    extreme_row_count: int = 20
    """The pilot's sample of a larger table includes this many of the lowest and highest values."""
    max_quadratic_terms: int = 100
    chunk_rows: int = 1000
    suspect_score: float = 4.5
    """The pilot does not condition on a row above this score."""
    outlier_score: float = 6.0
    min_error: float = 0.05
    """As a fraction of the target's spread. Smaller residuals may be the pilot's own error."""
    gross_error: float = 0.5
    gross_score: float = 7.0
    """No row is an outlier unless some exceed both this score and `gross_error`."""
    min_variance_inflation: float = 0.5
    certain_score: float = 20.0
    """Those rows must add that fraction to the noise variance, or one must exceed this score."""
    max_outlier_fraction: float = 0.15
    """More suspects than this are part of the distribution."""
    max_input_score: float = 6.0
    """A row beyond this that holds a third of an input's variance has no comparable rows."""
    scale_neighbor_count: int = 12
    peak_neighbor_count: int = 5
    min_peak_ratio: float = 0.15
    min_peak_score: float = 2.5
    """A neighbour above this score and that ratio of a row's residual confirms the row."""
    min_step_ratio: float = 0.7
    """So does one whose value is this fraction of the way from the prediction to the row's."""
    max_chance_peaks: float = 0.02
    """The expected number of outliers that other outliers confirm by chance."""


CONFIG = ScreeningConfig()


class Screening(NamedTuple):
    predicted: Array
    """The pilot's prediction of each row from the other rows, in the target's units."""
    outlier_mask: Array


class _Pilot(NamedTuple):
    """A pilot's fit to the rows `sample` of `x`, on the scale of its target transform."""

    process: GaussianProcess
    x: Array
    sample: Array
    values: Array
    center: float
    unit: float
    """The transform is `asinh(y / unit) - center`, or `y - center` if `unit` is 0."""

    @property
    def spread(self) -> float:
        return float(np.median(np.abs(self.values))) or 1.0

    def compute_cost(self, residuals: Array, stds: Array) -> float:
        """Return the sample's robust negative log likelihood, in the target's units."""
        cost = compute_noise_cost(residuals[self.sample], stds[self.sample])
        if self.unit:
            cost += np.log(self.unit * np.cosh(self.values[self.sample] + self.center)).sum()
        return cost

    def invert_values(self, values: Array) -> Array:
        values = values + self.center
        return self.unit * np.sinh(values.clip(-700, 700)) if self.unit else values

    def compute_residuals(self) -> tuple[Array, Array]:
        """Return the out-of-sample residual of each row, and its relative standard deviation."""
        process, x, retained = self.process, self.x, self.sample[self.process.is_retained]
        residuals, stds = np.empty(len(x)), np.empty(len(x))
        residuals[retained], stds[retained] = process.compute_loo_residuals()
        others = np.setdiff1d(np.arange(len(x)), retained, assume_unique=True)
        stds[others] = typical_std = np.median(stds[retained])
        max_residual = CONFIG.min_peak_score * estimate_scale(residuals[retained])
        for start in range(0, len(others), CONFIG.chunk_rows):
            rows = others[start : start + CONFIG.chunk_rows]
            residuals[rows] = self.values[rows] - process.predict_means(x[rows])
            # The variance costs far more than the mean, and matters only for a large residual.
            rows = rows[np.abs(residuals[rows]) > max_residual]
            stds[rows] = process.predict_stds(x[rows])
        return residuals, stds.clip(min=typical_std)


def screen_target(
    x: Array, y: Array, sigma: Array | None = None, *, needs_predictions: bool = False
) -> Screening | None:
    """Test each of the finite values `y` against the other rows of the inputs `x`.

    Returns None if no value is suspect, unless `needs_predictions`. `sigma` holds the given
    standard deviations: a row is allowed a residual in proportion to its own.
    """
    deviations = np.abs(y - np.median(y))
    # A target that is mostly one value, such as a count of rare events, has no scale of noise.
    is_testable, spread = np.median(deviations) > 0, np.median(deviations) or deviations.mean()
    if len(y) < CONFIG.min_rows or not spread or not (is_testable or needs_predictions):
        return Screening(y, np.zeros(len(y), dtype=bool)) if needs_predictions else None
    y, sample = y / spread, sample_rows(y)
    inputs = _standardize_inputs(x, always_log=False)
    log_unit = float(np.quantile(np.abs(y[y != 0]), 0.1))
    if not needs_predictions and (
        _has_close_quadratic_fit(inputs[sample], y[sample])
        or _has_close_quadratic_fit(
            _standardize_inputs(x[sample], always_log=True),
            np.arcsinh(y[sample] / (log_unit / 100)),
        )
    ):
        return None
    # Pilots with the default kernel are cheap. They order the transforms and clear most tables.
    on_sample = inputs[sample], y[sample], np.arange(len(sample))
    initial, other = sorted(
        (_fit_pilot(*on_sample, unit, None) for unit in (0.0, log_unit)),
        key=lambda pilot: pilot.compute_cost(*pilot.compute_residuals()),
    )
    is_retained = initial.process.is_retained
    errors = np.abs(initial.compute_residuals()[0][~is_retained]) / initial.spread
    if not (needs_predictions or (errors > CONFIG.gross_error).any()):
        return None
    tolerances = 1.0 if sigma is None else (sigma / np.median(sigma)).clip(min=1)
    best_cost, best = np.inf, None
    for unit, always_log in ((initial.unit, False), (other.unit, False), (log_unit, True)):
        inputs = _standardize_inputs(x, always_log)
        pilot = _fit_pilot(inputs, y, sample, unit, sample[is_retained])
        residuals, stds = pilot.compute_residuals()
        cost = pilot.compute_cost(residuals, stds)
        if cost < best_cost:
            predicted = spread * pilot.invert_values(pilot.values - residuals)
            mask = _test_residuals(pilot, residuals, stds * tolerances) & is_testable
            best_cost, best = cost, Screening(predicted, mask)
            if not (needs_predictions or mask.any()):
                return None
    return best


def sample_rows(y: Array) -> Array:
    """Return the pilot's rows in random order, the same for each call."""
    rng = np.random.default_rng(0)
    sample = rng.choice(len(y), min(len(y), CONFIG.max_pilot_rows), replace=False)
    if len(sample) == len(y):
        return sample
    count = CONFIG.extreme_row_count
    order = np.argpartition(y, [count, len(y) - count])
    return np.concatenate([sample, np.setdiff1d(np.r_[order[:count], order[-count:]], sample)])


def _standardize_inputs(x: Array, always_log: bool) -> Array:
    """Take the logarithm of each positive column, or only where it reduces the skewness."""

    def standardize_columns(values: Array) -> Array:
        values = values / np.abs(values).max(axis=0).clip(min=1e-300)
        return (values - values.mean(axis=0)) / values.std(axis=0).clip(min=1e-15)

    is_positive = x.min(axis=0) > 0
    linear = standardize_columns(x)
    logs = standardize_columns(np.log(x, out=x.copy(), where=is_positive))
    skewness, log_skewness = (np.abs((v * v * v).mean(axis=0)) for v in (linear, logs))
    return np.where(always_log | (log_skewness < skewness / 2), logs, linear)


def _has_close_quadratic_fit(x: Array, y: Array) -> bool:
    """Return whether a quadratic leaves no gross error. It clears smooth laws in milliseconds."""
    terms = np.column_stack([np.ones(len(x)), x])
    first, second = np.triu_indices(terms.shape[1])
    if len(first) > min(CONFIG.max_quadratic_terms, len(x) / 4):
        return False
    basis = np.linalg.qr(terms[:, first] * terms[:, second])[0]
    residuals, leverages = y - basis @ (y @ basis), np.square(basis).sum(axis=1)
    max_error = CONFIG.gross_error * np.median(np.abs(y - np.median(y)))
    return bool((np.abs(residuals) < max_error * (1 - leverages)).all())


def _fit_pilot(x: Array, y: Array, sample: Array, unit: float, inliers: Array | None) -> _Pilot:
    """Fit the kernel to `inliers` if given, then remove the suspects, highest score first."""
    values = np.arcsinh(y / unit) if unit else y
    center = float(np.median(values))
    values = (values - center).clip(-1e6, 1e6)
    kernel = Kernel.from_input_count(x.shape[1])
    if inliers is not None:
        rows = inliers[: CONFIG.max_kernel_rows]
        kernel = Kernel.from_data(x[rows], values[rows])
    process = GaussianProcess(kernel, x[sample], values[sample])
    for _ in range(int(CONFIG.max_outlier_fraction * len(sample)) + 1):
        residuals, stds = process.compute_loo_residuals()
        scores = np.abs(residuals) / stds
        worst = scores.argmax()
        is_suspect = scores[worst] > CONFIG.suspect_score * estimate_scale(scores)
        # In a small sample one outlier inflates the scale, so the worst row is always tried.
        if not is_suspect and not (len(sample) < 5 * CONFIG.min_rows and process.is_retained.all()):
            break
        process.remove_row(int(np.flatnonzero(process.is_retained)[worst]))
    return _Pilot(process, x, sample, values, center, unit)


def _test_residuals(pilot: _Pilot, residuals: Array, stds: Array) -> Array:
    """Return the mask of the residuals that are large, isolated, and enough to harm a fit."""
    x, errors = pilot.x, np.abs(residuals) / pilot.spread
    scores = residuals / stds / estimate_scale(residuals / stds)
    ones, config = np.ones(len(x)), OutlierConfig(min_score=CONFIG.outlier_score)
    mask = find_outliers(scores, 0 * ones, ones, parameter_count=2, config=config)
    max_score = max(CONFIG.max_input_score, np.sqrt(len(x) / 3))
    mask &= (errors > CONFIG.min_error) & (np.abs(x).max(axis=1) < max_score)
    rows = np.flatnonzero(mask)
    if not 0 < len(rows) <= CONFIG.max_outlier_fraction * len(x):
        return np.zeros_like(mask)
    neighbors = _find_neighbors(x * pilot.process.kernel.input_scales, rows)
    local_scales = np.array([estimate_scale(each) for each in scores[neighbors]])
    local_scores = np.abs(scores[rows]) / local_scales.clip(min=1)
    is_signal = _find_confirmed_rows(pilot, rows, residuals, scores, neighbors)
    mask[rows] = ~is_signal & (local_scores > CONFIG.outlier_score)
    is_gross = (local_scores > CONFIG.gross_score) & (errors[rows] > CONFIG.gross_error)
    gross_scores = local_scores[mask[rows] & is_gross]
    inflates_variance = gross_scores @ gross_scores > CONFIG.min_variance_inflation * len(x)
    return mask & (inflates_variance or (gross_scores > CONFIG.certain_score).any())


def _find_neighbors(points: Array, rows: Array) -> Array:
    """Return the indices (rows, neighbours) of the other points, nearest first."""
    count = min(CONFIG.scale_neighbor_count, len(points) - 1)
    # Equal points make a k-d tree degenerate, so a negligible offset separates them.
    points = points + 1e-9 * np.random.default_rng(0).random((len(points), 1))
    neighbors = KDTree(points).query(points[rows], count + 1, eps=0.5)[1]
    # With duplicate inputs, a row need not be its own first neighbour.
    order = np.argsort(neighbors == rows[:, None], axis=1, kind="stable")[:, :count]
    return np.take_along_axis(neighbors, order, axis=1)


def _find_confirmed_rows(
    pilot: _Pilot, rows: Array, residuals: Array, scores: Array, kernel_neighbors: Array
) -> Array:
    """Return for each of `rows` whether it is part of a peak or a step.

    That takes more agreeing neighbours than chance would give, or one that is itself confirmed.
    The kernel was fitted without these rows and may ignore the input that explains them, so
    neighbours are also taken over all inputs equally, and along each input alone.
    """
    x, values, count = pilot.x, pilot.values, CONFIG.peak_neighbor_count
    neighborhoods = [(kernel_neighbors, 1), (_find_neighbors(x, rows), 1)]
    neighborhoods += [(_find_neighbors(column[:, None], rows), x.shape[1]) for column in x.T]
    # The expected number of rows with more than 1, 2, ... agreeing neighbours by chance.
    chance_counts = len(rows) * bdtrc(np.arange(1, count - 1), count, len(rows) / len(x) / 2)
    own_values, own_residuals = values[rows, None], residuals[rows, None]
    is_confirmed, agreements = np.zeros(len(x), dtype=bool), []
    for neighbors, test_count in neighborhoods:
        nearest = neighbors[:, :count]
        agrees = residuals[nearest] / own_residuals > CONFIG.min_peak_ratio
        if neighbors is not kernel_neighbors:
            agrees &= np.isin(nearest, rows)
        else:
            agrees &= np.abs(scores[nearest]) > CONFIG.min_peak_score
            agrees |= 1 + (values[nearest] - own_values) / own_residuals > CONFIG.min_step_ratio
        min_count = 2 + np.sum(test_count * chance_counts > CONFIG.max_chance_peaks)
        is_confirmed[rows] |= agrees.sum(axis=1) >= min_count
        agreements.append((nearest, agrees))
    for nearest, agrees in 2 * agreements:
        is_confirmed[rows] |= (agrees & is_confirmed[nearest]).any(axis=1)
    return is_confirmed[rows]
