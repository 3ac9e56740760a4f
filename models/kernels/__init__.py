"""Every operation that has a fast version.

The functions in this folder are plain torch. They are the CPU path, and the reference for the
Triton kernels of the same names in `triton/`, which take over for GPU tensors.
"""
