"""Numba kernels, compiled for the host. A row's bits depend on neither its batch nor the thread count."""
