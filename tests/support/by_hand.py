"""What a rank among Peers needs to step its model without an engine."""

import functools

import torch
import torch.distributed as dist

from crossfeed.models.batch import Batch, Span
from crossfeed.models.parallel.parallel_state import ParallelState


def own_rank():
    return dist.get_rank() if dist.is_initialized() else 0


def init_parallel_state(layout):
    """The rank's ParallelState and EP group. Every peer calls this, and those beyond the layout get None."""

    def own_group(key):
        members = {}
        for rank in range(layout.ranks):
            members.setdefault(key(layout.coords(rank)), []).append(rank)
        groups = {rank: _group(*ranks) for ranks in members.values() for rank in ranks}
        return groups.get(own_rank())

    tp = own_group(lambda coords: coords._replace(tp_rank=0))
    cp = own_group(lambda coords: coords._replace(cp_rank=0))
    experts = own_group(lambda coords: coords.pp_rank)
    if own_rank() >= layout.ranks:
        return None, None
    return ParallelState.at(layout, layout.coords(own_rank()), tp, cp), experts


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


def pp_forward(model, batch, layout):
    """Runs the rank's layers, between its PP neighbours. Only the first PP rank is told the tokens."""
    intermediate_tensors, pp_stride = None, layout.replica_ranks // layout.pp_size
    if not model.parallel.is_first:
        intermediate_tensors = torch.empty(len(batch.positions), model.intermediate_bytes, dtype=torch.uint8)
        dist.recv(intermediate_tensors, own_rank() - pp_stride)
        batch.token_ids.zero_()
    output = model.forward(batch, intermediate_tensors)
    if not model.parallel.is_last:
        dist.send(output, own_rank() + pp_stride)
    return output


@functools.cache
def _group(*ranks):
    return dist.new_group(list(ranks)) if len(ranks) > 1 else None
