"""Model families, with their layers, kernels and parallelism. Internal."""
