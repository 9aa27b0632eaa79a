"""Triton kernels and cuBLAS. Only the matrix products can make a row's bits depend on its batch."""
