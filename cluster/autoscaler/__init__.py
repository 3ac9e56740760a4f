"""How many groups each role should have. Pure: observations and the time go in, and advice comes out."""

from crossfeed.cluster.autoscaler.autoscaler import Advice, Autoscaler
from crossfeed.cluster.autoscaler.members import Member, ReplicaSize

__all__ = ["Advice", "Autoscaler", "Member", "ReplicaSize"]
