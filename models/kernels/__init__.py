"""Kernels: torch reference implementations here, and their Triton versions under the same names in `triton/`.

The reference implementations are the CPU path, and what the tests compare the Triton kernels with.
They take sums, top-k and functions such as exp from `ops`, which makes them batch-invariant in that mode.
"""
