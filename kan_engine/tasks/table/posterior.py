"""Fit the posterior from which a table model's intervals widen away from its training rows."""

import numpy as np
import torch
from torch import Tensor

from kan_engine.arrays import Array, IndexArray, as_array
from kan_engine.models.posterior import (
    MAX_FACTOR_ENTRIES,
    MIN_SAMPLE_COUNT,
    SAMPLE_COUNT,
    Posterior,
    compute_exact_factor,
    compute_function_stds,
    sample_factor,
    select_member,
)
from kan_engine.models.table import TableModel
from kan_engine.networks.function import Function
from kan_engine.networks.network import Network
from kan_engine.tasks.table.dataset import TableDataset, subsample_rows

MAX_ROWS = 1000
MAX_GRAM_FLOPS = 1e9
"""Limits the rows for a large network, whose posterior is then wider than the true one."""
MAX_JACOBIAN_ENTRIES = 4_000_000
MAX_REFERENCE_ROWS = 300
REFERENCE_QUANTILE = 0.9
"""This fraction of the rows like the training rows keep the interval of the error band."""
ONE_STD_COVERAGE = 0.683
CONSTANT_PRIOR_FACTOR = 100.0
"""A formula's prior is nearly flat: its standard deviation is this multiple of each constant."""


@np.errstate(all="ignore")
def fit_posterior(
    dataset: TableDataset,
    model: TableModel,
    noise_stds: Array | None = None,
    is_fixed: Array | bool = False,
) -> Posterior | None:
    """Return None if the model has no error bands or no weights, or too many weights.

    Args:
        noise_stds: (dataset rows, outputs), if the fit knows them. By default they follow from
            the error bands, whatever the training was.
        is_fixed: The mask of the weights that were not fitted.
    """
    member, split = select_member(model.function), dataset.split
    weight_count = len(member.weights)
    if not model.error_bands or not 0 < weight_count <= MAX_FACTOR_ENTRIES // MIN_SAMPLE_COUNT:
        return None
    is_network = isinstance(member, Network)
    design = _build_design(dataset, model, member, noise_stds)
    compute_factor = (
        sample_factor if is_network and weight_count > SAMPLE_COUNT else compute_exact_factor
    )
    factor = compute_factor(design, np.where(is_fixed, 0.0, _get_prior_stds(member)))
    stored = torch.from_numpy(factor).to(torch.float32 if is_network else torch.float64)
    rows = split.validation if is_network else split.train
    x, band_shapes = _encode_rows(dataset, model, subsample_rows(rows, MAX_REFERENCE_ROWS))
    ratios = np.nan_to_num(compute_function_stds(model.function, stored, x) / band_shapes, posinf=0)
    freedom = len(split.train) - (0 if is_network else weight_count)
    posterior = Posterior(stored, np.quantile(ratios, REFERENCE_QUANTILE, axis=0), max(freedom, 1))
    return posterior if stored.isfinite().all() else None


def _build_design(
    dataset: TableDataset, model: TableModel, member: Function, noise_stds: Array | None
) -> Array:
    """Return the Jacobian (weights, residuals) of standardised residuals on training rows."""
    weight_count, train = len(member.weights), dataset.split.train
    max_residuals = min(MAX_JACOBIAN_ENTRIES / weight_count, (MAX_GRAM_FLOPS / weight_count) ** 0.5)
    rows = subsample_rows(train, int(min(max(max_residuals / member.output_count, 2), MAX_ROWS)))
    x, band_shapes = _encode_rows(dataset, model, rows)
    scales = [band.compute_half_width(np.zeros(1), ONE_STD_COVERAGE) for band in model.error_bands]
    values, jacobian, _ = map(as_array, member.linearize(x, member.weights.detach()))
    rounding = np.finfo(float).eps * np.nan_to_num(np.abs(values), posinf=0).max(axis=0)
    stds = band_shapes * np.concatenate(scales) if noise_stds is None else noise_stds[rows]
    stds = np.maximum(stds, rounding)
    # Each row of a subsample stands for several.
    weights = np.isfinite(dataset.get_targets(rows)) / stds * np.sqrt(len(train) / len(rows))
    return np.nan_to_num(jacobian * weights.T, posinf=0, neginf=0).reshape(weight_count, -1)


def _get_prior_stds(member: Function) -> Array:
    """A network's prior has the root mean square of each layer's fitted weights."""
    if not isinstance(member, Network):
        return CONSTANT_PRIOR_FACTOR * np.abs(as_array(member.weights))
    layers = [as_array(weights) for _, weights in member.split_weights() if len(weights)]
    return np.concatenate([np.full(len(each), np.sqrt(np.mean(each**2))) for each in layers])


def _encode_rows(
    dataset: TableDataset, model: TableModel, rows: IndexArray
) -> tuple[Tensor, Array]:
    """Return the function's inputs, and the shapes of the error bands in its output units."""
    cells = dataset.get_cells(model.encoding.columns, rows)
    band_shapes = model.get_intervals().compute_band_shapes(model.evaluate_cells(cells))
    return model.encode_cells(cells), band_shapes
