"""How many groups each role should have. Pure: observations and the time go in, and advice comes out."""

from crossfeed.cluster.autoscaler.autoscaler import Advice, Autoscaler
from crossfeed.cluster.autoscaler.members import ReplicaSize, ScalableGroup

__all__ = ["Advice", "Autoscaler", "ReplicaSize", "ScalableGroup"]
