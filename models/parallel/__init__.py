"""TP, PP, CP and EP, with the all-to-all backends, EPLB and two-batch overlap."""

from crossfeed.models.parallel.all_to_all import AllToAll, RoutedTokens, SingleRank, Unconnected
from crossfeed.models.parallel.torch_all_to_all import TorchAllToAll

__all__ = ["AllToAll", "RoutedTokens", "SingleRank", "TorchAllToAll", "Unconnected"]
