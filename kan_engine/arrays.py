"""Array type aliases, and the conversion from tensors."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

type IndexArray = NDArray[np.intp]
type FloatArray = NDArray[np.float64]
type Array = NDArray[Any]


def as_array(tensor: Tensor) -> Array:
    """Convert to contiguous float64, the only layout for which the kernels are compiled."""
    return np.ascontiguousarray(tensor.numpy(force=True), dtype=np.float64)


def allocate_aligned(*shape: int) -> Array:
    """Return float64 zeros that start on a cache line, where SIMD loads are fastest."""
    size = int(np.prod(shape))
    buffer = np.zeros(size + 8)
    start = -buffer.ctypes.data % 64 // buffer.itemsize
    return buffer[start : start + size].reshape(shape)
