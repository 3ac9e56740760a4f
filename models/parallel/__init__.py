"""How the ranks of a group share a model."""

from crossfeed.models.parallel.all_to_all import AllToAll, Routed, SingleRank, Unconnected
from crossfeed.models.parallel.torch_all_to_all import TorchAllToAll

__all__ = ["AllToAll", "Routed", "SingleRank", "TorchAllToAll", "Unconnected"]
