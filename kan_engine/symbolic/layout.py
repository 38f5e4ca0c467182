"""A form compiled to a parameter vector and a tape that evaluates it."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from kan_engine.arrays import Array
from kan_engine.kernels import tape as ops
from kan_engine.kernels.tape import Tape
from kan_engine.symbolic.forms import Factor, Form, Path, Product, Term

_RESULT_BASE = 1 << 40
"""Provisional slot offset of results, until the number of constants before them is known."""
_NO_NUMBERS = np.empty(0)


class CompiledForm:
    """A form's coefficients and exponents as a vector, and the tape slot of each sum and term.

    The tape's inputs are the columns divided by their scales, then the logarithms of those.
    Coefficients in `values` apply to the scaled inputs, so an exponent does not change a term's
    magnitude.
    """

    def __init__(self, form: Form, input_count: int) -> None:
        self.form = form
        self.owners: list[Term | Factor] = []
        self.coefficient_indices: dict[Path, int] = {}
        """The index in `values` of each term's coefficient."""
        self._input_count = input_count
        self._values: list[float] = []
        self._instructions: list[int] = []
        self._slots: dict[Path, int] = {}
        self._compile_sum(form, ())
        self._first_result = 2 * input_count + len(self._values)
        instructions = np.array(self._instructions, dtype=np.int64).reshape(-1, 3)
        instructions[instructions >= _RESULT_BASE] += self._first_result - _RESULT_BASE
        self.values = np.array(self._values)
        self.free_mask = np.array([owner.free for owner in self.owners], dtype=bool)
        slot_count, output = self._first_result + len(instructions), np.array([self.get_slot(())])
        self.tape = Tape(
            instructions, _NO_NUMBERS, output, 2 * input_count, len(self.values), slot_count
        )

    @property
    def structure_key(self) -> bytes:
        """A key that is equal for forms that differ only in their free parameters."""
        return (
            self.tape.instructions.tobytes()
            + np.where(self.free_mask, np.inf, self.values).tobytes()
        )

    def get_slot(self, path: Path) -> int:
        """Return the tape slot of the sum or term at `path`."""
        slot = self._slots[path]
        return slot + self._first_result - _RESULT_BASE if slot >= _RESULT_BASE else slot

    def rebuild_form(self, values: Array, free: NDArray[np.bool_] | None = None) -> Form:
        """Return the form with the parameters `values`, and optionally another free mask."""
        free_mask = self.free_mask if free is None else free
        return _fill_values(self.form, zip(values.tolist(), free_mask.tolist(), strict=True))

    def _add_constant(self, owner: Term | Factor, value: float) -> int:
        self.owners.append(owner)
        self._values.append(value)
        return 2 * self._input_count + len(self._values) - 1

    def _emit_instruction(self, opcode: int, first: int, second: int = 0) -> int:
        self._instructions += opcode, first, second
        return _RESULT_BASE + len(self._instructions) // 3 - 1

    def _compile_sum(self, terms: Form, path: Path) -> int:
        total = -1
        for index, term in enumerate(terms):
            slot = self._slots[*path, index] = self._compile_term(term, (*path, index))
            total = self._emit_instruction(ops.ADD, total, slot) if index else slot
        self._slots[path] = total
        return total

    def _compile_term(self, term: Term, path: Path) -> int:
        self.coefficient_indices[path] = len(self._values)
        product = self._add_constant(term, term.coefficient * compute_magnitude(term.factors))
        exponent = -1
        for index, factor in enumerate(term.factors):
            power = self._add_constant(factor, factor.power)
            if factor.input.is_positive and (
                factor.free or not ops.is_whole_power(2 * factor.power)
            ):
                # One exponential for the whole term is much faster than a power for each input.
                part = self._emit_instruction(
                    ops.MULTIPLY, power, self._input_count + factor.input.column_index
                )
                exponent = part if exponent < 0 else self._emit_instruction(ops.ADD, exponent, part)
            else:
                power_result = self._compile_power(factor, power, (*path, index))
                product = self._emit_instruction(ops.MULTIPLY, product, power_result)
        if exponent < 0:
            return product
        return self._emit_instruction(
            ops.MULTIPLY, product, self._emit_instruction(ops.EXP, exponent)
        )

    def _compile_power(self, factor: Factor, power_slot: int, path: Path) -> int:
        base = self._compile_sum(factor.terms, path) if factor.terms else factor.input.column_index
        if factor.function:
            base = self._emit_instruction(ops.OPCODES[factor.function], base)
        power = factor.power
        if factor.free or not ops.is_whole_power(2 * power):
            return self._emit_instruction(ops.POWER, base, power_slot)
        if power != int(power):
            base, power = self._emit_instruction(ops.SQRT, base), 2 * power
        return base if power == 1 else self._emit_instruction(ops.WHOLE_POWER, base, int(power))


def compute_magnitude(factors: Product) -> float:
    """Return the product of the inputs' scales, each raised to its exponent."""
    return math.prod([factor.input.scale**factor.power for factor in factors])


def make_unit_term(factors: Product) -> Term:
    """Return the product with the coefficient that makes its typical magnitude 1."""
    return Term(factors, 1 / compute_magnitude(factors))


def _fill_values(terms: Form, numbers: Iterator[tuple[float, bool]]) -> Form:
    filled = []
    for term in terms:
        value, free = next(numbers)
        factors = []
        for factor in term.factors:
            power, is_power_free = next(numbers)
            inner = factor.terms and _fill_values(factor.terms, numbers)
            factors.append(Factor(factor.function, inner, factor.input, power, is_power_free))
        is_unchanged = (
            not free
            and not term.free
            and value == term.coefficient * compute_magnitude(term.factors)
        )
        coefficient = (
            term.coefficient if is_unchanged else value / compute_magnitude(tuple(factors))
        )
        filled.append(Term(tuple(factors), coefficient, free))
    return tuple(filled)
