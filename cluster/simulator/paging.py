"""Simulated pages, which are as large as a trace allows, so that a simulation's time follows its requests."""

import math
from typing import NamedTuple

from crossfeed.cluster.autoscaler.members import ReplicaSize
from crossfeed.cluster.traces.trace import Trace

_MIN_PAGES_PER_REQUEST = 8  # at the mean length
_MAX_PAGE_SIZE = 4096  # it must divide the interval of state snapshots


class Paging(NamedTuple):
    largest_page: int  # tokens
    mean_length: float  # of a request

    @classmethod
    def of(cls, trace: Trace) -> "Paging":
        """A page divides the trace's blocks, so that a shared block is a whole number of pages."""
        tokens = sum(request.prompt_tokens + request.output_tokens for request in trace.requests)
        mean = max(tokens / max(len(trace.requests), 1), 1)
        page = min(1 << max(int(mean / _MIN_PAGES_PER_REQUEST).bit_length() - 1, 0), _MAX_PAGE_SIZE)
        if any(request.blocks for request in trace.requests):
            page = math.gcd(page, trace.block_tokens)
        return cls(page, mean)

    def enlarged(self, size: ReplicaSize) -> ReplicaSize:
        """The pool in larger pages, and larger by what each running request leaves unused in its last page."""
        if self.largest_page <= size.page_size:
            return size
        running = min(size.max_running, size.pool_tokens / self.mean_length)
        tokens = size.pool_tokens + running * (self.largest_page - size.page_size) / 2
        return size._replace(page_size=self.largest_page, pages=math.ceil(tokens / self.largest_page))
