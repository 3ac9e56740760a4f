"""The GPU versions of the kernels. Imported only when a GPU tensor arrives.

Nothing here waits for the device or tunes itself. What gets compiled depends on the model's shape, and
on a batch only through tiers of its token count that end at powers of two, so a warm-up can reach it all.
That is why counts and a batch's index tensors, which are aligned to just 4 bytes, are `do_not_specialize`.
"""
