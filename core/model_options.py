"""The options that a model is built with: expert parallelism and FP8."""

from typing import Literal, NamedTuple

AllToAllBackend = Literal["auto", "torch", "deepep", "mori"]
MoeBackendName = Literal["auto", "crossfeed", "deepgemm"]


class ExpertOptions(NamedTuple):
    all_to_all: AllToAllBackend = "auto"
    fp8_dispatch: bool = False
    two_batch_overlap: bool = False
    redundant: int = 0  # extra copies of experts in each layer, over all ranks
    rebalance_every: int | None = None  # steps

    @property
    def for_weights(self) -> "ExpertOptions":
        """Without the options that leave a rank's weights as they are."""
        return self._replace(all_to_all="auto", fp8_dispatch=False)


class Fp8Options(NamedTuple):
    cache: bool = False  # keys, values and latents
    products: bool = False  # W8A8: quantize the activations of GEMMs with FP8 weights
    moe_backend: MoeBackendName = (
        "auto"  # for W8A8 experts. A rank resolves `auto`, which elsewhere means ours
    )


NO_FP8 = Fp8Options()
