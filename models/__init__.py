"""Model families, and the layers and kernels that they are written on. Internal."""
