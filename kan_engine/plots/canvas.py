"""Shared plotting code: palettes, label formatting, panel grids and rendering to bytes."""

import io
import math
import re
import threading
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import matplotlib
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

DPI = 160
MAX_PIXELS = 12_000_000

_RC_PARAMS_LOCK = threading.Lock()
"""Matplotlib's rcParams are global to the process."""
_OMITTED_METADATA = {
    "svg": {"Date": None, "Creator": None},
    "png": {"Software": None},
    "pdf": {"CreationDate": None, "Creator": None, "Producer": None},
}
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
_NOT_IN_XML = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff\ufffe\uffff]")

# An SVG keeps its text as text, so the viewer's fonts supply what matplotlib's font lacks.
warnings.filterwarnings("ignore", r"Glyph \d+ .* missing from font")


class Palette(NamedTuple):
    """The dashboard's colours. The series colours are colour-blind safe."""

    background: str
    foreground: str
    muted: str
    grid: str
    alert: str
    series: tuple[str, ...]

    def get_color(self, index: int) -> str:
        return self.series[index % len(self.series)]


PALETTES = {
    "light": Palette(
        "#ffffff",
        "#1c2128",
        "#5c6672",
        "#e2e5e9",
        "#c62828",
        ("#1f62b5", "#c9560c", "#12866a", "#9a4fb0", "#8a7400", "#5c6672"),
    ),
    "dark": Palette(
        "#191d23",
        "#e6e9ed",
        "#9aa5b1",
        "#303740",
        "#ff8078",
        ("#74b0f5", "#f59e5b", "#4fc9a6", "#cf94e0", "#d9c452", "#9aa5b1"),
    ),
}

type Drawing = Callable[[Palette], Figure]


def render_plot(drawing: Drawing, format: str, theme: str) -> bytes:
    """Render `drawing` deterministically: equal inputs give equal bytes."""
    palette, file = PALETTES[theme], io.BytesIO()
    with _RC_PARAMS_LOCK, matplotlib.rc_context(_build_rc_params(palette)):
        figure = drawing(palette)
        dpi = min(DPI, math.sqrt(MAX_PIXELS / figure.get_size_inches().prod()))
        figure.savefig(file, format=format, dpi=dpi, metadata=_OMITTED_METADATA[format])
    return file.getvalue()


def format_label(name: str, length: int = 40) -> str:
    """Sanitise `name` and elide its middle to fit `length`, as names often differ at the end."""
    name = _NOT_IN_XML.sub(" ", name)
    if len(name) <= length:
        return name
    tail_length = length // 3
    return f"{name[: length - tail_length - 1]}…{name[-tail_length:]}"


def create_panels(
    count: int, width: float, height: float, max_columns: int = 3
) -> tuple[Figure, list[Axes]]:
    """A grid of `count` panels of this size in inches, plus space for a legend and a footnote."""
    columns = min(count, max_columns)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(columns * width, rows * height + 0.5), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def add_legend(figure: Figure, entries: dict[str, Artist], max_columns: int = 4) -> None:
    figure.legend(entries.values(), entries, loc="outside upper left", ncols=max_columns)


def add_footnote(figure: Figure, palette: Palette, *sentences: str) -> None:
    """Add the non-empty `sentences` below the plot."""
    if text := " ".join(filter(None, sentences)):
        figure.supxlabel(text, x=0.01, ha="left", size="small", color=palette.muted, wrap=True)


def describe_subset(count: int, total: int, plural_noun: str) -> str:
    """Return a footnote sentence if `count` is below `total`, else an empty string."""
    return f"Showing {count:,} of {total:,} {plural_noun}." if count < total else ""


def set_log_ticks(axis: Axis) -> None:
    """Label a logarithmic axis in plain text, with intermediate ticks if it spans few decades."""
    minimum, maximum = axis.get_view_interval()
    decades = math.log10(maximum / minimum)
    subdivisions = (1,) if decades > 3 else (1, 2, 5) if decades > 1.2 else (1, 1.5, 2, 3, 4, 5, 7)
    axis.set_major_locator(LogLocator(subs=subdivisions, numticks=9))
    axis.set_major_formatter(FuncFormatter(lambda value, _: format_number(value)))
    axis.set_minor_formatter(NullFormatter())


def format_number(value: float) -> str:
    """Format to four significant digits, in scientific notation outside [1e-3, 1e6)."""
    if value == 0 or 1e-3 <= abs(value) < 1e6:
        return f"{float(f'{value:.4g}'):,g}"
    mantissa, exponent = f"{value:.3e}".split("e")
    power = "10" + str(int(exponent)).translate(_SUPERSCRIPTS)
    return f"{float(mantissa):g}×{power}".removeprefix("1×")


def _build_rc_params(palette: Palette) -> dict[Any, Any]:
    return {
        "text.parse_math": False,  # A `$` in a column's name is a dollar sign.
        "svg.fonttype": "none",
        "pdf.fonttype": 42,  # TrueType, since journals reject Type 3 fonts.
        "svg.hashsalt": "kansmith",
        "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
        "font.size": 9,
        "text.color": palette.foreground,
        "figure.facecolor": palette.background,
        "figure.constrained_layout.h_pad": 0.08,
        "figure.constrained_layout.w_pad": 0.08,
        "axes.facecolor": palette.background,
        "axes.edgecolor": palette.muted,
        "axes.linewidth": 0.6,
        "axes.labelcolor": palette.foreground,
        "axes.titlesize": 9.5,
        "axes.titlelocation": "left",
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.grid": True,
        "axes.axisbelow": True,
        "axes.formatter.limits": (-4, 6),
        "grid.color": palette.grid,
        "grid.linewidth": 0.6,
        "legend.frameon": False,
        "legend.fontsize": 8,
        "legend.handlelength": 1.6,
        "legend.handletextpad": 0.5,
        "legend.columnspacing": 1.2,
        "lines.linewidth": 1.5,
    } | {
        f"{axis}tick.{setting}": value
        for axis in "xy"
        for setting, value in {
            "color": palette.muted,
            "labelcolor": palette.muted,
            "labelsize": 8,
            "major.width": 0.6,
            "minor.size": 0,
        }.items()
    }
