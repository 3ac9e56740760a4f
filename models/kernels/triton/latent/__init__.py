"""Multi-head latent attention's cache write, and its form for prompts."""

from crossfeed.models.kernels.triton.latent.expanded import attend_expanded
from crossfeed.models.kernels.triton.latent.store import store_latent

__all__ = ["attend_expanded", "store_latent"]
