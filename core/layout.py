"""How a group's ranks divide the model and the requests."""

from typing import NamedTuple


class RankCoords(NamedTuple):
    dp_rank: int = 0
    pp_rank: int = 0
    tp_rank: int = 0
    cp_rank: int = 0  # which of a step's tokens it has, under context parallelism

    @property
    def is_driver(self) -> bool:
        """A replica's first rank has its scheduler and its gRPC server."""
        return self.pp_rank == self.tp_rank == self.cp_rank == 0


class Layout(NamedTuple):
    """The shards of a strand are neighbours, so that numbering ranks by host keeps them on one node."""

    dp_size: int = 1
    tp_size: int = 1
    pp_size: int = 1
    cp_size: int = 1

    @property
    def replica_ranks(self) -> int:
        return self.tp_size * self.cp_size * self.pp_size

    @property
    def ranks(self) -> int:
        return self.dp_size * self.replica_ranks

    @property
    def ep_size(self) -> int:
        """A layer's experts are spread over all ranks of its stage."""
        return self.dp_size * self.cp_size * self.tp_size

    def dispatched(self, tokens: int) -> int:
        """The most of a replica's tokens that one rank takes to the experts."""
        return -(-tokens // (self.cp_size * self.tp_size))

    def coords(self, rank: int) -> RankCoords:
        replica, within = divmod(rank, self.replica_ranks)
        stage, within = divmod(within, self.cp_size * self.tp_size)
        strand, shard = divmod(within, self.tp_size)
        return RankCoords(replica, stage, shard, strand)

    def rank(self, place: RankCoords) -> int:
        stage = place.dp_rank * self.pp_size + place.pp_rank
        return (stage * self.cp_size + place.cp_rank) * self.tp_size + place.tp_rank

    def ep_rank(self, place: RankCoords) -> int:
        """Among the ranks of its stage."""
        return (place.dp_rank * self.cp_size + place.cp_rank) * self.tp_size + place.tp_rank
