"""Adam's update as one kernel that reads its schedule from the device."""

import triton
import triton.language as tl
from torch import Tensor

from kan_engine.kernels.cuda import compile_kernel

BLOCK_SIZE = 512


def update_weights(
    weights: Tensor,
    gradient: Tensor,
    mean: Tensor,
    square: Tensor,
    schedule: Tensor,
    cursor: Tensor,
) -> None:
    """Apply one Adam step in place, with the coefficients in row `cursor` of `schedule`.

    A row is (1 - beta1, 1 - beta2, step size, epsilon), the last two corrected for bias.
    PyTorch's fused kernel gives 65,536 weights to each block, which leaves most of a GPU idle.
    """
    adam_kernel[(triton.cdiv(len(weights), BLOCK_SIZE),)](
        *(weights, gradient.contiguous(), mean, square, schedule, cursor, len(weights)),
        BLOCK=BLOCK_SIZE,
        enable_fp_fusion=True,
    )


@compile_kernel
def adam_kernel(
    weight_pointer: tl.tensor,
    gradient_pointer: tl.tensor,
    mean_pointer: tl.tensor,
    square_pointer: tl.tensor,
    schedule_pointer: tl.tensor,
    cursor_pointer: tl.tensor,
    count: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = index < count
    row_pointer = schedule_pointer + 4 * tl.load(cursor_pointer)
    gradient = tl.load(gradient_pointer + index, mask, 0.0)
    mean = tl.load(mean_pointer + index, mask, 0.0)
    square = tl.load(square_pointer + index, mask, 0.0)
    weight = tl.load(weight_pointer + index, mask, 0.0)
    mean += tl.load(row_pointer) * (gradient - mean)
    square += tl.load(row_pointer + 1) * (gradient * gradient - square)
    weight -= tl.load(row_pointer + 2) * mean / (tl.sqrt(square) + tl.load(row_pointer + 3))
    tl.store(mean_pointer + index, mean, mask)
    tl.store(square_pointer + index, square, mask)
    tl.store(weight_pointer + index, weight, mask)
