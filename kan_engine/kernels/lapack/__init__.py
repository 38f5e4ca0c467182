"""SciPy's Cholesky routines, called through ctypes so that they release the GIL.

On one thread they are about twice as fast as PyTorch's for a few hundred equations.
"""

import ctypes
from collections.abc import Callable
from functools import cache

from numba.extending import get_cython_function_address

from kan_engine.arrays import Array

_INT_POINTER = ctypes.POINTER(ctypes.c_int)
_PROTOTYPE = ctypes.CFUNCTYPE(
    None, ctypes.c_char_p, _INT_POINTER, ctypes.c_void_p, _INT_POINTER, _INT_POINTER
)
_PREFIXES = {"float32": "s", "float64": "d"}


def call_in_place(routine: str, matrix: Array) -> bool:
    """Apply `potrf` or `potri` to the lower triangle of `matrix`. Return whether it succeeded."""
    if matrix.shape != (len(matrix),) * 2 or not matrix.flags.f_contiguous:
        raise ValueError(
            f"matrix must be square and in Fortran order, got shape {matrix.shape} and strides "
            f"{matrix.strides}."
        )
    size, stride, status = map(ctypes.c_int, (len(matrix), max(len(matrix), 1), 0))
    _load_routine(_PREFIXES[matrix.dtype.name] + routine)(
        b"L", size, matrix.ctypes.data, stride, status
    )
    return status.value == 0


@cache
def _load_routine(name: str) -> Callable[..., None]:
    return _PROTOTYPE(get_cython_function_address("scipy.linalg.cython_lapack", name))
