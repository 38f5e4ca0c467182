"""Triton kernels. Each mirrors a PyTorch definition, and serves any shape from one compilation."""

import inspect
from collections.abc import Callable
from typing import Any

import triton


def compile_kernel(function: Callable[..., None]) -> Any:
    """Decorate a kernel so that only dtypes and `tl.constexpr` arguments select its machine code.

    By default Triton also specialises on sizes and alignments, and a search would keep compiling.
    """
    parameters = inspect.signature(function).parameters.values()
    runtime_names = [each.name for each in parameters if not each.name.isupper()]
    return triton.jit(
        function, do_not_specialize=runtime_names, do_not_specialize_on_alignment=runtime_names
    )
