"""A model on a rank of an ExpertGroup, stepped by hand."""

import functools
from contextlib import ExitStack
from typing import NamedTuple
from unittest.mock import patch

import torch
import torch.distributed as dist

from crossfeed.core.layout import Layout
from crossfeed.core.state import StateLayout
from crossfeed.models.batch import Batch, Span
from crossfeed.models.checkpoint import Checkpoint
from crossfeed.models.parallel import expert_group, overlap
from crossfeed.models.parallel.expert_group import ExpertGroup
from crossfeed.models.parallel.part import Part
from crossfeed.models.platform import CPU
from crossfeed.models.state_pool import StatePool

_PAGE_SIZE, _PAGES = 128, 3  # for each sequence


class Script(NamedTuple):
    """A sequence. Step n computes its tokens from edge n to edge n + 1."""

    tokens: list[int]
    edges: list[int]

    def at(self, step):
        return range(*self.edges[step : step + 2]) if step + 1 < len(self.edges) else range(0)


class Served(NamedTuple):
    logprobs: list  # for each script, [steps, vocabulary]. Empty before the last stage
    placements: list  # after each step, [layers, ranks, slots]
    tally: dict
    description: str
    calls: list  # of the all-to-all, in the first step


def serve(folder, settings, layout, scripts, dtype="float32", machines=None):
    """`scripts` has a list for each replica. Even steps of two tokens are overlapped."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode())
        stack.enter_context(patch.object(overlap, "FEWEST_TOKENS", 2))
        if machines:
            sites, _ = stack.enter_context(machines.installed())
            stack.enter_context(patch.object(expert_group, "survey", lambda *_: sites[dist.get_rank()]))
        return _serve(Checkpoint(folder), settings, layout, scripts, dtype)


def _serve(checkpoint, settings, layout, scripts, dtype):
    rank = 0 if layout == Layout() else dist.get_rank()
    place = layout.place(rank)
    tensor_group, stage_group = _groups(layout)
    experts = ExpertGroup.join(
        settings, stage_group, CPU, config=checkpoint.config, dtype=dtype, most_tokens=300, most_decodes=4
    )
    watched = _Watched(experts.all_to_all)
    part = Part.at(layout, place, tensor_group)
    model = experts.attach(checkpoint.load(dtype, CPU.device, watched, part=part, experts=settings))
    own = scripts[place.replica]
    pool = StatePool(StateLayout(model.states, _PAGE_SIZE), _PAGES * (len(own) + 1), CPU.device, len(own) + 1)
    pool.memory[:] = 0xFF  # NaN, which spreads from any read of what was never written
    addresses = _addresses(model, settings)

    logprobs, placements, first_calls = [[] for _ in own], [], None
    for step in range(max(len(script.edges) for each in scripts for script in each) - 1):
        group_tokens = tuple(sum(len(script.at(step)) for script in each) for each in scripts)
        if group_tokens[place.replica]:
            batch, last_rows = _batch(own, step, pool, group_tokens)
            hidden = _forward(model, batch, rank, layout)
            for number, row in last_rows.items() if model.part.is_last else ():
                logprobs[number] += model.logits(hidden[row : row + 1]).float().log_softmax(-1).tolist()
        else:
            for serve_peers in model.expert_services:
                serve_peers(group_tokens)
        experts.after_step()
        placements.append([layer.placement.tolist() for layer in model.expert_layers])
        first_calls = first_calls or list(watched.calls)
    assert _addresses(model, settings) == addresses, "a captured graph would go on reading the old tensors"
    return Served(logprobs, placements, experts.tally(), experts.description, first_calls)


def _forward(model, batch, rank, layout):
    carried = None
    if not model.part.is_first:
        carried = torch.empty(len(batch.positions), model.carried_bytes, dtype=torch.uint8)
        dist.recv(carried, rank - layout.tensor)
    output = model.forward(batch, carried)
    if not model.part.is_last:
        dist.send(output, rank + layout.tensor)
    return output


def _batch(scripts, step, pool, group_tokens):
    """With the row of each script's last token."""
    columns, chunks, last_rows = [], [], {}
    for number, script in sorted(enumerate(scripts), key=lambda item: len(item[1].at(step))):
        positions = script.at(step)
        if len(positions) > 1:
            chunks.append(Span(len(columns), len(positions), number + 1, positions[0]))
        columns += [(script.tokens[position], position, number + 1) for position in positions]
        if positions:
            last_rows[number] = len(columns) - 1
    indices = functools.partial(torch.tensor, dtype=torch.int32)
    token_ids, positions, slots = map(indices, zip(*columns, strict=True))
    return Batch(
        token_ids=token_ids,
        positions=positions,
        slots=slots,
        decodes=chunks[0].offset if chunks else len(columns),
        chunks=tuple(chunks),
        chunk_table=indices(chunks).view(-1, 4),
        page_table=torch.arange(_PAGES * (len(scripts) + 1), dtype=torch.int32).view(-1, _PAGES),
        state=pool.views,
        group_tokens=group_tokens,
    ), last_rows


@functools.cache
def _groups(layout):
    """This rank's groups: of its shards, and of its stage."""

    def own_group(key):
        members = {}
        for rank in range(layout.ranks):
            members.setdefault(key(layout.place(rank)), []).append(rank)
        if len(members) == layout.ranks:
            return None
        return dist.new_subgroups_by_enumeration(list(members.values()))[0]

    return own_group(lambda place: place[:2]), own_group(lambda place: place.stage)


def _addresses(model, settings):
    layers = model.expert_layers if settings.rebalance_every else ()
    return [tensor.data_ptr() for layer in layers for tensor in (*layer.stored_tensors(), layer._copies)]


class _Watched:
    """Notes when each exchange begins and when it has ended."""

    def __init__(self, inner):
        self._inner, self.rank, self.ranks, self.calls = inner, inner.rank, inner.ranks, []

    def dispatch(self, *arguments):
        return self._note("dispatch", "arrived", self._inner.dispatch(*arguments))

    def combine(self, *arguments):
        return self._note("combine", "returned", self._inner.combine(*arguments))

    def _note(self, beginning, end, wait):
        def noted():
            result = wait()
            self.calls.append(end)
            return result

        self.calls.append(beginning)
        return noted
