"""Prefix hits and balance on a trace: the router's choice, against round-robin, least-loaded and one pooled cache.

RouterCore and the page pools are the real ones. A rank is modelled: it computes one prompt at a time, at a
fixed rate, and its requests then decode in a batch.

    python benchmarks/cache_routing.py conversation_trace.jsonl
"""

import argparse
import heapq
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path

from crossfeed.cluster.deployment.operations import RouterSection
from crossfeed.cluster.router.policy.replica_registry import GroupSpec, ReplicaRegistry, ServedModel
from crossfeed.cluster.router.policy.request import ChildRequest
from crossfeed.cluster.router.policy.router_core import RouterCore
from crossfeed.cluster.traces.files import read_trace
from crossfeed.cluster.traces.trace import Trace
from crossfeed.core.kv_cache.page_hash import page_hashes
from crossfeed.core.kv_cache.page_pool import PagePool
from crossfeed.core.protocol.events import (
    Admitted,
    EngineOutputs,
    Event,
    Finished,
    FinishReason,
    ReplicaLoad,
    TokenOutput,
)
from crossfeed.core.protocol.request import EngineRequest
from crossfeed.core.protocol.roles import GroupState, Role
from crossfeed.core.protocol.router_sessions import RouterSessions
from crossfeed.core.protocol.sampling import SamplingParams

POLICIES = ("pooled", "round-robin", "least-loaded", "crossfeed")
VOCABULARY = range(50_000)


@dataclass
class Rank:
    pool: PagePool
    routers: RouterSessions = field(default_factory=RouterSessions)
    waiting: deque[tuple[int, int]] = field(default_factory=deque)  # request id, index in the trace
    busy: bool = False
    active: int = 0
    requests: int = 0
    computed_tokens: int = 0


class Replay:
    def __init__(
        self, trace: Trace, hashes: list[list[bytes]], policy: str, options: argparse.Namespace, cache: int
    ):
        self.trace, self.hashes, self.policy, self.options = trace, hashes, policy, options
        pages = cache // trace.block_tokens
        pooled = PagePool(pages * options.ranks)
        self.ranks = [Rank(pooled if policy == "pooled" else PagePool(pages)) for _ in range(options.ranks)]
        self.sessions = [rank.routers.join() for rank in self.ranks]
        self.now = 0.0
        self.cached_tokens = 0
        self.first_token_seconds: list[float] = []
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()
        registry = ReplicaRegistry()
        self._core = RouterCore(registry)
        addresses = ("",) * options.ranks
        group = GroupSpec("g", Role.DECODE, GroupState.READY, "m", addresses, trace.block_tokens, 0)
        self._core.configure(RouterSection(), [ServedModel(id="m")], [group], 0.0)
        self._replicas = list(registry.replicas.values())

    def run(self) -> None:
        for number in range(len(self.ranks)):
            self._report(number)
        for index, request in enumerate(self.trace.requests):
            self._at(request.time, partial(self._arrive, index))
        while self._events:
            self.now, _, action = heapq.heappop(self._events)
            action()

    def _at(self, time: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._events, (time, next(self._order), action))

    def _arrive(self, index: int) -> None:
        request_id, number = index, index % len(self.ranks)
        if self.policy == "crossfeed":
            self._core.tick(self.now)
            self._core.add_request(
                ChildRequest("m", self.trace.prompt(index, VOCABULARY), SamplingParams(2)), self.now
            )
            ((replica, request),) = self._core.take_commands()
            assert isinstance(request, EngineRequest)
            request_id, number = request.id, self._replicas.index(replica)
        elif self.policy != "round-robin":
            in_turn = [(number + step) % len(self.ranks) for step in range(len(self.ranks))]
            number = min(in_turn, key=lambda candidate: self.ranks[candidate].active)
        rank = self.ranks[number]
        rank.routers.own(request_id, self.sessions[number])
        rank.waiting.append((request_id, index))
        rank.active += 1
        rank.requests += 1
        self._begin_prompt(number)

    def _begin_prompt(self, number: int) -> None:
        rank = self.ranks[number]
        if rank.busy or not rank.waiting:
            return
        rank.busy = True
        request_id, index = rank.waiting.popleft()
        pages = rank.pool.find_prefix(self.hashes[index])
        cached = len(pages) * self.trace.block_tokens
        rank.pool.share(pages)
        pages += rank.pool.allocate(len(self.hashes[index]) - len(pages))
        computed = self.trace.requests[index].prompt_tokens - cached
        self.cached_tokens += cached
        rank.computed_tokens += computed
        self._report(number, Admitted(request_id, cached))
        end = self.now + computed / self.options.prefill_rate
        self._at(end, partial(self._end_prompt, number, request_id, index, pages))

    def _end_prompt(self, number: int, request_id: int, index: int, pages: list[int]) -> None:
        rank, request = self.ranks[number], self.trace.requests[index]
        for page, page_hash in zip(pages, self.hashes[index], strict=True):
            rank.pool.publish(page, page_hash)
        rank.pool.release(pages)
        rank.busy = False
        self.first_token_seconds.append(self.now - request.time)
        self._report(number, TokenOutput(request_id, 0))
        end = self.now + request.output_tokens * self.options.token_seconds
        self._at(end, partial(self._finish, number, request_id))
        self._begin_prompt(number)

    def _finish(self, number: int, request_id: int) -> None:
        self.ranks[number].active -= 1
        self._report(number, Finished(request_id, FinishReason.STOP))

    def _report(self, number: int, *events: Event) -> None:
        pool, routers = self.ranks[number].pool, self.ranks[number].routers
        changes, pool.changes = pool.changes, []
        if self.policy == "crossfeed":
            routers.record(
                EngineOutputs(events, ReplicaLoad(0, 0, pool.held, pool.cached, pool.free), changes)
            )
            self._core.on_update(self._replicas[number], routers.take_update(self.sessions[number]), self.now)
            self._core.take_changed()


def busiest_over_mean(loads: list[int]) -> float:
    return max(loads) * len(loads) / sum(loads)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("trace", type=Path, help="with hash_ids, as Mooncake's have")
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument(
        "--cache", type=int, nargs="+", default=[250_000, 1_000_000, 3_000_000], help="tokens a rank"
    )
    parser.add_argument("--prefill-rate", type=float, default=10_000, help="tokens a second on one rank")
    parser.add_argument("--token-seconds", type=float, default=0.02, help="0 for ranks that only prefill")
    options = parser.parse_args()

    trace = read_trace(options.trace)
    prompts = (trace.prompt(index, VOCABULARY) for index in range(len(trace.requests)))
    hashes = [list(page_hashes(prompt[:-1], trace.block_tokens, b"")) for prompt in prompts]
    total = sum(request.prompt_tokens for request in trace.requests)
    distinct = len({page for pages in hashes for page in pages}) * trace.block_tokens
    print(f"{len(hashes):,} requests, {total:,} prompt tokens, {distinct:,} in distinct pages")
    print(
        "cache/rank  policy        hit rate  of pooled  busiest/mean: requests  computed  first token: mean   p95"
    )
    for cache in options.cache:
        hits = {}
        for policy in POLICIES:
            replay = Replay(trace, hashes, policy, options, cache)
            replay.run()
            hits[policy] = replay.cached_tokens / total
            waits = sorted(replay.first_token_seconds)
            print(
                f"{cache:10,}  {policy:12}  {hits[policy]:8.1%}  {hits[policy] / (hits['pooled'] or 1):9.0%}"
                f"  {busiest_over_mean([rank.requests for rank in replay.ranks]):22.2f}"
                f"  {busiest_over_mean([rank.computed_tokens for rank in replay.ranks]):8.2f}"
                f"  {sum(waits) / len(waits):15.2f} s {waits[int(0.95 * len(waits))]:5.1f} s"
            )


if __name__ == "__main__":
    main()
