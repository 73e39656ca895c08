"""Compiled CPU kernels. Importing this package or `support` loads neither numba nor torch."""
