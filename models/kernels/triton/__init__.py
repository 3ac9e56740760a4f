"""The GPU versions of the kernels. Imported only when a GPU tensor arrives."""
