"""The Triton kernels. Imported only when a GPU tensor arrives.

Nothing here synchronises with the device or autotunes. What gets compiled depends on the model's shape, and on
a batch only through power-of-two buckets of its token count, so a warm-up can reach every variant.
That is why counts and a batch's index tensors, which are aligned to just 4 bytes, are `do_not_specialize`.
"""
