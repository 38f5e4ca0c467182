"""Statistical tests on the residuals of a fit."""

import numpy as np
from scipy.special import ndtri

from kan_engine.arrays import Array
from kan_engine.data.trajectories import Observations

MIN_RESIDUAL_COUNT = 8
FALSE_ALARM_RATE = 2e-3
MIN_AUTOCORRELATION = 0.35
"""A smaller autocorrelation is tolerated, however significant."""
CLIP_QUANTILE = 0.9
"""Residuals are winsorized here, so that an outlier cannot hide a trend."""


def list_correlated_states(observations: Observations, residuals: Array) -> list[int]:
    """Return the states whose successive residuals have a significant positive autocorrelation."""
    states, correlated = np.unique(observations.state_indices).tolist(), []
    for state in states:
        series = residuals[observations.state_indices == state]
        if len(series) < MIN_RESIDUAL_COUNT:
            continue
        limit = np.quantile(np.abs(series), CLIP_QUANTILE)
        series = series.clip(-limit, limit)
        critical_value = -ndtri(FALSE_ALARM_RATE / len(states)) / np.sqrt(len(series))
        threshold = np.clip(critical_value, MIN_AUTOCORRELATION, 0.7)
        if series[1:] @ series[:-1] > threshold * (series @ series):
            correlated.append(state)
    return correlated


def has_serial_correlation(observations: Observations, residuals: Array) -> bool:
    return bool(list_correlated_states(observations, residuals))
