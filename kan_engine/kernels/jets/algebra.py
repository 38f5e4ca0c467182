"""Arithmetic on jets, which are (channels, BLOCK_ROWS) arrays.

`products` is `JetSpace.products`, as a (count, 3) array.
"""

from typing import Any

from kan_engine.arrays import Array, IndexArray
from kan_engine.kernels import jit_no_alloc
from kan_engine.kernels.jets import BLOCK_ROWS
from kan_engine.kernels.lanes import load, splat, store, zeros


@jit_no_alloc(forceinline=True)
def broadcast(array: Array, number: float) -> Any:
    """Return a vector of `number`, with the dtype of `array`."""
    return splat(zeros(array, BLOCK_ROWS), number)


@jit_no_alloc(forceinline=True)
def read(array: Array, index: int) -> Any:
    """Return the vector at `index` of the flattened leading dimensions."""
    return load(zeros(array, BLOCK_ROWS), array, index * BLOCK_ROWS)


@jit_no_alloc(forceinline=True)
def write(array: Array, index: int, vector: Any) -> None:
    store(array, index * BLOCK_ROWS, vector)


@jit_no_alloc(forceinline=True)
def accumulate(array: Array, index: int, vector: Any) -> None:
    write(array, index, read(array, index) + vector)


@jit_no_alloc
def set_constant(jet: Array, value: float) -> None:
    write(jet, 0, broadcast(jet, value))
    for channel in range(1, len(jet)):
        write(jet, channel, broadcast(jet, 0.0))


@jit_no_alloc
def add_product(products: IndexArray, left: Array, right: Array, out: Array) -> None:
    for index in range(len(products)):
        term = read(left, products[index, 0]) * read(right, products[index, 1])
        accumulate(out, products[index, 2], term)


@jit_no_alloc
def add_transposed_product(products: IndexArray, factor: Array, adjoint: Array, out: Array) -> None:
    """Add the adjoint of a jet, given the `adjoint` of its product with `factor`."""
    for index in range(len(products)):
        term = read(factor, products[index, 0]) * read(adjoint, products[index, 2])
        accumulate(out, products[index, 1], term)


@jit_no_alloc
def copy_jet(jet: Array, out: Array) -> None:
    for channel in range(len(jet)):
        write(out, channel, read(jet, channel))


@jit_no_alloc
def compute_powers(products: IndexArray, jet: Array, out: Array) -> None:
    """Set `out[k]` to the k-th power of the jet without its value."""
    set_constant(out[0], 1.0)
    if len(out) > 1:
        copy_jet(jet, out[1])
        write(out[1], 0, broadcast(out, 0.0))
    for order in range(2, len(out)):
        set_constant(out[order], 0.0)
        add_product(products, out[order - 1], out[1], out[order])
