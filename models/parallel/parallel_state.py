"""A rank's TP, PP and CP state: its layers, its shard of each weight, and its part of the tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from crossfeed.core.errors import SetupError
from crossfeed.core.layout import Layout, RankCoords
from crossfeed.models.parallel.peer_wait import PEER_WAIT
from crossfeed.models.split import Split


@dataclass(frozen=True)
class TPGroup:
    """Tensor parallelism: ranks that shard each layer. All have every token, and all-reduce each sublayer's output.

    No size depends on a tensor's contents, so a step can be captured in a CUDA graph. At size 1, nothing is sent.
    """

    rank: int = 0
    size: int = 1
    group: dist.ProcessGroup | None = None  # None at size 1, or on the meta device

    def heads(self, heads: int, key: str, repeat: bool = False) -> Split:
        """This rank's heads. `key` names them in config.json. With `repeat`, too few heads are replicated."""
        if heads % self.size and not (repeat and self.size % heads == 0):
            rule = "neither divides nor is a multiple of" if repeat else "does not divide"
            raise SetupError(f"tensor_parallel: {self.size} {rule} the model's {key} ({heads})")
        first = heads * self.rank // self.size
        return Split.of(heads, [range(first, first + max(1, heads // self.size))])

    def channels(self, width: int) -> Split:
        """This rank's channels. Any width will do: the last rank gets fewer."""
        return Split.of(width, [self._slice(width, self.rank)])

    def all_reduce(self, partial_sum: Tensor) -> Tensor:
        """Sums over the ranks. May overwrite `partial_sum`."""
        if self.size > 1:
            partial_sum = partial_sum.contiguous()
            with PEER_WAIT:
                dist.all_reduce(partial_sum, group=_connected(self.group))
        return partial_sum

    def all_gather(self, own: Tensor, width: int) -> Tensor:
        """[rows, this rank's channels] -> [rows, width]"""
        if self.size == 1:
            return own
        padded = F.pad(own, (0, len(self._slice(width, 0)) - own.shape[1]))
        return gather(padded, self.group).transpose(0, 1).flatten(1)[:, :width].contiguous()

    def local_rows(self, tokens: int) -> slice:
        """The tokens that this rank dispatches, which may be none."""
        rows = self._slice(tokens, self.rank)
        return slice(rows.start, rows.stop)

    def token_counts(self, num_tokens_across_dp: tuple[int, ...]) -> tuple[int, ...]:
        """Expands each TP group's token count to the counts that its ranks dispatch."""
        ranks = range(self.size)
        return tuple(len(self._slice(tokens, rank)) for tokens in num_tokens_across_dp for rank in ranks)

    def as_partial_sum(self, own: Tensor, tokens: int) -> Tensor:
        """[own rows, hidden] -> [tokens, hidden], with zeros for the other ranks' rows."""
        rows = self.local_rows(tokens)
        return own if self.size == 1 else F.pad(own, (0, 0, rows.start, tokens - rows.stop))

    def _slice(self, total: int, tp_rank: int) -> range:
        each = -(-total // self.size)
        return range(min(each * tp_rank, total), min(each * (tp_rank + 1), total))


@dataclass(frozen=True)
class CPGroup:
    """Context parallelism: ranks that split a step's tokens. Each holds the whole KV cache.

    Tokens are split round-robin, so every rank gets as many early and late tokens of any chunk.
    """

    rank: int = 0
    size: int = 1
    group: dist.ProcessGroup | None = None  # None at size 1, or on the meta device

    def round_robin(self, rows: Tensor, padding: int = 0) -> Tensor:
        """[tokens, ...] -> [cp_size, tokens of each, ...]"""
        padded = F.pad(rows, (0, 0) * (rows.dim() - 1) + (0, -len(rows) % self.size), value=padding)
        return padded.view(-1, self.size, *rows.shape[1:]).transpose(0, 1)

    def local_rows(self, rows: Tensor, padding: int = 0) -> Tensor:
        return self.round_robin(rows, padding)[self.rank].clone(memory_format=torch.contiguous_format)

    def all_gather(self, own: Tensor) -> Tensor:
        """[tokens of each, ...] -> [cp_size, tokens of each, ...]"""
        return gather(own, self.group)

    def token_counts(self, num_tokens_across_dp: tuple[int, ...]) -> tuple[int, ...]:
        """Expands each DP rank's token count to its CP ranks' counts, with padding."""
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
        coords: RankCoords,
        tp_group: dist.ProcessGroup | None = None,
        cp_group: dist.ProcessGroup | None = None,
    ) -> "ParallelState":
        tp = TPGroup(coords.tp_rank, layout.tp_size, tp_group)
        return cls(coords.pp_rank, layout.pp_size, tp, CPGroup(coords.cp_rank, layout.cp_size, cp_group))

    @property
    def is_driver(self) -> bool:
        return self.pp_rank == self.tp.rank == self.cp.rank == 0

    @property
    def is_first(self) -> bool:
        return self.pp_rank == 0

    @property
    def is_last(self) -> bool:
        return self.pp_rank == self.pp_size - 1

    def token_counts(self, num_tokens_across_dp: tuple[int, ...]) -> tuple[int, ...]:
        """Expands each DP rank's token count to the counts that its EP ranks dispatch."""
        return self.tp.token_counts(self.cp.token_counts(num_tokens_across_dp))

    def layers(self, layers: int, starts: Sequence[int] = ()) -> range:
        """This PP rank's layers. Any remainder goes to the first ranks, since the last also samples.

        If only some layers may begin a PP rank, `starts` lists them, and each boundary moves to the nearest.
        """
        if self.pp_size > layers:
            raise SetupError(
                f"pipeline_parallel: {self.pp_size} is more than the model's num_hidden_layers ({layers})"
            )
        each, spare = divmod(layers, self.pp_size)
        bounds = [each * rank + min(rank, spare) for rank in range(self.pp_size + 1)]
        if starts:
            bounds = [min((abs(start - bound), start) for start in (*starts, layers))[1] for bound in bounds]
        if len(set(bounds)) < len(bounds):
            raise SetupError(
                f"pipeline_parallel: {self.pp_size} would split layers that share an indexer. Use fewer stages"
            )
        return range(bounds[self.pp_rank], bounds[self.pp_rank + 1])


UNSHARDED = ParallelState()


def gather(own: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """[...] -> [ranks, ...]"""
    # As an all-to-all: gloo's all-gather goes round a ring, and cannot write to inference tensors.
    sent = own.expand(_connected(group).size(), *own.shape).contiguous()
    received = sent.new_empty(sent.shape)
    with PEER_WAIT:
        dist.all_to_all_single(received, sent, group=group)
    return received


def _connected(group: dist.ProcessGroup | None) -> dist.ProcessGroup:
    if group is None:
        raise RuntimeError("this model was built only to be measured")
    return group
