"""The products of LeanKAN and MultKAN layers, with their derivatives, as one kernel."""

import triton
import triton.language as tl
from torch import Tensor

from kan_engine.kernels.cuda import compile_kernel

BLOCK_SIZE = 128


def multiply_factors(factors: Tensor) -> tuple[Tensor, Tensor]:
    """Multiply (members, factors, nodes, rows) along axis 1. Rows must be contiguous.

    Returns the product and, for each factor, the product of the others. No division is used, so
    both are exact where a factor is zero.
    """
    member_count, factor_count, node_count, row_count = factors.shape
    product, others = factors.new_empty(factors[:, 0].shape), factors.new_empty(factors.shape)
    if count := node_count * row_count:
        products_kernel[triton.cdiv(count, BLOCK_SIZE), member_count](
            *(factors, product, others, *factors.stride()[:3], factor_count, row_count, count),
            BLOCK=BLOCK_SIZE,
            enable_fp_fusion=True,
        )
    return product, others


@compile_kernel
def products_kernel(
    factor_pointer: tl.tensor,
    product_pointer: tl.tensor,
    others_pointer: tl.tensor,
    member_stride: tl.int64,
    factor_stride: tl.int64,
    node_stride: tl.int64,
    factor_count: tl.int32,
    row_count: tl.int32,
    count: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    member, stride = tl.program_id(1).to(tl.int64), count.to(tl.int64)
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = index < count
    factor_pointer += member * member_stride + index // row_count * node_stride + index % row_count
    others_pointer += member * factor_count * stride + index
    prefix = tl.full([BLOCK], 1, factor_pointer.dtype.element_ty)
    suffix = prefix
    for factor in range(factor_count):
        tl.store(others_pointer + factor * stride, prefix, mask)
        prefix *= tl.load(factor_pointer + factor * factor_stride, mask, 1.0)
    tl.store(product_pointer + member * stride + index, prefix, mask)
    tl.debug_barrier()  # The second pass reads what the first wrote.
    for remaining in range(factor_count):
        factor = factor_count - 1 - remaining
        entry_pointer = others_pointer + factor * stride
        tl.store(entry_pointer, tl.load(entry_pointer, mask, 1.0) * suffix, mask)
        suffix *= tl.load(factor_pointer + factor * factor_stride, mask, 1.0)
