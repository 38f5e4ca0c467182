"""The one-variable functions that an edge can be, and the grids of their starting values."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kan_engine.arrays import Array
from kan_engine.spec.expression import PRIMITIVES, Call, Expression, Negation, Number, Operation
from kan_engine.spec.parsing import parse_expression
from kan_engine.symbolic.conversion import to_form
from kan_engine.symbolic.forms import Factor, Form, Input, Term, scale_form, substitute_argument

SHIFTED_GRIDS = ("frequency_phase", "peak", "sigmoid")
_ARGUMENT_SCALES = np.array([0.25, 0.55, 0.8, 0.97, 1.5, 2.5, 4, 7, 12, 25, 60])
_MAX_SCALE_COUNT = 20
_WIDTHS = np.array([1.3, 2.8, 6, 14, 35])
_CENTERS = np.linspace(0.1, 0.9, 9)
_MAX_EDGE_VALUE = 1e6
_OPERATORS = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv,
    "**": operator.pow,
}  # fmt: skip


class EdgeTemplate(NamedTuple):
    """A function of `z`, and the kind of grid on which to try `z = a * argument + b`."""

    grid: str
    form: Form
    expression: Expression

    def apply_to(self, argument: Form) -> Term:
        return Term((Factor(terms=substitute_argument(self.form, argument)),))


def _parse_templates(grid: str, *texts: str) -> Iterator[EdgeTemplate]:
    for text in texts:
        expression = parse_expression(text, ["z"])
        yield EdgeTemplate(grid, to_form(expression, {"z": Input(0)}), expression)


EDGE_TEMPLATES = (
    *_parse_templates("frequency", "sin(z)", "cos(z)", "sin(z)**2", "cos(z)**2"),
    *_parse_templates("frequency_phase", "sin(z)"),
    *_parse_templates("scale", "exp(-z**2)", "1/(1 + z**2)", "1/sqrt(1 - z**2)", "sqrt(1 + z**2)"),
    *_parse_templates("scale", "sin(z)/z", "(sin(z)/z)**2"),
    *_parse_templates("signed_scale", "z/(exp(z) - 1)", "1/(1 + exp(z))"),
    *_parse_templates(
        "scale", "tanh(z)", "atan(z)", "asin(z)", "tan(z)", "sinh(z)", "cosh(z)", "1/cosh(z)"
    ),
    *_parse_templates(
        "signed_scale", "exp(z)", "exp(z) - 1", "1/(exp(z) - 1)", "log(z)", "log(1 + z)", "acos(z)"
    ),
    *_parse_templates(
        "signed_scale", "1/(1 + z)", "1/(1 + z)**2", "sqrt(1 + z)", "1/sqrt(1 + z)", "z/(1 + z)"
    ),
    *_parse_templates("scale", "z**2/(1 + z**2)"),
    *_parse_templates("peak", "exp(-z**2)", "1/(1 + z**2)", "tanh(z)", "abs(z)"),
    *_parse_templates("sigmoid", "1/(1 + exp(z))"),
)


@dataclass
class EdgeCandidates:
    """Each template, evaluated for one argument at each point of its grid."""

    argument: Form
    templates: list[EdgeTemplate]
    bounds: NDArray[np.int64]
    """The edges of template `t` are those from `bounds[t]` to `bounds[t + 1]`."""
    lengths: Array
    slopes: Array
    shifts: Array
    values: NDArray[np.float32]
    """(edges, rows). An edge that is undefined or too large at some row is 0 at all."""

    def build_term(self, index: int, weight: float) -> Term:
        inner = tuple(Term(t.factors, t.coefficient) for t in self.argument)
        if len(inner) > 1 and not any(term.free for term in self.argument):
            inner = (Term((Factor(terms=self.argument),)),)
        inner = scale_form(inner, float(self.slopes[index]))
        shift = (Term((), float(self.shifts[index])),) if self.shifts[index] else ()
        return (
            self.templates[int(self.bounds.searchsorted(index, "right")) - 1]
            .apply_to(inner + shift)
            .multiply_by((), weight)
        )


def build_edge_candidates(
    argument: Form, z: Array, templates: list[EdgeTemplate], lengths: Array, is_series: bool
) -> EdgeCandidates:
    """Evaluate `templates`, of description `lengths`, on the grids for the argument values `z`."""
    grids = _build_argument_grids(z, is_series)
    slopes, shifts = (np.concatenate([grids[t.grid][k] for t in templates]) for k in (0, 1))
    counts = [len(grids[template.grid][0]) for template in templates]
    bounds, values = np.cumsum([0, *counts]), np.empty((len(slopes), len(z)), np.float32)
    # Only signed scales need float64, for differences such as exp(z) - 1 at small z.
    arguments = {
        name: (np.outer(a, z) + b[:, None]).astype(float if name == "signed_scale" else np.float32)
        for name, (a, b) in grids.items()
    }
    for template, start, stop in zip(templates, bounds, bounds[1:], strict=False):
        values[start:stop] = _evaluate_template(template.expression, arguments[template.grid])
    values[~(np.maximum(values.max(axis=1), -values.min(axis=1)) < _MAX_EDGE_VALUE)] = 0
    return EdgeCandidates(
        argument, templates, bounds, np.repeat(lengths, counts), slopes, shifts, values
    )


def _evaluate_template(node: Expression, z: NDArray[np.floating]) -> Any:
    """Evaluate with NumPy, whose SIMD functions are several times faster than a tape's."""
    match node:
        case Number(value):
            return value
        case Negation(argument):
            return -_evaluate_template(argument, z)
        case Call(function, argument):
            return getattr(np, PRIMITIVES[function].numpy)(_evaluate_template(argument, z))
        case Operation(symbol, left, right):
            return _OPERATORS[symbol](_evaluate_template(left, z), _evaluate_template(right, z))
    return z


def _build_argument_grids(z: Array, is_series: bool) -> dict[str, tuple[Array, Array]]:
    """Return, by grid name, slopes and shifts that map `z` to a template's nonlinear range.

    If `is_series`, as for a time axis, frequencies go up to one cycle in three rows.
    """
    low, *centers, high = np.sort(z)[(len(z) * np.r_[0.02, _CENTERS, 0.98]).astype(int)]
    span, magnitudes = high - low, np.sort(np.abs(z[z != 0]))
    scales = _ARGUMENT_SCALES / magnitudes[-1:].sum()
    # An argument that spans decades may have its knee in any of them.
    while len(scales) < _MAX_SCALE_COUNT and scales[-1] * magnitudes[len(z) // 10 :][:1].sum() < 1:
        scales = np.append(scales, 4 * scales[-1])
    frequencies = (
        np.arange(1, np.clip(len(z) // 3, 2, 64)) * 0.7 / max(span, min(max(-low, high), 2 * span))
    )
    phased_frequencies = (
        np.arange(1, np.clip(len(z), 2, 300) if is_series else np.clip(len(z) // 3, 2, 56))
        * 2.0
        / span
    )
    widths = np.repeat(_WIDTHS / span, len(_CENTERS))
    peak_shifts = -widths * np.tile(centers, len(_WIDTHS))
    phases = np.repeat([np.pi / 4, 3 * np.pi / 4], len(phased_frequencies))
    return {
        "scale": (scales, np.zeros(len(scales))),
        "signed_scale": (np.r_[scales, -scales], np.zeros(2 * len(scales))),
        "frequency": (frequencies, np.zeros(len(frequencies))),
        "frequency_phase": (
            np.tile(phased_frequencies, 2),
            phases - np.tile(phased_frequencies, 2) * (low + high) / 2,
        ),
        "peak": (widths, peak_shifts),
        "sigmoid": (np.r_[widths[::2], -widths[::2]], np.r_[peak_shifts[::2], -peak_shifts[::2]]),
    }
