"""Coordinates in which multiscale trajectories are smooth and their noise is constant.

Time becomes log(1 + t / offset), and a state becomes asinh(value / crossover). Both include the
linear case as a limit, and both are selected from the data alone.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from kan_engine.arrays import Array
from kan_engine.data.trajectories import Trajectories
from kan_engine.stats.noise import estimate_scale


@dataclass(frozen=True)
class CoordinateConfig:
    """The thresholds for detecting multiscale data and for selecting its coordinates."""

    # Detection
    min_resolved_samples: int = 8
    min_duration_ratio: float = 100.0
    """Of a trajectory's late sampling intervals to its early ones."""
    min_dynamic_range: float = 1e3
    """Of a state's largest magnitude to its smallest one above the noise floor."""
    max_crossings: int = 4
    """Of the middle of that range. More indicate oscillations, which need multiple shooting."""

    # Coordinates
    max_dynamic_range: float = 1e9
    grid_size: int = 21
    """How many crossovers, and how many time offsets, are compared."""
    difference_order: int = 4
    """The order of the divided differences that estimate the noise."""
    min_std: float = 1e-3
    """The noise that the regressions assume for exact data."""


CONFIG = CoordinateConfig()


class StateCoordinates(NamedTuple):
    """Each array has one entry for each state."""

    crossovers: Array
    """The magnitude above which the noise is relative, and below which it is absolute."""
    stds: Array
    """Of the transformed measurements' noise."""
    spreads: Array
    """The standard deviation of the transformed measurements."""

    @classmethod
    def from_trajectories(cls, data: Trajectories) -> Self:
        """Every state must have a measurement."""
        warped = np.concatenate([warp_times(data.times[span])[0] for span in data.slices])
        labels = data.repeat_per_sample(np.arange(len(data.offsets) - 1))
        rows = [
            _select_crossover(warped[mask], column[mask], labels[mask])
            for column, mask in zip(data.values.T, data.observed.T, strict=True)
        ]
        crossovers, stds = np.array(rows).T
        spreads = np.nanstd(np.arcsinh(data.values / crossovers), axis=0)
        return cls(crossovers, stds, np.where(spreads > 0, spreads, 1.0))

    def transform_values(self, values: Array) -> Array:
        return np.arcsinh(values / self.crossovers)

    def compute_derivatives(self, values: Array) -> Array:
        """Return the derivatives of `transform_values`."""
        return 1 / np.hypot(values, self.crossovers)


def warp_times(times: Array) -> tuple[Array, Array]:
    """Return the most evenly spaced u = log(1 + elapsed time / offset), and dt/du."""
    elapsed = times - times[0]
    offsets = np.geomspace(100 * elapsed[-1], elapsed[1] / 3, CONFIG.grid_size)
    warped = np.log1p(elapsed / offsets[:, None])
    index = int(np.log(np.diff(warped)).std(axis=1).argmin())
    return warped[index], elapsed + offsets[index]


def has_logarithmic_times(data: Trajectories) -> bool:
    """Return whether the sampling intervals of some trajectory grow over decades."""
    for span in data.slices:
        durations = np.diff(data.times[span])
        if count := len(durations) // 4:
            early, late = np.median(durations[:count]), np.median(durations[-count:])
            if late > CONFIG.min_duration_ratio * early:
                return True
    return False


def list_wide_range_states(data: Trajectories, coordinates: StateCoordinates) -> list[int]:
    """Return the states of constant sign that are resolved over decades, without oscillating."""
    pairs = enumerate(zip(data.values.T, coordinates.crossovers, strict=True))
    return [index for index, pair in pairs if _has_wide_range(data, *pair)]


def _has_wide_range(data: Trajectories, column: Array, crossover: float) -> bool:
    resolved = column[np.abs(column) > crossover]
    if len(resolved) < CONFIG.min_resolved_samples or resolved.min() < 0 < resolved.max():
        return False
    # The third smallest, since one or two samples may just be near a zero crossing.
    smallest, largest = np.sort(np.abs(resolved))[[2, -1]]
    is_large = np.abs(column) > np.sqrt(smallest) * np.sqrt(largest)
    crossing_count = max(
        np.diff(is_large[span][np.isfinite(column[span])]).sum() for span in data.slices
    )
    is_wide = largest > CONFIG.min_dynamic_range * smallest
    return bool(is_wide and crossing_count <= CONFIG.max_crossings)


def _select_crossover(times: Array, values: Array, labels: Array) -> tuple[float, float]:
    """Return a state's crossover and noise, by the Box-Cox likelihood of divided differences."""
    peak, width = float(np.abs(values).max()) or 1.0, CONFIG.difference_order + 1
    crossovers = np.geomspace(10 * peak, peak / CONFIG.max_dynamic_range, CONFIG.grid_size)
    if len(values) < width:
        return crossovers[0], CONFIG.min_std
    windows = sliding_window_view(np.arange(len(values)), width)
    is_usable = labels[windows[:, 0]] == labels[windows[:, -1]]
    # Exact zeros would make the likelihood unbounded.
    is_usable &= (np.abs(values[windows]) > crossovers[-1]).all(axis=1)
    if not len(windows := windows[is_usable]):
        return crossovers[0], CONFIG.min_std
    gaps = times[windows][:, :, None] - times[windows][:, None, :]
    weights = 1 / (gaps / gaps[:, -1:, :1] + np.eye(width)).prod(axis=2)
    weights /= np.linalg.norm(weights, axis=1, keepdims=True)
    differences = (np.arcsinh(values[windows] / crossovers[:, None, None]) * weights).sum(axis=2)
    stds = np.array([estimate_scale(row) for row in differences])
    # A heavy-tailed likelihood, so that a few sharp features cannot select the transform.
    tails = np.log1p(np.abs(differences) / stds[:, None]).mean(axis=1)
    log_jacobians = np.log(np.hypot(values[windows[:, width // 2]], crossovers[:, None]))
    index = int((np.log(stds) + 2 * tails + log_jacobians.mean(axis=1)).argmin())
    crossover = float(crossovers[index])
    return crossover, max(float(stds[index]), CONFIG.min_std * peak / np.hypot(peak, crossover))
