"""How a group's ranks divide the model and the requests."""

from typing import NamedTuple


class Place(NamedTuple):
    replica: int = 0
    stage: int = 0
    shard: int = 0
    strand: int = 0  # which of a step's tokens it has, under context parallelism

    @property
    def leads(self) -> bool:
        """A replica's first rank has its scheduler and its gRPC server."""
        return self.stage == self.shard == self.strand == 0


class Layout(NamedTuple):
    """The shards of a strand are neighbours, so that numbering ranks by host keeps them on one node."""

    replicas: int = 1
    tensor: int = 1
    pipeline: int = 1
    context: int = 1

    @property
    def replica_ranks(self) -> int:
        return self.tensor * self.context * self.pipeline

    @property
    def ranks(self) -> int:
        return self.replicas * self.replica_ranks

    @property
    def expert_ranks(self) -> int:
        """A layer's experts are spread over all ranks of its stage."""
        return self.replicas * self.context * self.tensor

    def dispatched(self, tokens: int) -> int:
        """The most of a replica's tokens that one rank takes to the experts."""
        return -(-tokens // (self.context * self.tensor))

    def place(self, rank: int) -> Place:
        replica, within = divmod(rank, self.replica_ranks)
        stage, within = divmod(within, self.context * self.tensor)
        strand, shard = divmod(within, self.tensor)
        return Place(replica, stage, shard, strand)

    def rank(self, place: Place) -> int:
        stage = place.replica * self.pipeline + place.stage
        return (stage * self.context + place.strand) * self.tensor + place.shard

    def expert_rank(self, place: Place) -> int:
        """Among the ranks of its stage."""
        return (place.replica * self.context + place.strand) * self.tensor + place.shard
