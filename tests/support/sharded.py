"""Models split over real processes and gloo, and stepped by hand."""

import functools
from typing import NamedTuple

import torch

from crossfeed.core.kv_cache.state_layout import StateLayout
from crossfeed.core.kv_cache.transfer_plan import match_state
from crossfeed.models.checkpoint import Checkpoint
from crossfeed.models.parallel import SingleRank, TorchAllToAll
from crossfeed.models.platform import CPU
from crossfeed.models.state_pool import StatePool
from tests.support.by_hand import batch_of, init_parallel_state, own_rank, pp_forward

_PAGE_SIZE = 128


class Work(NamedTuple):
    """One replica's sequence: each step computes `tokens` from one edge to the next."""

    tokens: list[int]
    edges: list[int]
    pages: tuple[int, ...] = (2, 0, 1)
    slot: int = 1


class Result(NamedTuple):
    work: Work
    logprobs: list  # [steps, vocabulary], after each step's last token. Empty before the last PP rank
    state_layout: str
    rings_offset: int
    memory: bytes


class Ranks:
    def __init__(self, peers):
        self._peers = peers

    def run(self, folder, layout, works, handed_over=()):
        """Each rank's Result. `handed_over` is those of a replica that has done the first part of the work."""
        return self._peers.run(_run, folder, layout, works, handed_over)[: layout.ranks]

    def check(self, folder, layout, *cases):
        """One case for each replica. A prompt is in two chunks, of odd sizes where it can be."""
        works = [
            Work(case.prompt + case.answer, [0, len(case.prompt) // 2 | 1, *answering(case)])
            for case in cases
        ]
        for rank, result in enumerate(self.run(folder, layout, works)):
            coords = layout.coords(rank)
            if coords.pp_rank == layout.pp_size - 1:
                check_answer(cases[coords.dp_rank], result.logprobs[1:])


def answering(case):
    """The edges after which each output token is chosen."""
    return range(len(case.prompt), len(case.prompt) + len(case.answer))


def check_answer(case, logprobs):
    """The model was given the expected tokens, so if each is its best, they are its greedy output."""
    best = torch.tensor(logprobs).max(-1)
    case.check(best.indices.tolist(), best.values.tolist())


@functools.lru_cache(maxsize=4)
def _load(folder, parallel, expert_group):
    all_to_all = TorchAllToAll(expert_group) if expert_group else SingleRank()
    return Checkpoint(folder).load("float32", CPU.device, all_to_all, parallel=parallel)


@torch.inference_mode()
def _run(folder, layout, works, handed_over):
    parallel, expert_group = init_parallel_state(layout)
    if parallel is None:
        return None
    model, coords = _load(folder, parallel, expert_group), layout.coords(own_rank())
    work = works[coords.dp_rank]
    pool = StatePool(StateLayout(model.states, _PAGE_SIZE), max(work.pages) + 1, CPU.device, rings=2)
    pool.memory[:] = 0xFF  # NaN, which spreads from any read of what was never written
    if handed_over:
        _take_over(handed_over, pool, work, own_rank())
    page_table = [[pool.scratch_page] * len(work.pages)] * 2
    page_table[work.slot] = work.pages

    logprobs = []
    for step in range(max(len(each.edges) for each in works) - 1):
        spans = [range(*each.edges[step : step + 2]) if step + 1 < len(each.edges) else () for each in works]
        num_tokens_across_dp, positions = tuple(map(len, spans)), spans[coords.dp_rank]
        if not positions:
            for forward in model.idle_moe_forwards:
                forward(num_tokens_across_dp)
            continue
        batch = batch_of([(work.tokens, positions, work.slot)], page_table, pool, num_tokens_across_dp)
        output = pp_forward(model, batch, layout)
        if parallel.is_last:
            logprobs += model.logits(output[-1:]).log_softmax(-1).tolist()
    return Result(work, logprobs, pool.layout.to_json(), pool.rings_offset, pool.memory.numpy().tobytes())


def _take_over(sources, pool, work, rank):
    layouts = [StateLayout.from_json(source.state_layout) for source in sources]
    memory = memoryview(pool.memory.numpy())
    for match in match_state(layouts, pool.layout, rank):
        source = sources[match.source]
        ring_there = source.rings_offset + source.work.slot * layouts[match.source].ring_bytes
        ring_here = pool.rings_offset + work.slot * pool.layout.ring_bytes
        for there, here, length in match.pages(source.work.pages, work.pages) + match.ring(
            ring_there, ring_here
        ):
            memory[here : here + length] = source.memory[there : there + length]
