"""Compiled Taylor-mode differentiation of a network, which mirrors `nn.jets`.

Every scalar of the definition is a SIMD vector over a block of rows, the last array dimension.
"""

BLOCK_ROWS = 32
