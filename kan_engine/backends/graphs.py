"""CUDA graphs: a step's kernels are recorded once, and then replayed with one launch."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch


class _CaptureContext(NamedTuple):
    stream: torch.cuda.Stream
    pool: Any
    """All graphs share one memory pool, so a search over many shapes reuses their temporaries."""
    anchor: torch.cuda.CUDAGraph
    """PyTorch releases a pool with its last graph, and then refuses the pool's handle."""


def capture_graph(step: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """Call `step` once, and return a function that repeats it.

    `step` must write its results to tensors that exist before the call, and the caller must keep
    those alive. It must not read from the device or copy to it. On a CPU it is returned as it is.
    """
    if device.type != "cuda":
        step()
        return step
    return _capture_on_cuda(step, device)


def _capture_on_cuda(step: Callable[[], None], device: torch.device) -> Callable[[], None]:
    context, caller_stream = _create_context(device), torch.cuda.current_stream(device)
    context.stream.wait_stream(caller_stream)
    with torch.cuda.stream(context.stream):
        step()  # Loads the kernels and the libraries' workspaces, which a capture cannot do.
        graph = _record_graph(step, context.pool)
    caller_stream.wait_stream(context.stream)
    return graph.replay


@cache
def _create_context(device: torch.device) -> _CaptureContext:
    stream, pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
    with torch.cuda.stream(stream):
        anchor = _record_graph(lambda: torch.zeros(1, device=device), pool)
    return _CaptureContext(stream, pool, anchor)


def _record_graph(step: Callable[[], object], pool: Any) -> torch.cuda.CUDAGraph:
    # `torch.cuda.graph` would also empty the allocator's cache, which costs more than the capture.
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool=pool, capture_error_mode="relaxed")
    try:
        step()
    finally:
        graph.capture_end()
    return graph
