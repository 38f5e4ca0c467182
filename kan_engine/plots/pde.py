"""Plots of a PDE's solution and of its residual, on a line or a plane through the domain."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple, Self

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure

from kan_engine.arrays import FloatArray
from kan_engine.models.pde import PdeModel
from kan_engine.plots.canvas import (
    Drawing,
    Palette,
    add_footnote,
    create_panels,
    format_label,
    format_number,
    render_plot,
)
from kan_engine.spec.base import InputError
from kan_engine.spec.figures import ImageFormat, Theme
from kan_engine.tasks.pde.residuals import compute_residuals

PLANE_POINTS = 201
"""Along each side. An odd count includes the centre line."""
LINE_POINTS = 2001
PROFILE_COUNT = 5
RESIDUAL_DECADES = 4
MAX_RESIDUAL_PANELS = 12


class Section(NamedTuple):
    """A grid over one or two coordinates, with the others fixed."""

    axes: dict[str, FloatArray]
    fixed: dict[str, float]
    cells: FloatArray
    """(rows, coordinates). The last of `axes` varies fastest."""

    @classmethod
    def from_model(cls, model: PdeModel, at: Mapping[str, float]) -> Self:
        """Beyond two free coordinates, time is fixed at its upper limit, and others halfway."""
        domain, time = model.task.domain, model.report.time
        for name, value in at.items():
            if name not in domain or not domain[name][0] <= value <= domain[name][1]:
                limits = ", ".join(f"{key} in [{a:g}, {b:g}]" for key, (a, b) in domain.items())
                raise InputError("invalid_section", f"{name} = {value:g} is not within {limits}.")
        free = sorted(domain.keys() - at.keys(), key=lambda name: (name == time, name))
        if not free:
            raise InputError("invalid_section", '"at" fixes every coordinate. Leave one free.')
        fixed = {n: domain[n][1] if n == time else sum(domain[n]) / 2 for n in free[2:]} | dict(at)
        count = PLANE_POINTS if len(free) > 1 else LINE_POINTS
        names = sorted(free[:2], key=lambda name: (name != time, name))
        axes = {name: np.linspace(*domain[name], count) for name in names}
        grids = dict(zip(axes, np.meshgrid(*axes.values(), indexing="ij"), strict=True))
        columns = [(grids | fixed)[name] for name in model.task.coordinates]
        return cls(
            axes, fixed, np.stack(np.broadcast_arrays(*columns), -1).reshape(-1, len(domain))
        )

    def describe_position(self) -> str:
        values = (f"{format_label(name)} = {format_number(x)}" for name, x in self.fixed.items())
        return f"At {', '.join(values)}." if self.fixed else ""


def plot_solution(
    model: PdeModel,
    *,
    at: Mapping[str, float] | None = None,
    format: ImageFormat = "svg",
    theme: Theme = "light",
) -> bytes:
    """Return an image of each field. `at` fixes coordinates, such as `{"t": 0.5}`."""
    return render_plot(prepare_solution(model, at or {}), format, theme)


def plot_residual(
    model: PdeModel,
    *,
    at: Mapping[str, float] | None = None,
    format: ImageFormat = "svg",
    theme: Theme = "light",
) -> bytes:
    """Return an image of each equation's residual, relative to the size of its terms."""
    return render_plot(prepare_residual(model, at or {}), format, theme)


def prepare_solution(model: PdeModel, at: Mapping[str, float]) -> Drawing:
    section = Section.from_model(model, at)
    return partial(_draw_solution, model, section, model.evaluate_cells(section.cells))


def prepare_residual(model: PdeModel, at: Mapping[str, float]) -> Drawing:
    section = Section.from_model(model, at)
    return partial(_draw_residual, model, section, np.abs(compute_residuals(model, section.cells)))


def _draw_solution(
    model: PdeModel, section: Section, values: FloatArray, palette: Palette
) -> Figure:
    """A plane has a map and profiles for each field, and a line has one curve."""
    fields, dimension = model.task.fields, len(section.axes)
    figure, panels = create_panels(dimension * len(fields), 4.4, 3.1, max_columns=2)
    (first_name, first), (last_name, last) = (list(section.axes.items())[i] for i in (0, -1))
    for index, name in enumerate(fields):
        curves, panel = values[:, index].reshape(-1, len(last)), panels[dimension * (index + 1) - 1]
        panel.set(xlabel=format_label(last_name), ylabel=format_label(name))
        if dimension == 1:
            panel.plot(last, curves[0], color=palette.get_color(0))
            continue
        _draw_map(panels[2 * index], section, curves, format_label(name), Normalize(), "viridis")
        for number, row in enumerate(np.linspace(0, len(first) - 1, PROFILE_COUNT, dtype=int)):
            label = f"{format_label(first_name, 12)} = {format_number(first[row])}"
            panel.plot(last, curves[row], color=palette.get_color(number), label=label)
        panel.legend(fontsize="small", loc="upper left", bbox_to_anchor=(1, 1))
    add_footnote(figure, palette, section.describe_position(), _describe_accuracy(model))
    return figure


def _draw_residual(
    model: PdeModel, section: Section, values: FloatArray, palette: Palette
) -> Figure:
    equations = model.task.equations[:MAX_RESIDUAL_PANELS]
    figure, panels = create_panels(len(equations), 4.8, 3.3, max_columns=2)
    for text, panel, column in zip(equations, panels, values.T, strict=False):
        top = float(column[np.isfinite(column)].max(initial=1e-16))
        bottom, title = top / 10**RESIDUAL_DECADES, format_label(text, 56)
        if len(section.axes) == 2:
            grid = np.maximum(column, bottom).reshape(PLANE_POINTS, PLANE_POINTS)
            _draw_map(panel, section, grid, title, LogNorm(bottom, top), "magma")
        else:
            [(name, positions)] = section.axes.items()
            panel.semilogy(positions, np.maximum(column, bottom), color=palette.get_color(0))
            panel.set(xlabel=format_label(name), title=title)
            panel.yaxis.set_major_formatter(lambda value, _: format_number(value))
            panel.yaxis.set_minor_formatter("")
    caption = "The residual over the size of the equation's terms."
    add_footnote(figure, palette, caption, section.describe_position(), _describe_accuracy(model))
    return figure


def _draw_map(
    panel: Axes, section: Section, grid: FloatArray, title: str, norm: Normalize, colormap: str
) -> None:
    (x_name, x), (y_name, y) = section.axes.items()
    extent = x[0], x[-1], y[0], y[-1]
    image = panel.imshow(grid.T, colormap, norm, aspect="auto", origin="lower", extent=extent)
    panel.set(xlabel=format_label(x_name), ylabel=format_label(y_name), title=title)
    panel.grid(visible=False)
    colorbar = panel.figure.colorbar(image, ax=panel)
    if isinstance(norm, LogNorm):
        colorbar.ax.yaxis.set_major_formatter(lambda value, _: format_number(value))
        colorbar.ax.minorticks_off()


def _describe_accuracy(model: PdeModel) -> str:
    if not model.report.converged:
        return "The solve has not converged."
    error = format_number(float(f"{model.report.error_estimate or 0:.1g}"))
    return f"Estimated error: {error} of the standard deviation."
