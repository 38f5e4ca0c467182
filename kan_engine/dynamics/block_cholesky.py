"""Cholesky factorization of a block tridiagonal matrix by cyclic reduction, for GPUs.

A banded factorization takes one dependent step for each block. Cyclic reduction eliminates every
other block in one batch, so the number of kernel launches is logarithmic in the block count.
"""

import torch
from torch import Tensor
from torch.linalg import cholesky_ex, solve_triangular
from torch.nn.functional import pad

MAX_DENSE_ORDER = 512
"""Up to this order, one dense factorization takes less time than a level of reduction."""


class BlockCholesky:
    """T = F F', where F is a lower triangular matrix with permuted rows. It makes no host read."""

    def __init__(self, diagonal: Tensor, subdiagonal: Tensor) -> None:
        """Both are (blocks, size, size). `subdiagonal[k]` is T[k, k - 1], and zero for k = 0."""
        self._block_count, size = diagonal.shape[:2]
        self._remainder: BlockCholesky | None = None
        if self._block_count == 1 or self._block_count * size <= MAX_DENSE_ORDER:
            self._factor, info = cholesky_ex(_assemble_lower(diagonal, subdiagonal))
            self.failed: Tensor = info != 0
            """Whether rounding left T indefinite."""
            return
        diagonal, subdiagonal = _pad_to_even(diagonal), _pad_to_even(subdiagonal)
        if self._block_count % 2:
            diagonal[-1].diagonal().fill_(1.0)
        self._factor, info = cholesky_ex(diagonal[1::2])
        # The coupling of each odd block to the even blocks on its left and right. The last right
        # coupling is zero, so `roll` wraps only zeros around.
        self._left = solve_triangular(self._factor, subdiagonal[1::2], upper=False)
        self._right = solve_triangular(self._factor, subdiagonal[::2].roll(-1, 0).mT, upper=False)
        self._remainder = BlockCholesky(
            diagonal[::2] - self._left.mT @ self._left - (self._right.mT @ self._right).roll(1, 0),
            -(self._right.mT @ self._left).roll(1, 0),
        )
        self.failed = info.any() | self._remainder.failed

    def solve_lower(self, blocks: Tensor) -> Tensor:
        """F^-1 B for B of shape (blocks, size, columns). Padding may add zero blocks."""
        if self._remainder is None:
            return solve_triangular(self._factor, blocks.flatten(0, 1), upper=False).reshape_as(
                blocks
            )
        blocks = _pad_to_even(blocks)
        odd = solve_triangular(self._factor, blocks[1::2], upper=False)
        even = blocks[::2] - self._left.mT @ odd - (self._right.mT @ odd).roll(1, 0)
        return torch.cat([odd, self._remainder.solve_lower(even)])

    def solve_upper(self, blocks: Tensor) -> Tensor:
        """F'^-1 B, for B shaped like a result of `solve_lower`."""
        upper = self._factor.mT
        if self._remainder is None:
            return solve_triangular(upper, blocks.flatten(0, 1), upper=True).reshape_as(blocks)
        even = self._remainder.solve_upper(blocks[len(upper) :])
        odd = blocks[: len(upper)] - self._left @ even - self._right @ even.roll(-1, 0)
        odd = solve_triangular(upper, odd, upper=True)
        return torch.stack([even, odd], dim=1).flatten(0, 1)[: self._block_count]


def _assemble_lower(diagonal: Tensor, subdiagonal: Tensor) -> Tensor:
    """The dense matrix without its superdiagonal blocks, which `cholesky_ex` does not read."""
    block_count, size = diagonal.shape[:2]
    dense = diagonal.new_zeros(block_count, size, block_count, size)
    dense.diagonal(0, 0, 2).copy_(diagonal.permute(1, 2, 0))
    dense.diagonal(-1, 0, 2).copy_(subdiagonal[1:].permute(1, 2, 0))
    return dense.view(block_count * size, -1)


def _pad_to_even(blocks: Tensor) -> Tensor:
    return pad(blocks, (0, 0, 0, 0, 0, 1)) if len(blocks) % 2 else blocks
