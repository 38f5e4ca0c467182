"""Count what an optimiser step asks of a device. It needs Triton's interpreter, and no GPU."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.steps import Case
from kan_engine.backends import BACKENDS, create_cuda_backend
from kan_engine.backends.pytorch import TorchBackend
from kan_engine.optim import graphed_adam, lm_program
from kan_engine.optim.batched_lm import BatchedLevenbergMarquardt
from kan_engine.optim.loop import train

STEP_COUNT = 16
HOST_READS = {"item", "tolist", "__bool__", "__float__", "__int__"}
CASES = (
    ("Adam, three B-spline layers", Case((4, 4, 4, 1), 16, "bspline", 5), torch.float32),
    ("Adam, three RBF layers", Case((4, 4, 4, 1), 16, "rbf", 5), torch.float32),
    ("LM, two RBF layers", Case((2, 2, 1), 60, "rbf", 5), torch.float64),
)
"""The counts depend on the layers' kinds and not on their sizes."""


class _Tally:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.scope = "host"

    @contextmanager
    def enter_scope(self, scope: str) -> Iterator[None]:
        outer, self.scope = self.scope, scope
        yield
        self.scope = outer

    def count_operation(self) -> None:
        self.counts["kernels"] += self.scope != "interpreter"
        self.counts["launches"] += self.scope == "host"

    def capture_graph(self, step: Callable[[], None], device: torch.device) -> Callable[[], None]:
        def replay() -> None:
            self.counts["launches"] += 1
            with self.enter_scope("graph"):
                step()

        replay()
        return replay


class _CountOperations(TorchDispatchMode):
    """Views and allocations start no kernel, so they do not count."""

    def __init__(self, tally: _Tally) -> None:
        super().__init__()
        self.tally = tally

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view and not any(word in func.__name__ for word in ("empty", "view")):
            self.tally.count_operation()
        return func(*args, **kwargs or {})


class _CountReads(TorchFunctionMode):
    def __init__(self, tally: _Tally) -> None:
        self.tally = tally

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_read = getattr(func, "__name__", "") in HOST_READS
        self.tally.counts["host reads"] += is_read and self.tally.scope != "interpreter"
        return func(*args, **kwargs or {})


def print_operation_counts() -> None:
    print(f"Per step, over a stage of {STEP_COUNT} steps with its set-up:")
    for title, case, dtype in CASES:
        for name, backend in (("definition", TorchBackend), ("tuned", create_cuda_backend)):
            with patch.dict(BACKENDS, cpu=backend):
                counts = _count_per_step(case, dtype)
            listed = ", ".join(f"{count:.1f} {kind}" for kind, count in counts.items())
            print(f"  {title}, {name}: {listed}")


def _count_per_step(case: Case, dtype: torch.dtype) -> dict[str, float]:
    from triton.runtime.interpreter import GridExecutor

    tally, objective, interpret = _Tally(), case.build_objective(dtype=dtype), GridExecutor.__call__
    is_adam = dtype == torch.float32
    optimizer = graphed_adam.GraphedAdam() if is_adam else BatchedLevenbergMarquardt()

    def launch_kernel(*args: Any, **kwargs: Any) -> None:
        tally.count_operation()
        with tally.enter_scope("interpreter"):
            interpret(*args, **kwargs)

    with ExitStack() as stack:
        stack.enter_context(patch.object(GridExecutor, "__call__", launch_kernel))
        for module in (graphed_adam, lm_program):
            stack.enter_context(patch.object(module, "capture_graph", tally.capture_graph))
        stack.enter_context(_CountOperations(tally))
        stack.enter_context(_CountReads(tally))
        result = train(objective, objective.function.weights, optimizer, steps=STEP_COUNT)
    return {kind: count / result.step_count for kind, count in sorted(tally.counts.items())}
