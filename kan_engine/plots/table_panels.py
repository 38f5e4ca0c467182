"""A table model's curve along each input, with the measurements adjusted to that curve.

With several inputs this is a partial residual plot: the others are held at typical values, and
each point is the curve's value at its `x` plus its row's residual.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kan_engine.arrays import FloatArray
from kan_engine.data.cells import read_cells
from kan_engine.models.pointwise import PointwiseModel
from kan_engine.models.table import TableModel
from kan_engine.plots.canvas import describe_subset, format_label, format_number
from kan_engine.plots.outliers import describe_unmarked_outliers
from kan_engine.plots.panels import (
    MAX_PANELS,
    Band,
    CurvePanels,
    Panel,
    Points,
    Series,
    format_band_label,
    select_names,
)
from kan_engine.plots.sampling import Sample
from kan_engine.spec.base import InputError
from kan_engine.spec.figures import CurveSpec
from kan_engine.validation.residuals import read_numbers

GRID_POINTS = 150
MAX_LEVELS = 6
"""An input with up to this many values gets one curve for each."""
MAX_NAMED_REFERENCES = 6


def build_table_panels(model: PointwiseModel, sample: Sample, spec: CurveSpec) -> CurvePanels:
    builder = _PanelBuilder(model, sample, spec.interval)
    available = [name for name in model.output_names if name in sample.frame]
    targets = select_names("y", spec.y, available)
    inputs = select_names("x", spec.x, builder.number_inputs) if spec.x else builder.default_inputs
    if not inputs:
        detail = "The model has no number input to draw a curve along. Ask for plots/fit."
        raise InputError("nothing_to_draw", detail)
    pairs = [(x_name, y_name) for x_name in inputs for y_name in targets]
    panels = [builder.build_panel(*pair) for pair in pairs[:MAX_PANELS]]
    notes = [
        builder.describe_references({panel.x_name for panel in panels}),
        describe_subset(len(sample.frame), sample.total_rows, "rows"),
        describe_subset(len(panels), len(pairs), "curves"),
        describe_unmarked_outliers(model.card) * bool(sample.outlier_masks),
    ]
    return CurvePanels(panels, notes)


class _PanelBuilder:
    def __init__(self, model: PointwiseModel, sample: Sample, coverage: float) -> None:
        self._model, self._sample, self._coverage = model, sample, coverage
        self._columns = model.input_columns
        self._names = [column.name for column in self._columns]
        self._cells = read_cells(sample.frame, self._columns)
        self._predicted = model.evaluate_cells(self._cells)
        self._reference = np.array([self._find_reference(k) for k in range(len(self._names))])
        importance = model.card.importance
        used = [name for name in importance if importance[name] > 0] or self._names
        self._used = [self._names.index(name) for name in used]
        """The inputs that affect the predictions, most important first."""
        self._group = next((k for k in self._used if self._is_grouping(k)), None)
        self.number_inputs = [column.name for column in self._columns if column.is_numeric]
        self.default_inputs = [
            self._names[k] for k in self._used if self._columns[k].is_numeric and k != self._group
        ] or self.number_inputs

    def build_panel(self, x_name: str, y_name: str) -> Panel:
        index, output = self._names.index(x_name), self._model.output_names.index(y_name)
        points, series = self._adjust_points(index, output), []
        is_drawn = np.isfinite(points.x) & np.isfinite(points.y)
        if not is_drawn.any():
            detail = (
                f"No row has a finite value of {x_name!r}, of {y_name!r} and of its prediction."
            )
            raise InputError("nothing_to_draw", detail)
        grid = _build_grid(points.x[is_drawn])
        for label, cells, mask in self._list_levels(index):
            grid_cells = np.tile(cells, (len(grid), 1))
            grid_cells[:, index] = grid
            values = self._model.evaluate_cells(grid_cells)[:, output]
            bands = self._compute_bands(grid_cells, output)
            series.append(Series(label, points.select_points(is_drawn & mask), grid, values, bands))
        return Panel(x_name, y_name, series)

    def describe_references(self, plotted_names: set[str]) -> str:
        held = [k for k in self._used if k != self._group and {self._names[k]} != plotted_names]
        if not held:
            return ""
        values = ", ".join(self._format_cell(k, self._reference[k]) for k in held)
        values = values if len(held) <= MAX_NAMED_REFERENCES else "their medians or modes"
        return f"Other inputs are held at {values}, and the points are adjusted to those values."

    def _list_levels(self, index: int) -> list[tuple[str | None, FloatArray, NDArray[np.bool_]]]:
        """Return each curve's label, its values of the other inputs, and the mask of its rows."""
        if (group := self._group) is None or group == index:
            return [(None, self._reference, np.ones(len(self._cells), bool))]
        is_group, cells = np.arange(len(self._names)) == group, self._cells[:, group]
        return [
            (
                self._format_cell(group, level),
                np.where(is_group, level, self._reference),
                np.isnan(cells) if np.isnan(level) else cells == level,
            )
            for level in np.unique(cells)
        ]

    @np.errstate(all="ignore")
    def _adjust_points(self, index: int, output: int) -> Points:
        name, frame = self._model.output_names[output], self._sample.frame
        kept = [index, *(() if self._group is None else [self._group])]
        held_cells = np.tile(self._reference, (len(frame), 1))
        held_cells[:, kept] = self._cells[:, kept]
        on_curve = self._model.evaluate_cells(held_cells)[:, output]
        predicted, likelihood = self._predicted[:, output], self._model.card.likelihoods.get(name)
        # Relative noise grows with the prediction, so a point keeps its ratio to the curve.
        is_relative = likelihood and likelihood.noise == "relative" and (predicted > 0).all()
        factors = on_curve / predicted if is_relative else 1.0
        residuals = factors * (read_numbers(frame, name) - predicted)
        sigma_name = getattr(self._model.card.task, "sigma", {}).get(name, "")
        sigma = read_numbers(frame, sigma_name) if sigma_name in frame else residuals * np.nan
        return Points(
            self._cells[:, index],
            on_curve + residuals,
            residuals,
            np.abs(factors) * sigma,
            self._sample.is_held_out,
            self._sample.get_outlier_mask(name),
        )

    def _compute_bands(self, cells: FloatArray, output: int) -> Sequence[Band]:
        model, coverage, bands = self._model, self._coverage, []
        if model.has_intervals:
            lower, upper = model.compute_bounds(cells, coverage)
            label = format_band_label(coverage, "prediction")
            bands.append(Band(label, lower[:, output], upper[:, output]))
        # A network's posterior is too rough an approximation to draw without the noise.
        if isinstance(model, TableModel) and model.card.formula and model.posterior and bands:
            lower, upper = model.compute_confidence_bounds(cells, coverage)
            label = format_band_label(coverage, "confidence")
            bands.append(Band(label, lower[:, output], upper[:, output]))
        return bands

    def _find_reference(self, index: int) -> float:
        """Return the median of a number input, or the mode of a category."""
        cells = self._cells[:, index]
        values = cells[np.isfinite(cells)]
        if not len(values):
            return np.nan
        if self._columns[index].is_numeric:
            return float(np.quantile(values, 0.5, method="lower"))
        levels, counts = np.unique(values, return_counts=True)
        return float(levels[counts.argmax()])

    def _is_grouping(self, index: int) -> bool:
        """Whether the input has few values: a category, or the sparser of two number inputs."""
        counts = {k: len(np.unique(self._cells[:, k])) for k in self._used}
        is_sparser = len(counts) == 2 and counts[index] < max(counts.values())
        is_discrete = is_sparser or not self._columns[index].is_numeric
        return is_discrete and 2 <= counts[index] <= MAX_LEVELS

    def _format_cell(self, index: int, value: float) -> str:
        column = self._columns[index]
        if np.isnan(value):
            text = "blank"
        elif column.categories:
            text = column.categories[int(value)] if value >= 0 else "unknown"
        elif column.type == "datetime":
            text = str(np.datetime64(round(value), "s"))
        else:
            text = format_number(value)
        return f"{format_label(column.name, 20)} = {format_label(text, 20)}"


def _build_grid(values: FloatArray) -> FloatArray:
    """Return points that resolve the range of `values` on both a linear and a logarithmic axis."""
    low, high, positive = values.min(), values.max(), values[values > 0]
    parts = [np.linspace(low, high, GRID_POINTS)]
    if len(positive):
        parts.append(np.geomspace(positive.min(), high, GRID_POINTS))
        parts.append(np.linspace(max(low, 0), positive.min(), GRID_POINTS // 10))
    return np.unique(np.concatenate(parts))
