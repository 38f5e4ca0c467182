"""A regression problem: fit a form to its data, score it, and linearize it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from kan_engine.arrays import Array
from kan_engine.kernels import tape as ops
from kan_engine.stats.covariance import compute_covariance
from kan_engine.symbolic.config import DEFAULT_SEARCH_CONFIG, SearchConfig
from kan_engine.symbolic.description_length import DescriptionLength
from kan_engine.symbolic.forms import Form, Input, Path, Term, normalize_form
from kan_engine.symbolic.layout import CompiledForm
from kan_engine.symbolic.least_squares import (
    NO_OPERATOR,
    Observations,
    minimize_sse,
)

RELATIVE_ERROR_FLOOR = 1e-12
"""Relative errors below this are floating-point rounding."""
UNDEFINED_ERRORS = (ArithmeticError, ValueError)
"""The exceptions that a form raises if it divides by zero or overflows."""


class Candidate(NamedTuple):
    """A fitted form."""

    form: Form
    log_rmse: float
    """The logarithm of the weighted RMSE, relative to the weighted target's RMS."""
    length: float

    def compute_score(self, sample_size: float) -> float:
        """Return the description length in nats of the form and `sample_size` residuals."""
        return sample_size * self.log_rmse + self.length


def describe_inputs(columns: Array, origins: Sequence[float] | None = None) -> tuple[Input, ...]:
    """Return an `Input` for each row of `columns`, a finite array of shape (inputs, rows)."""
    inputs = []
    for index, column in enumerate(columns):
        origin = origins[index] if origins else 0.0
        magnitudes = np.abs(column[column != origin] - origin)
        scale = float(np.median(magnitudes)) if len(magnitudes) else 1.0
        inputs.append(Input(index, scale, bool(column.min() > origin), origin))
    return tuple(inputs)


class RegressionProblem:
    """Input columns of shape (inputs, rows), and observations of one function of them.

    `target` holds the function's values, or `values @ operator`. A fit whose weighted RMSE is below
    `error_floor` is exact.
    """

    def __init__(
        self,
        inputs: Sequence[Input],
        columns: Array,
        target: Array,
        description_length: DescriptionLength,
        *,
        weights: Array | None = None,
        operator: Array = NO_OPERATOR,
        error_floor: float = 0.0,
        config: SearchConfig = DEFAULT_SEARCH_CONFIG,
    ) -> None:
        columns = columns - np.array([[column.origin] for column in inputs])
        self.inputs, self.columns, self.target = tuple(inputs), columns, target
        self.description_length, self.config = description_length, config
        self.residual_count = len(target)
        weights = np.ones(columns.shape[1]) if weights is None else weights
        weighted = target if operator.size else target * weights
        peak = float(np.abs(weighted).max()) or 1.0
        target_rms = peak * float(np.sqrt(np.mean((weighted / peak) ** 2))) or 1.0
        self.error_floor = max(error_floor / target_rms, RELATIVE_ERROR_FLOOR)
        relative = columns / np.array([[column.scale] for column in inputs])
        tape_inputs = np.vstack([relative, np.log(np.where(relative > 0, relative, 1.0))])
        if operator.size:
            operator = operator / target_rms
        else:
            weights = weights / target_rms
        arrays = (tape_inputs, weighted / target_rms, weights, operator)
        self.observations = Observations(
            *(np.require(array, float, ["C", "W"]) for array in arrays)
        )

    @property
    def is_pointwise(self) -> bool:
        return not self.observations.operator.size

    def avoids_zero(self, column: Input) -> bool:
        """Return whether the input keeps its sign, or has a gap around zero, so it may divide."""
        values = self.columns[column.column_index]
        has_gap = np.abs(values).min() > self.config.min_zero_gap * column.scale
        return bool((has_gap and self.is_pointwise) or column.is_positive or values.max() < 0)

    def is_exact(self, candidate: Candidate) -> bool:
        return candidate.log_rmse < math.log(3 * self.error_floor)

    def compile_form(self, form: Form) -> CompiledForm:
        return CompiledForm(form, len(self.inputs))

    def evaluate_form(self, form: Form) -> Array:
        """Return the form's value at each row."""
        compiled = self.compile_form(form)
        return ops.run_tape(compiled.tape, compiled.values, self.observations.inputs)[0]

    def fit_form(self, form: Form, max_steps: int = 30) -> Candidate | None:
        """Fit the form's free parameters. Return None if it is undefined at some row."""
        try:
            return self.fit_compiled_form(self.compile_form(form), max_steps) if form else None
        except UNDEFINED_ERRORS:
            return None

    def fit_compiled_form(self, compiled: CompiledForm, max_steps: int = 30) -> Candidate | None:
        free, values = np.flatnonzero(compiled.free_mask), compiled.values.copy()
        if len(free) > max(self.residual_count // 2, 1):
            return None
        root_indices = (
            compiled.coefficient_indices[t,] for t, term in enumerate(compiled.form) if term.free
        )
        linear = np.fromiter(root_indices, np.int64)
        sse = minimize_sse(
            compiled.tape,
            values,
            free,
            linear,
            self.observations,
            max_steps,
            0.02 / self.residual_count,
        )
        if not sse < math.inf:
            return None
        form = normalize_form(compiled.rebuild_form(values)) or (Term((), 0.0, free=False),)
        log_rmse = 0.5 * math.log(max(sse / self.residual_count, self.error_floor**2))
        return Candidate(form, log_rmse, self.description_length.measure_formula(form))

    def linearize(self, form: Form) -> "FormLinearization":
        compiled = self.compile_form(form)
        tape, row_count = compiled.tape, self.columns.shape[1]
        values, derivatives = np.empty((2, tape.slot_count, row_count))
        values[: tape.input_count] = self.observations.inputs
        ops.load_constants(tape, compiled.values, values)
        ops.forward(tape, values, row_count)
        ops.backward(tape, values, 0, derivatives, row_count)
        derivatives[~np.isfinite(derivatives)] = 0
        return FormLinearization(self, compiled, values, derivatives)


@dataclass
class FormLinearization:
    """A form's intermediate values, and its derivatives with respect to each of them."""

    problem: RegressionProblem
    compiled: CompiledForm
    _values: Array
    _derivatives: Array

    def get_value(self, path: Path) -> Array:
        """Return the value at each row of the sum or term at `path`."""
        return self._values[self.compiled.get_slot(path)]

    def get_derivative(self, path: Path) -> Array:
        """Return the form's derivative at each row by the sum or term at `path`."""
        return self._derivatives[self.compiled.get_slot(path)]

    @cached_property
    def free_indices(self) -> list[int]:
        return np.flatnonzero(self.compiled.free_mask).tolist()

    @cached_property
    def residual(self) -> Array:
        return self.problem.observations.target - self.problem.observations.apply_operator(
            self.get_value(())
        )

    @cached_property
    def jacobian(self) -> Array:
        """(free parameters, residuals)"""
        return self.problem.observations.apply_operator(
            self._derivatives[self.compiled.tape.input_count :][self.free_indices]
        )

    @cached_property
    def covariance(self) -> Array:
        degrees_of_freedom = max(self.problem.residual_count - len(self.free_indices), 1)
        variance = max(
            float(self.residual @ self.residual) / degrees_of_freedom, self.problem.error_floor**2
        )
        return compute_covariance(self.jacobian, variance)

    @property
    def has_pole(self) -> bool:
        """Whether a denominator changes sign between rows."""
        instructions = self.compiled.tape.instructions
        denominators = self._values[
            instructions[(instructions[:, 0] == ops.WHOLE_POWER) & (instructions[:, 2] < 0), 1]
        ]
        denominators = np.vstack(
            [denominators, np.cos(self._values[instructions[instructions[:, 0] == ops.TAN, 1]])]
        )
        return bool(np.any((denominators.min(axis=1) < 0) & (denominators.max(axis=1) > 0)))
