"""Expressions as a flat instruction list, run by Numba kernels over blocks of rows.

A workspace is (slots, rows). Its slots hold the inputs, the constants, the fixed numbers, then one
result per instruction. Other kernels fill the inputs, call `load_constants`, `forward` and
`backward`, and read results and derivatives in place.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kan_engine.arrays import Array
from kan_engine.kernels import jit
from kan_engine.spec.expression import (
    PRIMITIVES,
    Call,
    Constant,
    Expression,
    Negation,
    Number,
    Operation,
    Variable,
    collect_constants,
    iter_nodes,
)

BLOCK_ROWS = 256

_OPCODES = ("+", "-", "*", "/", "**", "whole power", "negate", *PRIMITIVES)
OPCODES = {name: code for code, name in enumerate(_OPCODES)}
ADD, SUBTRACT, MULTIPLY, DIVIDE, POWER, WHOLE_POWER, NEGATE = range(7)
EXP, LOG, SQRT, SIN, COS, TAN, ASIN, ACOS, ATAN = range(7, 16)
SINH, COSH, TANH, ASINH, ACOSH, ATANH, ABS, SIGN = range(16, 24)
MAX_WHOLE_POWER = 16

jit_strict = jit(fastmath=False)
"""Disables fused multiply-add, so that a formula rounds exactly as its text does."""


class Tape(NamedTuple):
    """Expressions that share inputs and constants. It can be passed to a Numba function."""

    instructions: NDArray[np.int64]
    """(instructions, 3): opcode, first slot, and second slot or integer exponent."""
    numbers: Array
    output_slots: NDArray[np.int64]
    """The slot of each expression."""
    input_count: int
    constant_count: int
    slot_count: int


def compile_tape(expressions: Sequence[Expression], variables: Sequence[str]) -> Tape:
    """Inputs are ordered as in `variables`, and constants as in `collect_constants`."""
    constants = collect_constants(expressions)
    nodes = (node for expression in expressions for node in iter_nodes(expression))
    numbers = list(dict.fromkeys(node.value for node in nodes if isinstance(node, Number)))
    leaves = [*map(Variable, variables), *constants, *numbers]
    slots: dict[object, int] = {leaf: slot for slot, leaf in enumerate(leaves)}

    def emit_instruction(opcode: int, first: int, second: int = 0) -> int:
        return slots.setdefault((opcode, first, second), len(slots))

    def compile_node(node: Expression) -> int:
        match node:
            case Constant(key, _) | Number(key):
                return slots[key]
            case Negation(argument):
                return emit_instruction(NEGATE, compile_node(argument))
            case Call(function, argument):
                return emit_instruction(OPCODES[function], compile_node(argument))
            case Operation("**", base, Number(power)) if is_whole_power(power):
                return emit_instruction(WHOLE_POWER, compile_node(base), int(power))
            case Operation(operator, left, right):
                return emit_instruction(OPCODES[operator], compile_node(left), compile_node(right))
        return slots[node]

    outputs = np.array([compile_node(expression) for expression in expressions], dtype=np.int64)
    code = np.array(list(slots)[len(leaves) :], dtype=np.int64).reshape(-1, 3)
    return Tape(code, np.array(numbers, float), outputs, len(variables), len(constants), len(slots))


def is_whole_power(power: float) -> bool:
    return 1 <= abs(power) <= MAX_WHOLE_POWER and power == int(power)


@jit_strict
def load_constants(tape: Tape, constants: Array, values: Array) -> None:
    """Broadcast constants and fixed numbers to their slots, which `forward` does not overwrite."""
    for index in range(tape.constant_count):
        values[tape.input_count + index] = constants[index]
    for index in range(len(tape.numbers)):
        values[tape.input_count + tape.constant_count + index] = tape.numbers[index]


@jit_strict
def forward(tape: Tape, values: Array, row_count: int) -> None:
    """Run the tape on `row_count` rows. Expression `k` is in `values[tape.output_slots[k]]`."""
    first_result_slot = tape.slot_count - len(tape.instructions)
    for step in range(len(tape.instructions)):
        opcode = tape.instructions[step, 0]
        a = tape.instructions[step, 1]
        b = tape.instructions[step, 2]
        out = first_result_slot + step
        if opcode == ADD:
            for r in range(row_count):
                values[out, r] = values[a, r] + values[b, r]
        elif opcode == SUBTRACT:
            for r in range(row_count):
                values[out, r] = values[a, r] - values[b, r]
        elif opcode == MULTIPLY:
            for r in range(row_count):
                values[out, r] = values[a, r] * values[b, r]
        elif opcode == DIVIDE:
            for r in range(row_count):
                values[out, r] = values[a, r] / values[b, r]
        elif opcode == POWER:
            for r in range(row_count):
                values[out, r] = values[a, r] ** values[b, r]
        elif opcode == WHOLE_POWER:
            for r in range(row_count):
                values[out, r] = values[a, r]
            for _ in range(abs(b) - 1):
                for r in range(row_count):
                    values[out, r] *= values[a, r]
            if b < 0:
                for r in range(row_count):
                    values[out, r] = 1.0 / values[out, r]
        else:
            for r in range(row_count):
                values[out, r] = _evaluate_unary(opcode, values[a, r])


@jit_strict
def backward(tape: Tape, values: Array, output: int, adjoints: Array, row_count: int) -> None:
    """After `forward`, fill the workspace `adjoints` for expression `output` (reverse mode).

    `adjoints[i]` is the derivative with respect to input `i`, and `adjoints[tape.input_count + j]`
    that with respect to constant `j`.
    """
    first_result_slot = tape.slot_count - len(tape.instructions)
    # Instructions of other expressions are skipped: their values may not be finite.
    is_reachable = np.zeros(tape.slot_count, np.bool_)
    is_reachable[tape.output_slots[output]] = True
    for slot in range(tape.slot_count):
        for r in range(row_count):
            adjoints[slot, r] = 1.0 if is_reachable[slot] else 0.0
    for step in range(len(tape.instructions) - 1, -1, -1):
        opcode = tape.instructions[step, 0]
        a = tape.instructions[step, 1]
        b = tape.instructions[step, 2]
        out = first_result_slot + step
        if not is_reachable[out]:
            continue
        is_reachable[a] = True
        if opcode <= POWER:
            is_reachable[b] = True
        if opcode in (ADD, SUBTRACT):
            sign = 1.0 if opcode == ADD else -1.0
            for r in range(row_count):
                adjoints[a, r] += adjoints[out, r]
                adjoints[b, r] += sign * adjoints[out, r]
        elif opcode == MULTIPLY:
            for r in range(row_count):
                adjoints[a, r] += adjoints[out, r] * values[b, r]
                adjoints[b, r] += adjoints[out, r] * values[a, r]
        elif opcode == DIVIDE:
            for r in range(row_count):
                quotient = adjoints[out, r] / values[b, r]
                adjoints[a, r] += quotient
                adjoints[b, r] -= quotient * values[out, r]
        elif opcode == POWER:
            for r in range(row_count):
                x, power, y = values[a, r], values[b, r], values[out, r]
                adjoints[a, r] += adjoints[out, r] * power * (y / x if x != 0 else x ** (power - 1))
                adjoints[b, r] += adjoints[out, r] * y * np.log(x) if x != 0 else 0.0
        elif opcode == WHOLE_POWER:
            for r in range(row_count):
                x = values[a, r]
                adjoints[a, r] += adjoints[out, r] * b * (values[out, r] / x if x != 0 else b == 1)
        else:
            for r in range(row_count):
                adjoints[a, r] += adjoints[out, r] * _differentiate_unary(
                    opcode, values[a, r], values[out, r]
                )


@jit_strict
def _evaluate_unary(opcode: int, x: float) -> float:
    if opcode == NEGATE:
        return -x
    if opcode == EXP:
        return np.exp(x)
    if opcode == LOG:
        return np.log(x)
    if opcode == SQRT:
        return np.sqrt(x)
    if opcode == SIN:
        return np.sin(x)
    if opcode == COS:
        return np.cos(x)
    if opcode == TAN:
        return np.tan(x)
    if opcode == ASIN:
        return np.arcsin(x)
    if opcode == ACOS:
        return np.arccos(x)
    if opcode == ATAN:
        return np.arctan(x)
    if opcode == SINH:
        return np.sinh(x)
    if opcode == COSH:
        return np.cosh(x)
    if opcode == TANH:
        return np.tanh(x)
    if opcode == ASINH:
        return np.arcsinh(x)
    if opcode == ACOSH:
        return np.arccosh(x)
    if opcode == ATANH:
        return np.arctanh(x)
    if opcode == ABS:
        return abs(x)
    return np.sign(x)


@jit_strict
def _differentiate_unary(opcode: int, x: float, y: float) -> float:
    if opcode == NEGATE:
        return -1.0
    if opcode == EXP:
        return y
    if opcode == LOG:
        return 1 / x
    if opcode == SQRT:
        return 0.5 / y
    if opcode == SIN:
        return np.cos(x)
    if opcode == COS:
        return -np.sin(x)
    if opcode == TAN:
        return 1 + y * y
    if opcode == ASIN:
        return 1 / np.sqrt(1 - x * x)
    if opcode == ACOS:
        return -1 / np.sqrt(1 - x * x)
    if opcode == ATAN:
        return 1 / (1 + x * x)
    if opcode == SINH:
        return np.cosh(x)
    if opcode == COSH:
        return np.sinh(x)
    if opcode == TANH:
        return 1 - y * y
    if opcode == ASINH:
        return 1 / np.sqrt(x * x + 1)
    if opcode == ACOSH:
        return 1 / np.sqrt(x * x - 1)
    if opcode == ATANH:
        return 1 / (1 - x * x)
    if opcode == ABS:
        return np.sign(x)
    return 0.0


@jit_strict
def run_blocks(
    tape: Tape, constants: Array, inputs: Array, outputs: Array, derivatives: Array
) -> None:
    """Fill `outputs`, and `derivatives` (expressions, inputs + constants, rows) if not empty."""
    total_rows = inputs.shape[1]
    values = np.empty((tape.slot_count, min(BLOCK_ROWS, total_rows)))
    adjoints = np.empty_like(values)
    load_constants(tape, constants, values)
    for start in range(0, total_rows, BLOCK_ROWS):
        row_count = min(BLOCK_ROWS, total_rows - start)
        for slot in range(tape.input_count):
            for r in range(row_count):
                values[slot, r] = inputs[slot, start + r]
        forward(tape, values, row_count)
        for output in range(len(tape.output_slots)):
            for r in range(row_count):
                outputs[output, start + r] = values[tape.output_slots[output], r]
            if derivatives.size:
                backward(tape, values, output, adjoints, row_count)
                for slot in range(tape.input_count + tape.constant_count):
                    for r in range(row_count):
                        derivatives[output, slot, start + r] = adjoints[slot, r]


def run_tape(tape: Tape, constants: Array, inputs: Array) -> Array:
    """Map (inputs, rows) to (expressions, rows). Outside a function's domain the value is NaN."""
    return _run_checked(tape, constants, inputs, derivative_count=0)[0]


def differentiate_tape(tape: Tape, constants: Array, inputs: Array) -> tuple[Array, Array, Array]:
    """Values, then derivatives: (expressions, inputs, rows) and (expressions, constants, rows)."""
    outputs, derivatives = _run_checked(
        tape, constants, inputs, tape.input_count + tape.constant_count
    )
    return outputs, derivatives[:, : tape.input_count], derivatives[:, tape.input_count :]


def _run_checked(
    tape: Tape, constants: Array, inputs: Array, derivative_count: int
) -> tuple[Array, Array]:
    if inputs.ndim != 2 or (len(inputs), len(constants)) != (tape.input_count, tape.constant_count):
        raise ValueError(
            f"The tape takes {tape.input_count} inputs and {tape.constant_count} constants, "
            f"but got shapes {inputs.shape} and {constants.shape}."
        )
    outputs = np.empty((len(tape.output_slots), inputs.shape[1]))
    derivatives = np.empty((len(tape.output_slots), derivative_count, inputs.shape[1]))
    # One memory layout, so that the kernel is compiled once.
    constants, inputs = (np.require(array, float, ["C", "W"]) for array in (constants, inputs))
    run_blocks(tape, constants, inputs, outputs, derivatives)
    return outputs, derivatives
