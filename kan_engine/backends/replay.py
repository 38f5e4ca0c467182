"""Replaying a function of tensors as a CUDA graph."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from kan_engine.backends.graphs import capture_graph

EAGER_CALL_COUNT = 2
"""Capture costs about as much as this many eager calls, so rarely used functions skip it."""


class GraphedFunction:
    """Wraps a function that makes no host read and no host-to-device copy.

    Every call must pass tensors of the same shapes. The results are the caller's to keep. On a
    CPU it only calls the function.
    """

    def __init__(self, function: Callable[..., Sequence[Tensor]]) -> None:
        self._function = function
        self._call_count = 0
        self._inputs: list[Tensor] = []
        self._outputs: list[Tensor] = []
        self._replay: Callable[[], None] | None = None

    @torch.no_grad()
    def __call__(self, *arguments: Tensor) -> Sequence[Tensor]:
        self._call_count += 1
        if arguments[0].is_cpu or self._call_count <= EAGER_CALL_COUNT:
            return self._function(*arguments)
        if self._replay is None:
            self._replay = self._capture(arguments)
        for buffer, argument in zip(self._inputs, arguments, strict=True):
            buffer.copy_(argument)
        self._replay()
        return [output.clone() for output in self._outputs]

    def _capture(self, arguments: Sequence[Tensor]) -> Callable[[], None]:
        self._inputs = [argument.clone() for argument in arguments]
        # Without a reference cycle through `self`, the graph's memory is freed with this object.
        function, inputs, outputs = self._function, self._inputs, self._outputs

        def run_function() -> None:
            outputs[:] = function(*inputs)

        return capture_graph(run_function, arguments[0].device)
