"""A group's parallel layout: DP, PP, CP and TP, with EP over each PP stage."""

from typing import NamedTuple


class RankCoords(NamedTuple):
    dp_rank: int = 0
    pp_rank: int = 0
    tp_rank: int = 0
    cp_rank: int = 0

    @property
    def is_driver(self) -> bool:
        """Whether this is its replica's first rank, which has the scheduler and the gRPC server."""
        return self.pp_rank == self.tp_rank == self.cp_rank == 0


class Layout(NamedTuple):
    """Ranks are numbered with TP innermost, so that numbering them by host keeps a TP group on one node."""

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
        """A layer's experts are spread over all ranks of its PP stage."""
        return self.dp_size * self.cp_size * self.tp_size

    def dispatched(self, tokens: int) -> int:
        """The most of a replica's `tokens` that one rank dispatches to the experts."""
        return -(-tokens // (self.cp_size * self.tp_size))

    def coords(self, rank: int) -> RankCoords:
        dp_rank, within = divmod(rank, self.replica_ranks)
        pp_rank, within = divmod(within, self.cp_size * self.tp_size)
        cp_rank, tp_rank = divmod(within, self.tp_size)
        return RankCoords(dp_rank, pp_rank, tp_rank, cp_rank)

    def rank(self, coords: RankCoords) -> int:
        stage = coords.dp_rank * self.pp_size + coords.pp_rank
        return (stage * self.cp_size + coords.cp_rank) * self.tp_size + coords.tp_rank

    def ep_rank(self, coords: RankCoords) -> int:
        """A rank's index among the ranks of its PP stage."""
        return (coords.dp_rank * self.cp_size + coords.cp_rank) * self.tp_size + coords.tp_rank
