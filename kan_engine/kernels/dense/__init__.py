"""Kernels that write whole feature matrices, for layers that BLAS multiplies."""
