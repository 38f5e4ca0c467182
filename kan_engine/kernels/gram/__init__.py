"""The float64 Gram matrix J J' with AVX-512.

OpenBLAS runs its AVX2 kernels on processors that it does not recognise, at under half this speed.
"""

from functools import cache

import numpy as np
from llvmlite import binding

from kan_engine.arrays import Array, allocate_aligned
from kan_engine.kernels import jit_no_alloc
from kan_engine.kernels.lanes import load, splat_at, store, zeros

PANEL_ROWS = 32
"""A tile of the result is this by 4, which is 16 of the 32 vector registers."""
CHUNK_COLUMNS = 128
"""A panel of this length stays in the L1 cache."""


@cache
def has_gram_kernel() -> bool:
    return bool(binding.get_host_cpu_features().get("avx512f"))


def compute_gram(matrix: Array) -> Array:
    """Return `matrix @ matrix.T` for a contiguous float64 matrix."""
    panel_count = -(-len(matrix) // PANEL_ROWS)
    panels = allocate_aligned(panel_count, CHUNK_COLUMNS, PANEL_ROWS)
    tiles = allocate_aligned(panel_count * (panel_count + 1) // 2, PANEL_ROWS, PANEL_ROWS)
    gram = np.empty((len(matrix), len(matrix)))
    _multiply_chunks(matrix, panels, tiles, gram)
    return gram


@jit_no_alloc
def _multiply_chunks(matrix: Array, panels: Array, tiles: Array, gram: Array) -> None:
    row_count, column_count = matrix.shape
    for start in range(0, column_count, CHUNK_COLUMNS):
        length = min(CHUNK_COLUMNS, column_count - start)
        for row in range(row_count):
            panel, source = panels[row // PANEL_ROWS], matrix[row, start:]
            for column in range(length):
                panel[column, row % PANEL_ROWS] = source[column]
        for left in range(len(panels)):
            for right in range(left + 1):
                tile = tiles[left * (left + 1) // 2 + right]
                _multiply_panels(panels[left], panels[right], length, tile)
    for left in range(len(panels)):
        for right in range(left + 1):
            tile = tiles[left * (left + 1) // 2 + right]
            top, first = left * PANEL_ROWS, right * PANEL_ROWS
            for row in range(min(PANEL_ROWS, row_count - top)):
                for column in range(min(PANEL_ROWS, row_count - first)):
                    gram[top + row, first + column] = tile[column, row]
                    gram[first + column, top + row] = tile[column, row]


@jit_no_alloc
def _multiply_panels(left: Array, right: Array, length: int, tile: Array) -> None:
    """Add `right[:length].T @ left[:length]` to `tile`."""
    like = zeros(left, PANEL_ROWS)
    for row in range(0, PANEL_ROWS, 4):
        first = second = third = fourth = like
        for offset in range(0, length * PANEL_ROWS, PANEL_ROWS):
            vector = load(like, left, offset)
            first = first + vector * splat_at(like, right, offset + row)
            second = second + vector * splat_at(like, right, offset + row + 1)
            third = third + vector * splat_at(like, right, offset + row + 2)
            fourth = fourth + vector * splat_at(like, right, offset + row + 3)
        for index, total in enumerate((first, second, third, fourth)):
            offset = (row + index) * PANEL_ROWS
            store(tile, offset, load(like, tile, offset) + total)
