"""The part of a replica's model that one rank holds: a stage's layers, a shard of each, and a strand of the tokens."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from crossfeed.core.errors import SetupError
from crossfeed.core.layout import Layout, RankCoords
from crossfeed.models.split import Split


@dataclass(frozen=True)
class TPGroup:
    """The ranks that split each layer. All have every token, and each sublayer's output is the sum of theirs.

    No size depends on a tensor's contents, so a step can be captured in a graph. One shard alone does no work here.
    """

    rank: int = 0
    size: int = 1
    group: dist.ProcessGroup | None = None  # None for one shard, or for a model that is only measured

    def heads(self, heads: int, key: str, repeat: bool = False) -> Split:
        """`key` names them in config.json. With `repeat`, neighbours hold the same one if there are too few."""
        if heads % self.size and not (repeat and self.size % heads == 0):
            rule = "neither divides nor is a multiple of" if repeat else "does not divide"
            raise SetupError(f"tensor_parallel: {self.size} {rule} the model's {key} ({heads})")
        first = heads * self.rank // self.size
        return Split.of(heads, [range(first, first + max(1, heads // self.size))])

    def channels(self, width: int) -> Split:
        """Any width will do: the last shard gets fewer."""
        return Split.of(width, [self._share(width, self.rank)])

    def sum(self, summand: Tensor) -> Tensor:
        """May overwrite `summand`."""
        if self.size > 1:
            summand = summand.contiguous()
            dist.all_reduce(summand, group=_connected(self.group))
        return summand

    def join_channels(self, own: Tensor, width: int) -> Tensor:
        """[rows, this shard's channels] -> [rows, width]"""
        if self.size == 1:
            return own
        padded = F.pad(own, (0, len(self._share(width, 0)) - own.shape[1]))
        return _gather(padded, self.group).transpose(0, 1).flatten(1)[:, :width].contiguous()

    def own_rows(self, tokens: int) -> slice:
        """The tokens that this shard takes to the routed experts, which may be none."""
        share = self._share(tokens, self.rank)
        return slice(share.start, share.stop)

    def spread(self, num_tokens_across_dp: tuple[int, ...]) -> tuple[int, ...]:
        """From the tokens of each strand to those that each of its shards dispatches."""
        return tuple(
            len(self._share(tokens, shard)) for tokens in num_tokens_across_dp for shard in range(self.size)
        )

    def as_summand(self, own: Tensor, tokens: int) -> Tensor:
        """[own rows, hidden] -> [tokens, hidden], with zeros for the other shards' rows."""
        rows = self.own_rows(tokens)
        return own if self.size == 1 else F.pad(own, (0, 0, rows.start, tokens - rows.stop))

    def _share(self, total: int, shard: int) -> range:
        each = -(-total // self.size)
        return range(min(each * shard, total), min(each * (shard + 1), total))


@dataclass(frozen=True)
class CPGroup:
    """The ranks that split a step's tokens, under context parallelism. Each holds all of the state.

    Tokens are dealt out in turn, so every strand gets an even share of the early and the late ones of any chunk.
    """

    rank: int = 0
    size: int = 1
    group: dist.ProcessGroup | None = None  # None for one strand, or for a model that is only measured

    def deal(self, rows: Tensor, padding: int = 0) -> Tensor:
        """[tokens, ...] -> [strands, tokens of each, ...]"""
        padded = F.pad(rows, (0, 0) * (rows.dim() - 1) + (0, -len(rows) % self.size), value=padding)
        return padded.view(-1, self.size, *rows.shape[1:]).transpose(0, 1)

    def own_rows(self, rows: Tensor, padding: int = 0) -> Tensor:
        return self.deal(rows, padding)[self.rank].clone(memory_format=torch.contiguous_format)

    def gather(self, own: Tensor) -> Tensor:
        """[tokens of each, ...] -> [strands, tokens of each, ...]"""
        return _gather(own, self.group)

    def spread(self, num_tokens_across_dp: tuple[int, ...]) -> tuple[int, ...]:
        """From the tokens of each replica to those of each of their strands, with padding."""
        return tuple(-(-tokens // self.size) for tokens in num_tokens_across_dp for _ in range(self.size))


class ParallelState(NamedTuple):
    pp_rank: int = 0
    pp_size: int = 1
    tp: TPGroup = TPGroup()
    cp: CPGroup = CPGroup()

    @classmethod
    def at(
        cls,
        layout: Layout,
        place: RankCoords,
        tensor_group: dist.ProcessGroup | None = None,
        context_group: dist.ProcessGroup | None = None,
    ) -> "ParallelState":
        shards = TPGroup(place.tp_rank, layout.tp_size, tensor_group)
        return cls(
            place.pp_rank, layout.pp_size, shards, CPGroup(place.cp_rank, layout.cp_size, context_group)
        )

    @property
    def is_driver(self) -> bool:
        return self.pp_rank == self.tp.rank == self.cp.rank == 0

    @property
    def is_first(self) -> bool:
        return self.pp_rank == 0

    @property
    def is_last(self) -> bool:
        return self.pp_rank == self.pp_size - 1

    def spread(self, num_tokens_across_dp: tuple[int, ...]) -> tuple[int, ...]:
        """From the tokens of each replica to those that each of the stage's ranks dispatches."""
        return self.tp.spread(self.cp.spread(num_tokens_across_dp))

    def layers(self, layers: int) -> range:
        """Any spare layers go to the first stages, since the last also computes logits and samples."""
        if self.pp_size > layers:
            raise SetupError(
                f"pipeline_parallel: {self.pp_size} is more than the model's num_hidden_layers ({layers})"
            )
        each, spare = divmod(layers, self.pp_size)
        first = each * self.pp_rank + min(self.pp_rank, spare)
        return range(first, first + each + (self.pp_rank < spare))


WHOLE = ParallelState()


def _gather(own: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """[...] -> [ranks, ...]"""
    # As an all-to-all: gloo's all-gather goes round a ring, and cannot write to inference tensors.
    sent = own.expand(_connected(group).size(), *own.shape).contiguous()
    received = sent.new_empty(sent.shape)
    dist.all_to_all_single(received, sent, group=group)
    return received


def _connected(group: dist.ProcessGroup | None) -> dist.ProcessGroup:
    if group is None:
        raise RuntimeError("this model was built only to be measured")
    return group
