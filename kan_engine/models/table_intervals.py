"""A table's prediction intervals: held-out errors, widened away from the data."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kan_engine.arrays import FloatArray, as_array
from kan_engine.data.decoding import RegressionDecoding
from kan_engine.data.diagnostics import Diagnostic
from kan_engine.data.encoding import Encoding
from kan_engine.models.base import Prediction
from kan_engine.models.posterior import Posterior, compute_function_stds
from kan_engine.networks.formula import Formula
from kan_engine.networks.function import Function
from kan_engine.networks.input_jacobian import compute_input_jacobian
from kan_engine.spec.base import InputError
from kan_engine.spec.number_text import format_distinct
from kan_engine.stats.estimates import compute_critical_value
from kan_engine.stats.intervals import ErrorBand


@dataclass(frozen=True)
class TableIntervals:
    """Arrays are (rows, targets). `outputs` are the function's values at `cells`."""

    encoding: Encoding
    function: Function
    decoding: RegressionDecoding
    bands: Sequence[ErrorBand]
    posterior: Posterior | None

    def add_bounds(
        self, prediction: Prediction, cells: FloatArray, outputs: FloatArray, coverage: float
    ) -> None:
        """Add each target's lower and upper bounds to `prediction`, with their diagnostics."""
        lower, upper = self.compute_bounds(cells, outputs, coverage)
        diagnostics = prediction.diagnostics
        for index, name in enumerate(self.decoding.targets):
            stem = self._get_bound_stem(name)
            prediction.columns[f"{stem}_lower"] = lower[:, index]
            prediction.columns[f"{stem}_upper"] = upper[:, index]
            if stem != name:
                message = f"The bounds of {name!r} are {stem}_lower and {stem}_upper."
                diagnostics.append(Diagnostic("renamed_bounds", name, message))
        if coverage > (max_coverage := min(band.coverages[-1] for band in self.bands)):
            limit, _ = format_distinct(max_coverage, coverage, min_digits=4)
            message = f"Too few rows were held out to promise a coverage above {limit}."
            diagnostics.append(Diagnostic("unsupported_coverage", None, message))
        if not self.posterior and len(self.function.weights):
            note = " This model stores no posterior, so its intervals are too narrow there."
            diagnostics[:] = [
                each._replace(message=each.message + note) if each.code == "out_of_range" else each
                for each in diagnostics
            ]

    @np.errstate(all="ignore")
    def compute_bounds(
        self, cells: FloatArray, outputs: FloatArray, coverage: float
    ) -> tuple[FloatArray, FloatArray]:
        """Add the two parts in quadrature, on each side, since a target's transform skews them."""
        if not 0 < coverage < 1:
            raise InputError(
                "invalid_interval", f'"interval" is a fraction between 0 and 1, not {coverage}.'
            )
        predicted = self.decoding.decode_values(outputs)
        margins = self._compute_margins(cells, outputs, predicted, coverage)
        bounds = np.empty((2, *predicted.T.shape))
        for index, (scaling, band) in enumerate(
            zip(self.decoding.scalings, self.bands, strict=True)
        ):
            center = predicted[:, index]
            half_width = band.compute_half_width(center, coverage)
            ends = scaling.invert_values(outputs[:, index] + np.outer([-1, 1], margins[:, index]))
            distances = np.hypot(half_width, np.sort(ends, axis=0) - center)
            bounds[:, index] = scaling.clip_to_domain(center + distances * [[-1], [1]])
        return bounds[0].T, bounds[1].T

    @np.errstate(all="ignore")
    def compute_confidence_bounds(
        self, cells: FloatArray, outputs: FloatArray, coverage: float
    ) -> tuple[FloatArray, FloatArray]:
        if not (posterior := self.posterior):
            raise InputError("no_posterior", "This model stores no posterior. Train it again.")
        x = torch.from_numpy(self.encoding.encode_cells(cells)).to(self.function.weights)
        margins = compute_function_stds(self.function, posterior.factor, x)
        margins *= compute_critical_value(coverage, posterior.degrees_of_freedom)
        first, second = (self.decoding.decode_values(outputs + s * margins) for s in (-1, 1))
        return np.minimum(first, second), np.maximum(first, second)

    def compute_band_shapes(self, predicted: FloatArray) -> FloatArray:
        """Return how the bands' widths vary by row, in the units of the function's outputs."""
        parts = zip(self.decoding.scalings, self.bands, predicted.T, strict=True)
        shapes = [
            (1 + band.growth * np.abs(values)) * np.abs(scaling.compute_derivatives(values))
            for scaling, band, values in parts
        ]
        return np.stack(shapes, axis=1)

    def _compute_margins(
        self, cells: FloatArray, outputs: FloatArray, predicted: FloatArray, coverage: float
    ) -> FloatArray:
        """Return the half-widths of the outputs' uncertainty that the bands do not include."""
        if not (posterior := self.posterior):
            return np.zeros_like(outputs)
        x = torch.from_numpy(self.encoding.encode_cells(cells)).to(self.function.weights)
        stds = compute_function_stds(self.function, posterior.factor, x)
        ratios = posterior.reference_stds * self.compute_band_shapes(predicted) / stds
        excess = np.nan_to_num(stds * np.sqrt((1 - ratios**2).clip(min=0)), posinf=np.inf)
        if not isinstance(self.function, Formula):
            excess = np.hypot(excess, self._compute_extrapolation_stds(cells, x, outputs))
        return compute_critical_value(coverage, posterior.degrees_of_freedom) * excess

    def _compute_extrapolation_stds(
        self, cells: FloatArray, x: Tensor, outputs: FloatArray
    ) -> FloatArray:
        """Return how far a network departs from its tangent at the edge of the training range.

        Outside their grids the basis functions have no freedom, so no posterior of their weights
        covers a trend that continues. A network that continues straight misses the curvature
        instead, which shows at the same distance inside the range.
        """
        limits = np.array([(each.minimum, each.maximum) for each in self.encoding.columns], float)
        is_outside = (cells < limits[:, 0]) | (cells > limits[:, 1])
        stds, rows = np.zeros_like(outputs), np.flatnonzero(is_outside.any(axis=1))
        is_periodic = [each.scaling.nonlinearity == "sin" for each in self.encoding.features]
        for start in range(0, len(rows), self.function.chunk_rows):
            chunk = rows[start : start + self.function.chunk_rows]
            clipped = np.where(is_outside[chunk], cells[chunk].clip(*limits.T), cells[chunk])
            features = as_array(x[chunk])
            edges = np.where(is_periodic, features, self.encoding.encode_cells(clipped))
            values, jacobian = compute_input_jacobian(self.function, torch.from_numpy(edges).to(x))
            changes = np.einsum("for,rf->ro", jacobian, features - edges)
            mirrored = self.function.evaluate(torch.from_numpy(2 * edges - features).to(x))
            stds[chunk] = np.maximum(
                np.abs(outputs[chunk] - values - changes),
                np.abs(as_array(mirrored) - values + changes),
            )
        return np.nan_to_num(stds, posinf=np.inf)

    def _get_bound_stem(self, target: str) -> str:
        """Return the prefix of a target's bounds: its name, unless they would replace a target."""
        stem, targets = target, set(self.decoding.targets)
        while {f"{stem}_lower", f"{stem}_upper"} & targets or (stem != target and stem in targets):
            stem += "_interval"
        return stem
