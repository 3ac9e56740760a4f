"""Multi-head latent attention's cache write, and its form for prompts."""

from crossfeed.models.kernels.triton.mla_prefill.expanded import mla_prefill_attention
from crossfeed.models.kernels.triton.mla_prefill.store import store_mla_kv

__all__ = ["mla_prefill_attention", "store_mla_kv"]
