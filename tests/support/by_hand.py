"""What a rank among Peers needs to step its part of a model without an engine."""

import functools

import torch
import torch.distributed as dist

from crossfeed.models.batch import Batch, Span
from crossfeed.models.parallel.parallel_state import ParallelState


def own_rank():
    return dist.get_rank() if dist.is_initialized() else 0


def own_part(layout):
    """With the group that shares its experts. Every peer calls this, and those beyond the layout get None."""

    def own_group(key):
        members = {}
        for rank in range(layout.ranks):
            members.setdefault(key(layout.coords(rank)), []).append(rank)
        groups = {rank: _group(*ranks) for ranks in members.values() for rank in ranks}
        return groups.get(own_rank())

    shards = own_group(lambda place: place._replace(tp_rank=0))
    strands = own_group(lambda place: place._replace(cp_rank=0))
    experts = own_group(lambda place: place.pp_rank)
    if own_rank() >= layout.ranks:
        return None, None
    return ParallelState.at(layout, layout.coords(own_rank()), shards, strands), experts


def batch_of(pieces, page_table, pool, num_tokens_across_dp):
    """pieces: (a sequence's tokens, the positions to compute, its slot), with those of one token first."""
    columns, chunks = [], []
    for tokens, positions, slot in pieces:
        if len(positions) > 1:
            chunks.append(Span(len(columns), len(positions), slot, positions[0]))
        columns += [(tokens[position], position, slot) for position in positions]
    indices = functools.partial(torch.tensor, dtype=torch.int32, device=pool.memory.device)
    return Batch(
        *map(indices, zip(*columns, strict=True)),
        decodes=chunks[0].offset if chunks else len(columns),
        chunks=tuple(chunks),
        chunk_table=indices(chunks).view(-1, 4),
        page_table=indices(page_table),
        state=pool.views,
        num_tokens_across_dp=num_tokens_across_dp,
    )


def through_own_stage(model, batch, layout):
    """Only the first stage is told the tokens."""
    carried, stage_ranks = None, layout.replica_ranks // layout.pp_size
    if not model.parallel.is_first:
        carried = torch.empty(len(batch.positions), model.intermediate_bytes, dtype=torch.uint8)
        dist.recv(carried, own_rank() - stage_ranks)
        batch.token_ids.zero_()
    output = model.forward(batch, carried)
    if not model.parallel.is_last:
        dist.send(output, own_rank() + stage_ranks)
    return output


@functools.cache
def _group(*ranks):
    return dist.new_group(list(ranks)) if len(ranks) > 1 else None
