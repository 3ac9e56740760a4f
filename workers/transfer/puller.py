"""Fetches one rank's share of pages and rings, from whichever ranks of another replica hold it."""

from collections.abc import Iterator
from functools import lru_cache, partial

from crossfeed.core.kv_cache.state_layout import StateLayout
from crossfeed.core.kv_cache.transfer_plan import ByteRange, Match, match_state
from crossfeed.models.platform import Platform
from crossfeed.models.state_pool import StatePool
from crossfeed.proto.handoff_pb2 import Source
from crossfeed.workers.transfer.agent import Agent
from crossfeed.workers.transfer.reader import Reader, Transfer
from crossfeed.workers.transfer.reads import Read, ReadResult, after_all
from crossfeed.workers.transfer.staging import Bundle, Staging, bundle_small_ranges


class Puller:
    def __init__(self, pool: StatePool, platform: Platform, rank: int) -> None:
        """`rank` spreads the readers of state that several ranks hold."""
        self._pool = pool
        self._rank = rank
        self.reader = Reader(Agent(platform, pool.memory))
        self._staging = Staging(self.reader, pool.memory)
        self.source = self.reader.agent.describe(pool.memory)
        self.source.layout, self.source.rings_offset = pool.layout.to_json(), pool.rings_offset

    def pull(self, read: Read) -> None:
        """Returns at once. `on_end` is called on the reader's thread."""
        self.reader.call(partial(self._start, read))

    def _start(self, read: Read) -> None:
        try:
            shares = list(self._plan(read))
        except Exception as error:
            return read.on_end(ReadResult.failed(error))
        on_end = after_all(sum(bool(direct) + len(bundles) for _, direct, bundles in shares), read.on_end)
        for source, direct, bundles in shares:
            if direct:
                self.reader.submit(Transfer(source, direct, self._pool.memory, on_end))
            for bundle in bundles:
                self._staging.read(source, bundle, on_end)

    def _plan(self, read: Read) -> Iterator[tuple[Source, list[ByteRange], list[Bundle]]]:
        layouts = tuple(source.layout for source in read.origin.ranks)
        for match, ring_bytes in _matches(layouts, self.source.layout, self._rank):
            source = read.origin.ranks[match.source]
            ranges = match.pages(read.source_pages, read.target_pages)
            if read.rings:
                there, here = read.rings
                ranges += match.ring(
                    source.rings_offset + there * ring_bytes,
                    self._pool.rings_offset + here * self._pool.layout.ring_bytes,
                )
            if source.layout == self.source.layout:
                yield source, ranges, []
            else:
                yield source, *bundle_small_ranges(ranges)


@lru_cache(maxsize=16)
def _matches(sources: tuple[str, ...], target: str, rank: int) -> list[tuple[Match, int]]:
    """Each with the size of its source's rings."""
    layouts = [StateLayout.from_json(source) for source in sources]
    matches = match_state(layouts, StateLayout.from_json(target), rank)
    return [(match, layouts[match.source].ring_bytes) for match in matches]
