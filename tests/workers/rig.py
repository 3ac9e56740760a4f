"""A prefill and a decode engine in this process, over real gRPC and NIXL, with a way to meddle between them."""

import asyncio
import threading
from contextlib import asynccontextmanager

from crossfeed.cluster.router.dispatcher import Dispatcher
from crossfeed.core.network import LOOPBACK
from crossfeed.core.sampling import SamplingParams
from crossfeed.core.scheduler import SchedulerLimits
from crossfeed.models.checkpoint import Checkpoint
from crossfeed.models.parallel import SingleRank
from crossfeed.models.platform import CPU
from crossfeed.proto import admin_pb2, handoff_pb2
from crossfeed.proto import control_pb2 as pb
from crossfeed.workers.collectives import keep_on_loopback_if_local
from crossfeed.workers.native.replica import Replica
from crossfeed.workers.server import ReplicaServer

PAGE_SIZE, PAGES = 8, 32


def message_kind(message):
    handoff = handoff_pb2.Handoff.FromString(message)
    kind = handoff.WhichOneof("kind")
    if kind != "offer":
        return kind
    return (
        "last offer"
        if handoff.offer.HasField("first_token")
        else "offer"
        if handoff.offer.first_index
        else "first offer"
    )


class Side:
    def __init__(self, folder, rig, max_context=PAGE_SIZE * PAGES, revision="a"):
        keep_on_loopback_if_local(LOOPBACK)
        model = Checkpoint(folder).load("float32", CPU.device, SingleRank())
        limits = SchedulerLimits(PAGE_SIZE, max_context, max_running=4, max_step_tokens=16)
        self.engine, _ = Replica(model, CPU, limits, votes=None).build_engine(PAGES, {"revision": revision})
        self.engine._overlap = True  # as on a GPU; whole clusters cover the CPU's way
        self.deliver = self.engine.deliver
        self.engine.deliver = lambda request_id, message: rig.intercept(self, request_id, message)
        self.server = ReplicaServer(self.engine, LOOPBACK)
        self.thread = threading.Thread(target=self.server.serve)
        self.thread.start()

    def stop(self):
        self.engine.stop()
        self.thread.join()


class Rig:
    def __init__(self):
        self.dispatcher = Dispatcher()
        self.copies = {}  # how often to deliver each kind of message; once by default
        self.withheld = []

    def intercept(self, side, request_id, message):
        copies = self.copies.get(message_kind(message), 1)
        if not copies:
            self.withheld.append(lambda: side.deliver(request_id, message))
        for _ in range(copies):
            side.deliver(request_id, message)

    def open(self, prompt, max_tokens=6):
        return self.dispatcher.open(prompt, SamplingParams(max_tokens, temperature=0, logprobs=0))

    async def check_answer(self, oracle, prompt, stream):
        bursts = [burst async for burst in stream]
        tokens = [token for burst in bursts for token in burst.token_ids]
        oracle.check_greedy(prompt, tokens, [entry.chosen for burst in bursts for entry in burst.logprobs])
        assert len(tokens) == 6

    async def serve(self, oracle, prompt):
        with self.open(prompt) as stream:
            await self.check_answer(oracle, prompt, stream)
            return stream.route

    def rank(self, role):
        return next(group.ranks[0] for group in self.dispatcher.status().groups if group.role == role)

    async def until(self, condition):
        async with asyncio.timeout(30):
            while not condition():  # noqa: ASYNC110 (the state changes on other threads)
                await asyncio.sleep(0.005)

    async def until_no_page_is_held(self):
        def all_back(rank):
            return rank.pages_free + rank.pages_cached == PAGES and not rank.running and not rank.waiting

        await self.until(lambda: all_back(self.rank("prefill")) and all_back(self.rank("decode")))


@asynccontextmanager
async def running_rig(folder, **decode_options):
    rig = Rig()
    rig.prefill, rig.decode = Side(folder, rig), Side(folder, rig, **decode_options)
    groups = [
        pb.GroupView(
            status=admin_pb2.GroupStatus(name=role, role=role, state="ready", ranks=[{}]),
            addresses=[side.server.address],
        )
        for role, side in (("prefill", rig.prefill), ("decode", rig.decode))
    ]
    rig.view = pb.ClusterView(models=[pb.ServedModel(max_context=256)], groups=groups)
    rig.dispatcher.fleet.update(rig.view)
    try:
        await rig.dispatcher.wait_for_cluster()
        yield rig
        await rig.until_no_page_is_held()
    finally:
        rig.dispatcher.fleet.update(pb.ClusterView())
        rig.prefill.stop()
        rig.decode.stop()
