"""Engines behind a real router, over real gRPC and NIXL. A test can drop or repeat in-process messages."""

import asyncio
import json
import threading
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from functools import partial

import torch

from crossfeed.cluster.router.dispatch.dispatcher import Dispatcher
from crossfeed.cluster.router.policy.request import ChildRequest
from crossfeed.core.layout import Layout
from crossfeed.core.protocol.channels import LOOPBACK
from crossfeed.core.protocol.roles import Capability
from crossfeed.core.protocol.sampling import SamplingParams
from crossfeed.core.scheduler.limits import SchedulerLimits
from crossfeed.models.checkpoint import Location
from crossfeed.proto import admin_pb2, handoff_pb2
from crossfeed.proto import control_pb2 as pb
from crossfeed.workers.native.worker import NativeSettings
from crossfeed.workers.server import ReplicaServer
from crossfeed.workers.worker import RankConfig

PAGE_SIZE, PAGES = 8, 32
LIMITS = SchedulerLimits(PAGE_SIZE, PAGE_SIZE * PAGES, max_running=4, max_step_tokens=16)


def settings_for(folder, limits=LIMITS, **changes):
    return replace(
        NativeSettings(Location(str(folder), None), "cpu", "float32", limits, transfer_timeout=120), **changes
    )


def message_kind(message):
    payload = handoff_pb2.TransferPayload.FromString(message.payload)
    kind = payload.WhichOneof("kind")
    if kind != "offer":
        return kind
    if payload.offer.last:
        return "last offer"
    return "offer" if payload.offer.first_index else "first offer"


class Side:
    """A group of one rank, in this process."""

    ranks, layout, failure = 1, Layout(), None

    def __init__(self, name, rig, settings, pages=PAGES):
        self.name, self.limits, self.pages = name, settings.limits, pages
        self.worker = settings.build(LOOPBACK)
        self.worker.load(RankConfig(0, self.layout, [], None, threads=1, sharers=1))
        self.started, self.engine = self.worker.start(pages)
        self.engine._overlap = True  # as on a GPU; whole clusters cover the CPU's way
        self.deliver = self.engine.deliver
        self.engine.deliver = lambda message: rig.intercept(self, message)
        read_guard = self.engine.puller.read_guard
        self.engine.puller.read_guard = lambda read: rig.intercept_guard_read(partial(read_guard, read))
        self._server = ReplicaServer(self.engine, LOOPBACK)
        self.addresses = [self._server.address]
        self._thread = threading.Thread(target=self._serve)
        self._thread.start()

    def stop(self):
        self.engine.stop()
        self._thread.join()
        self.engine.puller.reader.stop()

    def _serve(self):
        try:
            self._server.serve()
        except FloatingPointError as error:
            self.failure = error


class Stream:
    """An open request. Iterating gives its deltas."""

    def __init__(self, request, deltas):
        self.request, self._deltas = request, deltas

    def __aiter__(self):
        return self._deltas


class Rig:
    def __init__(self):
        self.dispatcher = Dispatcher()
        self.groups = []  # that the router knows
        self.started = []
        self.copies = {}  # how often to deliver each kind of message; once by default
        self.withheld = []
        self.stalls_guard_reads = False
        self.stalled = []

    def own(self, group):
        self.started.append(group)
        return group

    async def show(
        self,
        *groups,
        remote_prefill="auto",
        peer_pull=None,
        pull_tokens_per_second=1e6,
        local_prefill_tokens=0,
    ):
        """Tells the router of these groups alone. Whether they can be paired is left for the engines to find."""
        self.groups = groups
        views = [
            pb.GroupView(
                status=admin_pb2.GroupStatus(
                    name=group.name,
                    role=group.name.split("-")[0],
                    state="ready",
                    ranks=[{}] * group.ranks,
                    max_graph_tokens=group.started.max_graph_tokens,
                ),
                addresses=group.addresses,
                page_size=group.limits.page_size,
                max_running=group.limits.max_running,
                lookahead=group.started.lookahead,
                extra_decode_tokens=group.started.extra_decode_tokens,
                pull_tokens_per_second=pull_tokens_per_second,
            )
            for group in groups
        ]
        model = pb.ServedModel(max_context=1024, capabilities=list(Capability))
        routing = json.dumps(
            {
                "remote_prefill": remote_prefill,
                "local_prefill_tokens": local_prefill_tokens,
                "peer_pull": peer_pull,
            }
        )
        view = pb.ClusterView(models=[model], groups=views, router_settings=routing, failure_seconds=300)
        self.dispatcher.update(view)
        if groups:
            await self.dispatcher.wait_for_cluster()

    def intercept(self, side, message):
        copies = self.copies.get(message_kind(message), 1)
        if not copies:
            self.withheld.append(lambda: side.deliver(message))
        for _ in range(copies):
            side.deliver(message)

    def intercept_guard_read(self, start):
        self.stalled.append(start) if self.stalls_guard_reads else start()

    def resume_guard_reads(self):
        self.stalls_guard_reads = False
        while self.stalled:
            self.stalled.pop()()

    @contextmanager
    def open(self, prompt, max_tokens=6, output_ids=(), **options):
        sampling = SamplingParams(max_tokens, **{"temperature": 0, "logprobs": 0} | options)
        request = ChildRequest("", prompt, sampling, output_ids=list(output_ids))
        with self.dispatcher.open([request]) as deltas:
            yield Stream(request, deltas)

    @staticmethod
    async def read(stream):
        """The tokens, and their logprobs."""
        deltas = [delta async for delta in stream]
        tokens = [token for delta in deltas for token in delta.token_ids]
        return tokens, [entry.chosen for delta in deltas for entry in delta.logprobs]

    async def generate(self, prompt, max_tokens=6, **options):
        with self.open(prompt, max_tokens, **options) as stream:
            return (await self.read(stream))[0]

    async def check_output(self, oracle, prompt, stream):
        tokens, logprobs = await self.read(stream)
        oracle.check_greedy(prompt, tokens, logprobs)
        assert len(tokens) == 6

    async def serve(self, oracle, prompt):
        with self.open(prompt) as stream:
            await self.check_output(oracle, prompt, stream)
            return stream.request.route

    async def check_cases(self, *cases):
        """Serves them together, and returns their routes."""

        async def check(case):
            with self.open(case.prompt, len(case.answer)) as stream:
                case.check(*await self.read(stream))
                assert not stream.request.failovers
                return stream.request.route

        return await asyncio.gather(*map(check, cases))

    def ranks(self, name):
        return next(group.ranks for group in self.dispatcher.status().groups if group.name == name)

    def rank(self, name):
        return self.ranks(name)[0]

    async def until(self, condition):
        async with asyncio.timeout(120):
            while not condition():  # noqa: ASYNC110 (the state changes on other threads)
                await asyncio.sleep(0.005)

    async def until_no_page_is_held(self):
        def all_back(group):
            drivers = self.ranks(group.name)[:: group.layout.replica_ranks]
            return all(
                r.pages_free + r.pages_cached == group.pages and not r.running + r.waiting for r in drivers
            )

        await self.until(lambda: all(map(all_back, self.groups)))


@asynccontextmanager
async def empty_rig():
    """At its end no page may be held."""
    rig, threads = Rig(), torch.get_num_threads()
    try:
        await rig.show()
        async with asyncio.timeout(600):
            yield rig
        await rig.until_no_page_is_held()
    finally:
        await rig.dispatcher.close()
        for group in rig.started:
            group.stop()
        torch.set_num_threads(threads)


@asynccontextmanager
async def running_rig(folder, **decode_changes):
    async with empty_rig() as rig:
        rig.prefill = rig.own(Side("prefill", rig, settings_for(folder)))
        rig.decode = rig.own(Side("decode", rig, settings_for(folder, **decode_changes)))
        await rig.show(rig.prefill, rig.decode)
        yield rig
