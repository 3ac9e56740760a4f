"""How a group's ranks divide the model and the requests."""

from typing import NamedTuple


class Place(NamedTuple):
    replica: int = 0
    stage: int = 0
    shard: int = 0

    @property
    def leads(self) -> bool:
        """A replica's first rank has its scheduler and its gRPC server."""
        return self.stage == self.shard == 0


class Layout(NamedTuple):
    """Shards of one stage are neighbours, so that numbering ranks by host keeps them on one node."""

    replicas: int = 1
    tensor: int = 1
    pipeline: int = 1

    @property
    def replica_ranks(self) -> int:
        return self.tensor * self.pipeline

    @property
    def ranks(self) -> int:
        return self.replicas * self.replica_ranks

    @property
    def expert_ranks(self) -> int:
        """A layer's experts are spread over all ranks of its stage."""
        return self.replicas * self.tensor

    def place(self, rank: int) -> Place:
        replica, within = divmod(rank, self.replica_ranks)
        return Place(replica, *divmod(within, self.tensor))

    def rank(self, place: Place) -> int:
        return (place.replica * self.pipeline + place.stage) * self.tensor + place.shard
