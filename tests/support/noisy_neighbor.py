"""Tenants that contend for a simulated cluster, whose router and schedulers are the real ones."""

import random
import statistics
from array import array
from collections import Counter, defaultdict
from itertools import count
from typing import NamedTuple

from crossfeed.cluster.router.policy.request import ChildRequest
from crossfeed.cluster.simulator.groups import MODEL
from crossfeed.cluster.simulator.hardware import Measured
from crossfeed.cluster.simulator.simulation import Simulation
from crossfeed.cluster.traces.trace import Trace
from crossfeed.core.errors import RequestError
from crossfeed.core.protocol.sampling import SamplingParams
from crossfeed.core.protocol.tenant import Tenant
from tests.support.simulated import SIZE, deployment, profile

NOISY, QUIET = Tenant("noisy"), Tenant("quiet")
TOP_PRIORITY = 2**31 - 1


class Contention(Simulation):
    """A request's lengths are uniform within half of the means that are given."""

    def __init__(self, deployment):
        super().__init__(deployment, Trace([]), Measured(profile(), "test"))
        self.ttfts, self.refused, self.tokens = defaultdict(list), Counter(), Counter()
        self._draws, self._numbers = random.Random(0), count(1)
        self._open = {}  # each request's successor

    def send_at_rate(self, rate, *request):
        def arrive():
            self._clock.call_at(self._clock.now + self._draws.expovariate(rate), arrive)
            self._send(None, *request)

        self._clock.call_at(self._draws.expovariate(rate), arrive)

    def keep_open(self, concurrency, *request):
        def arrive():
            self._send(arrive, *request)

        for _ in range(concurrency):
            self._clock.call_at(0, arrive)

    def run_for(self, seconds):
        self._tick()
        while self._clock.now < seconds:
            self._clock.advance()
        for request in self._open:
            if request.tenant == QUIET:  # so that a request that is never served counts
                self.ttfts[QUIET].append((request.first_token_at or seconds) - request.added_at)
        return self

    def _send(self, successor, tenant, prompt_tokens, output_tokens, priority=0):
        prompt, output = (
            round(mean * self._draws.uniform(0.5, 1.5)) for mean in (prompt_tokens, output_tokens)
        )
        tokens = array("i", [next(self._numbers)]) * prompt
        request = ChildRequest(MODEL, tokens, SamplingParams(output), priority=priority, tenant=tenant)
        self._open[request] = successor
        self._router.add_request(request, self._clock.now)
        self._flush()

    def _end(self, request):
        if isinstance(request.outcome, RequestError):
            self.refused[request.tenant] += 1
        else:
            self.ttfts[request.tenant].append(request.first_token_at - request.added_at)
            self.tokens[request.tenant] += len(request.prompt) + request.num_generated
        if successor := self._open.pop(request):
            self._clock.call_at(self._clock.now, successor)


class Comparison(NamedTuple):
    """The quiet tenant's median TTFT in each case, and what is refused under the flood."""

    full: float
    flooded: float
    quiet_requests: int
    quiet_refused: int
    noisy_refused: int


def compare(prefill, decode, prompt_tokens, output_tokens, quiet_requests, **settings):
    """First the noisy tenant keeps a request open for each slot. Then it offers ten times that throughput."""
    cluster = deployment(f"{prefill}x1", f"{decode}x1", **settings)
    lengths = prompt_tokens, output_tokens
    probe = Contention(cluster)
    probe.keep_open(decode * SIZE["max_running"], NOISY, *lengths)
    capacity = len(probe.run_for(output_tokens).ttfts[NOISY]) / output_tokens  # many requests' lifetimes
    seconds = quiet_requests / (capacity / 10)

    full, flooded = Contention(cluster), Contention(cluster)
    full.keep_open(decode * SIZE["max_running"], NOISY, *lengths)
    flooded.send_at_rate(10 * capacity, NOISY, *lengths, TOP_PRIORITY)
    for case in (full, flooded):
        case.send_at_rate(capacity / 10, QUIET, *lengths)
        case.run_for(seconds)
    medians = (statistics.median(case.ttfts[QUIET]) for case in (full, flooded))
    return Comparison(*medians, len(flooded.ttfts[QUIET]), flooded.refused[QUIET], flooded.refused[NOISY])
