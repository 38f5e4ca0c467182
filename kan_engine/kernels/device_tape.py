"""An expression tape in batched tensor operations, so that known terms stay on a GPU.

Instructions with the same depth and opcode run as one operation. The number of kernel launches
therefore does not grow with the number of states that have the same form of rate.
"""

import operator
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from kan_engine.kernels.tape import OPCODES, POWER, WHOLE_POWER, Tape
from kan_engine.nn.derivatives import Linearization

_OPERATORS: dict[str, Callable[..., Tensor]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "**": operator.pow,
    "whole power": torch.pow,
    "negate": operator.neg,
}
_FUNCTIONS = {code: _OPERATORS.get(name) or getattr(torch, name) for name, code in OPCODES.items()}


class _Group(NamedTuple):
    function: Callable[..., Tensor]
    operands: Tensor
    """(arity, instructions): rows of the workspace."""

    def apply(self, workspace: Tensor) -> Tensor:
        gathered = workspace.index_select(0, self.operands.flatten())
        return self.function(*gathered.chunk(len(self.operands)))


class DeviceTape:
    """After construction it makes no host read and no host-to-device copy."""

    def __init__(self, tape: Tape, device: torch.device) -> None:
        self._input_count = tape.input_count
        self._numbers = torch.tensor(tape.numbers, device=device)
        self._levels: list[list[_Group]] = []
        rows = {slot: slot for slot in range(tape.slot_count - len(tape.instructions))}
        for level in _group_instructions(tape):
            self._levels.append([])
            for (opcode, exponent), instructions in level.items():
                function = _FUNCTIONS[opcode]
                operands = [[rows[slot] for slot in slots] for slots in instructions.values()]
                rows |= {slot: len(rows) + index for index, slot in enumerate(instructions)}
                self._levels[-1].append(
                    _Group(
                        partial(function, exponent=exponent) if exponent else function,
                        torch.tensor(operands, device=device).T.contiguous(),
                    )
                )
        self._outputs = torch.tensor([rows[slot] for slot in tape.output_slots], device=device)

    def evaluate(self, x: Tensor, constants: Tensor) -> Tensor:
        """Map (rows, inputs) to (rows, outputs). Autograd passes through."""
        return self._run_instructions(_stack_leaves(x, constants)).T

    def linearize(self, x: Tensor, constants: Tensor) -> Linearization:
        """Compute all derivatives in one backward pass, with one copy of the rows per output."""
        output_count = len(self._outputs)
        leaves = _stack_leaves(x, constants).detach().repeat(1, output_count).requires_grad_()
        with torch.enable_grad():
            values = self._run_instructions(leaves).unflatten(1, (output_count, len(x))).diagonal()
            (gradient,) = torch.autograd.grad(values.sum(), leaves)
        derivatives = gradient.unflatten(1, (output_count, len(x)))
        input_jacobian, constant_jacobian = derivatives.tensor_split([self._input_count])
        return Linearization(values.detach(), constant_jacobian, input_jacobian)

    def _run_instructions(self, leaves: Tensor) -> Tensor:
        """Map (inputs + constants, rows) to (outputs, rows)."""
        numbers = self._numbers.to(leaves.dtype)[:, None].expand(-1, leaves.shape[1])
        workspace = torch.cat([leaves, numbers])
        for level in self._levels:
            results = [group.apply(workspace) for group in level]
            workspace = torch.cat([workspace, *results])
        return workspace.index_select(0, self._outputs)


def _stack_leaves(x: Tensor, constants: Tensor) -> Tensor:
    return torch.cat([x.T, constants[:, None].expand(-1, len(x))])


def _group_instructions(tape: Tape) -> list[dict[tuple[int, int], dict[int, list[int]]]]:
    """Return for each depth: (opcode, integer exponent or 0) -> result slot -> operand slots."""
    depths = [0] * (tape.slot_count - len(tape.instructions))
    levels: list[dict[tuple[int, int], dict[int, list[int]]]] = []
    for opcode, first, second in tape.instructions.tolist():
        operands = [first, second] if opcode <= POWER else [first]
        depth = max(depths[slot] for slot in operands)
        if depth == len(levels):
            levels.append(defaultdict(dict))
        levels[depth][opcode, second if opcode == WHOLE_POWER else 0][len(depths)] = operands
        depths.append(depth + 1)
    return levels
