"""The chain rule through a table's encoding and decoding, which gives the user's units."""

import numpy as np

from kan_engine.arrays import Array, FloatArray
from kan_engine.data.decoding import Decoding, RegressionDecoding
from kan_engine.data.encoding import Encoding


def chain_encoding(encoding: Encoding, cells: FloatArray, jacobian: Array) -> Array:
    """Map a Jacobian (features, outputs, rows) to one by the cells, (columns, outputs, rows).

    A column can feed several features, as a date does. The result is NaN at a missing cell.
    """
    chained = np.zeros((len(encoding.columns), *jacobian.shape[1:]))
    for feature, index, block in zip(
        encoding.features, encoding.column_indices.tolist(), jacobian, strict=True
    ):
        if not feature.is_number:
            continue
        scaling, values = feature.scaling, cells[:, index]
        if scaling.is_linear:
            chained[index] += block * (scaling.slope / scaling.scale)
            continue
        slopes = scaling.compute_derivatives(values)
        if scaling.transform.requires_positive_argument:
            # Below its floor the argument is clipped, so the prediction is constant.
            slopes = slopes * (scaling.slope * values + scaling.offset >= scaling.floor)
        chained[index] += block * slopes
    if (missing_mask := np.isnan(cells)).any():
        np.copyto(chained, np.nan, where=missing_mask.T[:, None])
    return chained


def chain_decoding(decoding: Decoding, values: FloatArray, jacobian: Array) -> Array:
    """Map a Jacobian (columns, outputs, rows) to that of the decoded `values` (rows, targets)."""
    if isinstance(decoding, RegressionDecoding):
        for index, scaling in enumerate(decoding.scalings):
            jacobian[:, index] /= (
                scaling.slope / scaling.scale
                if scaling.is_linear
                else scaling.compute_derivatives(values[:, index])
            )
        return jacobian
    if jacobian.shape[1] == 1:
        jacobian = np.concatenate([np.zeros_like(jacobian), jacobian], axis=1)
    probabilities = values.T
    return probabilities * (jacobian - (probabilities * jacobian).sum(axis=1, keepdims=True))
