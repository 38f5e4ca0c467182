"""Gross errors in trajectories, found before training by local polynomial regression.

A flexible vector field bends toward a mistyped value, so its residuals cannot reveal one. But a
state is continuous: a true peak also raises the adjacent samples, and a gross error does not.
"""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.polynomial.polynomial import polyfit, polyvander

from kan_engine.arrays import Array
from kan_engine.data.trajectories import Trajectories

_SECOND_DIFFERENCE_MAD = 0.6745 * 6**0.5
"""The median absolute second difference of white noise with unit variance."""


@dataclass(frozen=True)
class SpikeConfig:
    """The thresholds of the test. Scores are in local standard deviations."""

    min_samples: int = 12
    neighbor_count: int = 8
    """The cubic is fitted to this many samples, beyond the two adjacent ones."""
    noise_window: int = 10
    """The noise is estimated from this many samples on either side."""
    min_score: float = 7.0
    max_shoulder_score: float = 3.5
    """An adjacent sample that deviates this much in the same direction confirms a true peak."""
    shoulder_fractions: tuple[float, float] = (0.02, 0.13)
    """That limit is clipped to these fractions of the peak's own deviation."""
    min_range_fraction: float = 0.05
    """Smaller deviations, as a fraction of the state's central 90% range, are harmless."""
    min_prominence_ratio: float = 2.0
    """A spike clears both adjacent samples by this multiple of their local variation."""
    min_prominence_score: float = 5.0
    max_run_length: int = 2
    """The most consecutive samples that can be gross errors."""
    decimal_tolerance: float = 0.05
    """In decades: how near to a power of 10 the ratio of a decimal slip is."""
    input_kink_ratio: float = 10.0
    """An input's second difference above this multiple of its median can cause a true spike."""


DEFAULT_SPIKE_CONFIG = SpikeConfig()


def find_spikes(data: Trajectories, config: SpikeConfig = DEFAULT_SPIKE_CONFIG) -> Array:
    """Return (samples, states): an interpolated value for each gross error, and NaN elsewhere."""
    replacements = np.full(data.values.shape, np.nan)
    for span in data.continuous_slices:
        if span.stop - span.start < config.min_samples:
            continue
        kinks = np.abs(np.diff(data.exogenous_inputs[span], 2, axis=0))
        rounding = 1e-9 * np.abs(data.exogenous_inputs[span]).max(axis=0)
        has_kink = kinks > config.input_kink_ratio * np.median(kinks, axis=0) + rounding
        is_driven = np.convolve(has_kink.any(axis=1), np.ones(3)) > 0
        for state in np.flatnonzero(data.observed[span].sum(axis=0) >= config.min_samples):
            indices = np.flatnonzero(data.observed[span, state])
            times, values = data.times[span][indices], data.values[span, state][indices]
            for index, value in _find_series_spikes(times, values, config).items():
                if not is_driven[indices[index]]:
                    replacements[span.start + indices[index], state] = value
    return replacements


def _find_candidates(values: Array, config: SpikeConfig) -> dict[int, float]:
    """Return the local noise by index, for each short run of values that stands out."""
    curvatures = np.pad(np.abs(np.diff(values, 2)), config.noise_window + 1, "reflect")
    windows = sliding_window_view(curvatures, 2 * config.noise_window + 1)
    min_prominence = config.min_range_fraction * np.ptp(np.quantile(values, [0.05, 0.95]))
    # Mirroring compares the first and the last value with their only neighbor.
    padded = np.pad(values, 2, "reflect")
    candidates: dict[int, float] = {}
    for length in range(1, config.max_run_length + 1):
        runs = sliding_window_view(padded, length + 4)
        inner, outer = runs[:, 2:-2], runs[:, [1, -2]]
        prominences = np.maximum(inner.min(1) - outer.max(1), outer.min(1) - inner.max(1))
        # A gross error stands out from both sides, whereas a peak has a slope on each.
        variations = np.maximum(np.ptp(outer, axis=1), np.abs(outer - runs[:, [0, -1]]).min(1))
        limits = np.maximum(min_prominence, config.min_prominence_ratio * variations)
        firsts = np.flatnonzero(prominences > limits)
        stds = np.median(windows[firsts], axis=1) / _SECOND_DIFFERENCE_MAD
        is_prominent = prominences[firsts] > config.min_prominence_score * stds
        for first, std in zip(firsts[is_prominent].tolist(), stds[is_prominent], strict=True):
            if candidates.keys().isdisjoint(run := range(first, first + length)):
                candidates |= dict.fromkeys(run, float(std))
    return candidates


def _find_series_spikes(times: Array, values: Array, config: SpikeConfig) -> dict[int, float]:
    """Return the replacement of each spike by its index."""
    candidates, spikes = _find_candidates(values, config), {}
    others = np.delete(np.arange(len(values)), list(candidates))
    for index, std in candidates.items():
        position, count = np.searchsorted(others, index), config.neighbor_count + 2
        nearby = others[max(position - count, 0) : position + count]
        # The two adjacent samples come first, then the others by distance.
        ranks = np.abs(np.searchsorted(others, nearby) - position + 0.5)
        nearby = nearby[np.argsort(ranks, kind="stable")][:count]
        if len(nearby) < count:
            continue
        offsets = (times[nearby] - times[index]) / np.ptp(times[nearby])
        points = np.append(0.0, offsets), values[np.append(index, nearby)]
        (deviation,), (error,) = _compare_with_cubic(*points, 1, std)
        (peak, *shoulders), (_, *errors) = _compare_with_cubic(*points, 3, std)
        limits = np.clip(
            config.max_shoulder_score * np.array(errors),
            *np.multiply(config.shoulder_fractions, abs(peak)),
        )
        has_shoulder = (np.sign(peak) * np.array(shoulders) > limits).any()
        if abs(deviation) > config.min_score * error and not has_shoulder:
            replacement = float(polyfit(offsets[:6], values[nearby[:6]], 3)[0])
            # A transient can end within the first interval, so there only a decimal slip counts.
            if index or _is_decimal_slip(values[index], replacement, config):
                spikes[index] = replacement
    return spikes


def _compare_with_cubic(
    times: Array, values: Array, count: int, min_std: float
) -> tuple[Array, Array]:
    """Return the first `count` residuals of a cubic fit to the rest, and their errors."""
    design = polyvander(times, 3)
    smoother = design @ np.linalg.pinv(design[count:])
    tested, fitted = np.split(values - smoother @ values[count:], [count])
    std = max(min_std, np.sqrt(fitted @ fitted / (len(fitted) - 4)))
    return tested, std * np.sqrt(1 + np.square(smoother[:count]).sum(axis=1))


def _is_decimal_slip(value: float, expected: float, config: SpikeConfig) -> bool:
    if value * expected <= 0:
        return False
    decades = abs(np.log10(value / expected))
    return bool(
        1 <= round(decades) <= 3 and abs(decades - round(decades)) < config.decimal_tolerance
    )
