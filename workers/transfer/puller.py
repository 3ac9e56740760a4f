"""Reads one rank's slice of KV pages and ring buffers, from whichever ranks of another replica hold it."""

from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import count

import torch

from crossfeed.core.kv_cache.state_layout import StateLayout
from crossfeed.core.kv_cache.transfer_plan import ByteRange, Match, match_state
from crossfeed.models.platform import Platform
from crossfeed.models.state_pool import StatePool
from crossfeed.proto.handoff_pb2 import Source
from crossfeed.workers.transfer.agent import Agent
from crossfeed.workers.transfer.guards import GUARD_WORDS, GuardRead, GuardTable
from crossfeed.workers.transfer.reader import RangeRead, Reader
from crossfeed.workers.transfer.reads import Read, ReadResult, after_all
from crossfeed.workers.transfer.staging import StagedRead, StagingBuffers, coalesce_small_ranges


class Puller:
    def __init__(self, pool: StatePool, platform: Platform, rank: int) -> None:
        """`rank` spreads the reads of KV that is replicated across ranks."""
        self._pool = pool
        self._rank = rank
        self.guards = GuardTable()
        self._guard_words = torch.frombuffer(self.guards.words, dtype=torch.int64)
        self._words_read = torch.zeros(GUARD_WORDS, dtype=torch.int64, device="cpu")  # used in rotation
        self._guard_reads = count()
        self.reader = Reader(Agent(platform, pool.memory, self._guard_words, self._words_read))
        self.guard_source = self.reader.agent.describe(self._guard_words)
        self._staging = StagingBuffers(self.reader, pool.memory)
        self.source = self.reader.agent.describe(pool.memory)
        self.source.layout, self.source.rings_offset = pool.layout.to_json(), pool.rings_offset

    def pull(self, read: Read) -> None:
        """Starts a read, and returns at once. `on_end` is called on the reader's thread."""
        self.reader.call(partial(self._start, read))

    def read_guard(self, read: GuardRead) -> None:
        """Like `pull`, and safe on any thread."""
        words, index = self._words_read.numpy(), next(self._guard_reads) % GUARD_WORDS
        words[index], size = 0, words.itemsize
        ranges = [ByteRange(source=read.word_index * size, target=index * size, length=size)]

        def on_end(result: ReadResult) -> None:
            read.end(int(words[index]), result.error)

        self.reader.submit(RangeRead(read.source, ranges, self._words_read, on_end))

    def _start(self, read: Read) -> None:
        try:
            parts = list(self._plan(read))
        except Exception as error:
            return read.on_end(ReadResult.failed(error))
        on_end = after_all(
            sum(bool(direct) + len(staged_reads) for _, direct, staged_reads in parts), read.on_end
        )
        for source, direct, staged_reads in parts:
            if direct:
                self.reader.submit(RangeRead(source, direct, self._pool.memory, on_end))
            for staged in staged_reads:
                self._staging.read(source, staged, on_end)

    def _plan(self, read: Read) -> Iterator[tuple[Source, list[ByteRange], list[StagedRead]]]:
        layouts = tuple(source.layout for source in read.origin.ranks)
        for match, ring_bytes in _matches(layouts, self.source.layout, self._rank):
            source = read.origin.ranks[match.source]
            ranges = match.pages(read.source_pages, read.target_pages)
            if read.rings:
                remote, local = read.rings
                ranges += match.ring(
                    source.rings_offset + remote * ring_bytes,
                    self._pool.rings_offset + local * self._pool.layout.ring_bytes,
                )
            if source.layout == self.source.layout:
                yield source, ranges, []
            else:
                yield source, *coalesce_small_ranges(ranges)


@lru_cache(maxsize=16)
def _matches(sources: tuple[str, ...], target: str, rank: int) -> list[tuple[Match, int]]:
    """Maps the source's layout onto this rank's. Each match comes with the size of its source's ring buffers."""
    layouts = [StateLayout.from_json(source) for source in sources]
    matches = match_state(layouts, StateLayout.from_json(target), rank)
    return [(match, layouts[match.source].ring_bytes) for match in matches]
