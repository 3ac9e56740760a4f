"""What a deployment lets the model round to FP8, beyond the weights that are published in it."""

from typing import NamedTuple


class Fp8Uses(NamedTuple):
    cache: bool = False  # keys, values and latents
    products: bool = False  # the inputs of large products with FP8 weights


NO_FP8 = Fp8Uses()
