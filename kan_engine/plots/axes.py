"""The scale and the limits of an axis: linear, logarithmic or in dates."""

from typing import Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.ticker import FixedLocator, FuncFormatter, LogLocator, NullLocator

from kan_engine.arrays import Array
from kan_engine.plots.canvas import format_number, set_log_ticks
from kan_engine.spec.tables import SECONDS_PER_DAY

MIN_LOG_AXIS_RATIO = 1e3
"""The smallest ratio of maximum to minimum for which an axis may be logarithmic."""
ZERO_OFFSET_DECADES = 0.8
"""The distance from zero to the smallest positive value on a logarithmic axis that shows zero."""


def needs_log_axis(
    values: Array, min_ratio: float = MIN_LOG_AXIS_RATIO, max_median_fraction: float = 0.05
) -> bool:
    """Whether values span `min_ratio`, and a linear axis would compress most of them near zero."""
    positive = values[values > 0]
    if (values < 0).any() or len(positive) < max(3, 0.8 * len(values)):
        return False
    is_compressed = np.median(positive) < max_median_fraction * positive.max()
    return bool(is_compressed and positive.max() >= min_ratio * positive.min())


def set_log_axis(axes: Axes, name: Literal["x", "y"], limits: tuple[float, float]) -> None:
    (axes.set_xscale if name == "x" else axes.set_yscale)("log", nonpositive="mask")
    axes.set(**{f"{name}lim": limits})
    axis = axes.xaxis if name == "x" else axes.yaxis
    set_log_ticks(axis)
    if name == "x":
        axis.get_major_locator().set_params(numticks=6)  # type: ignore[call-arg]


def set_log_axis_with_zero(axes: Axes, minimum: float, maximum: float) -> None:
    """Make the x axis logarithmic from `minimum`, and linear below it, as for a zero dose."""
    axes.set_xscale("symlog", linthresh=minimum, linscale=ZERO_OFFSET_DECADES * 0.9)
    axes.set_xlim(-0.25 * minimum, 1.5 * maximum)
    subdivisions = (1,) if maximum > 100 * minimum else (1, 3)
    ticks = np.asarray(LogLocator(subs=subdivisions, numticks=7).tick_values(minimum, maximum))
    is_visible = (ticks >= 0.99 * minimum) & (ticks <= 1.5 * maximum)
    axes.xaxis.set_major_locator(FixedLocator([0, *ticks[is_visible]]))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: format_number(value)))


def add_date_axis(axes: Axes) -> None:
    """Replace the axis in seconds by one in matplotlib's dates, which count days."""
    axes.set_xticks([])
    date_axes = axes.secondary_xaxis(
        "bottom",
        (lambda s: np.asarray(s) / SECONDS_PER_DAY, lambda d: np.asarray(d) * SECONDS_PER_DAY),
    )
    date_axes.xaxis.set_major_locator(locator := AutoDateLocator(minticks=2, maxticks=5))
    date_axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))
    date_axes.set_xlabel(axes.get_xlabel())
    axes.set_xlabel("")
