"""Models split over real processes and gloo, and stepped by hand. The processes serve one model after another."""

import functools
import multiprocessing
import os
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from typing import NamedTuple

import torch
import torch.distributed as dist

from crossfeed.core.layout import Place
from crossfeed.core.state import StateLayout
from crossfeed.core.transfer_plan import match_state
from crossfeed.models.batch import Batch, Span
from crossfeed.models.checkpoint import Checkpoint
from crossfeed.models.parallel import SingleRank, TorchAllToAll
from crossfeed.models.parallel.part import Part
from crossfeed.models.platform import CPU
from crossfeed.models.state_pool import StatePool

PROCESSES = 4
_PAGE_SIZE = 128


class Work(NamedTuple):
    """One replica's sequence: each step computes `tokens` from one edge to the next."""

    tokens: list[int]
    edges: list[int]
    pages: tuple[int, ...] = (2, 0, 1)
    slot: int = 1


class Result(NamedTuple):
    work: Work
    logprobs: list[
        list[float]
    ]  # [steps, vocabulary], after each step's last token. Empty before the last stage
    state_layout: str
    rings_offset: int
    memory: bytes


class Ranks:
    def __init__(self, store):
        self._store, self._processes, self._pipes, self._starts = store, [], [], 0

    def run(self, folder, layout, works, handed_over=()):
        """Each rank's Result. `handed_over` is those of a replica that has done the first part of the work."""
        if not self._processes:
            self._start()
        for pipe in self._pipes:
            pipe.send((folder, layout, works, handed_over))
        results = {}
        while len(results) < PROCESSES:
            for pipe in wait([pipe for pipe in self._pipes if pipe not in results]):
                results[pipe] = pipe.recv()
                if isinstance(results[pipe], str):
                    self.stop()  # the others may be waiting for it
                    raise AssertionError(results[pipe])
        return [results[pipe] for pipe in self._pipes[: layout.ranks]]

    def check(self, folder, layout, *cases):
        """One case for each replica. A prompt is in two chunks, of odd sizes where it can be."""
        works = [
            Work(case.prompt + case.answer, [0, len(case.prompt) // 2 | 1, *answering(case)])
            for case in cases
        ]
        for rank, result in enumerate(self.run(folder, layout, works)):
            place = layout.place(rank)
            if place.stage == layout.pipeline - 1:
                check_answer(cases[place.replica], result.logprobs[1:])

    def stop(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._pipes = [], []

    def _start(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__])
        self._starts += 1
        for rank in range(PROCESSES):
            here, there = context.Pipe()
            store = f"{self._store}-{self._starts}"
            self._processes.append(context.Process(target=_serve, args=(store, rank, there), daemon=True))
            self._processes[-1].start()
            self._pipes.append(here)


def answering(case):
    """The edges after which each token of the answer is chosen."""
    return range(len(case.prompt), len(case.prompt) + len(case.answer))


def check_answer(case, logprobs):
    """The model was given the expected tokens, so if each is its best, they are its greedy answer."""
    best = torch.tensor(logprobs).max(-1)
    case.check(best.indices.tolist(), best.values.tolist())


def _serve(store, rank, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", f"file://{store}", rank=rank, world_size=PROCESSES, timeout=timedelta(minutes=4)
    )
    while True:
        folder, layout, works, handed_over = pipe.recv()
        try:
            groups = _groups(layout)
            pipe.send(_run(rank, groups, folder, layout, works, handed_over) if rank < layout.ranks else None)
        except Exception:
            pipe.send(f"rank {rank}: {traceback.format_exc()}")


@functools.cache
def _groups(layout):
    """By replica and stage for the shards, and by stage for the experts."""

    def group(replicas, stage):
        return _group(
            *(layout.rank(Place(r, stage, shard)) for r in replicas for shard in range(layout.tensor))
        )

    replicas, stages = range(layout.replicas), range(layout.pipeline)
    return {(r, s): group([r], s) for r in replicas for s in stages} | {s: group(replicas, s) for s in stages}


@functools.cache
def _group(*ranks):
    return dist.new_group(list(ranks)) if len(ranks) > 1 else None


@functools.lru_cache(maxsize=4)
def _load(folder, part, expert_group):
    all_to_all = TorchAllToAll(expert_group) if expert_group else SingleRank()
    return Checkpoint(folder).load("float32", CPU.device, all_to_all, part=part)


@torch.inference_mode()
def _run(rank, groups, folder, layout, works, handed_over):
    place = layout.place(rank)
    model = _load(folder, Part.at(layout, place, groups[place.replica, place.stage]), groups[place.stage])
    work = works[place.replica]
    pool = StatePool(StateLayout(model.states, _PAGE_SIZE), max(work.pages) + 1, CPU.device, rings=2)
    pool.memory[:] = 0xFF  # NaN, which spreads from any read of what was never written
    if handed_over:
        _take_over(handed_over, pool, work, rank)

    logprobs = []
    for step in range(max(len(each.edges) for each in works) - 1):
        spans = [range(*each.edges[step : step + 2]) if step + 1 < len(each.edges) else () for each in works]
        group_tokens, positions = tuple(map(len, spans)), spans[place.replica]
        if not positions:
            for serve in model.expert_services:
                serve(group_tokens)
            continue
        carried, tokens = None, [work.tokens[position] for position in positions]
        if not model.part.is_first:
            carried, tokens = (
                torch.empty(len(tokens), model.carried_bytes, dtype=torch.uint8),
                [0] * len(tokens),
            )
            dist.recv(carried, rank - layout.tensor)
        output = model.forward(_batch(tokens, positions, work, pool, group_tokens), carried)
        if model.part.is_last:
            logprobs += model.logits(output[-1:]).log_softmax(-1).tolist()
        else:
            dist.send(output, rank + layout.tensor)
    return Result(work, logprobs, pool.layout.to_json(), pool.rings_offset, pool.memory.numpy().tobytes())


def _batch(tokens, positions, work, pool, group_tokens):
    indices = functools.partial(torch.tensor, dtype=torch.int32)
    chunks = (Span(0, len(tokens), work.slot, positions[0]),) if len(tokens) > 1 else ()
    return Batch(
        token_ids=indices(tokens),
        positions=indices(positions),
        slots=indices([work.slot] * len(tokens)),
        decodes=1 - len(chunks),
        chunks=chunks,
        chunk_table=indices(chunks).view(-1, 4),
        page_table=indices([work.pages] * 2),
        state=pool.views,
        group_tokens=group_tokens,
    )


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
