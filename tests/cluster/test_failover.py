"""The router against make-believe replicas, which count upwards from the last token that they were given."""

import asyncio
from contextlib import asynccontextmanager

import grpc

from crossfeed.cluster.router import link
from crossfeed.cluster.router.dispatcher import Dispatcher
from crossfeed.core import wire
from crossfeed.core.request import Finished, FinishReason, Load, Token
from crossfeed.core.sampling import SamplingParams
from crossfeed.proto import control_pb2 as pb
from crossfeed.proto import replica_pb2_grpc as rpc


class Replica(rpc.ReplicaServiceServicer):
    def __init__(self, after_two_tokens=None):
        self.after_two_tokens = after_two_tokens  # "hang", or "abort" the first time

    async def Serve(self, batches, context):
        yield wire.encode_update([], Load())
        async for batch in batches:
            for request in (
                wire.decode_submit(command) for command in batch.commands if command.HasField("submit")
            ):
                left = request.prompt_length + request.sampling.max_tokens - len(request.tokens)
                events = [Token(request.id, request.tokens[-1] + 1 + step) for step in range(left)]
                events.append(Finished(request.id, FinishReason.LENGTH))
                yield wire.encode_update(events[:2] if self.after_two_tokens else events, Load())
                if self.after_two_tokens == "abort":
                    self.after_two_tokens = None
                    await context.abort(grpc.StatusCode.UNAVAILABLE, "going away")


@asynccontextmanager
async def routing_to(**groups):
    dispatcher, servers = Dispatcher(), []
    view = pb.ClusterView(models=[pb.ServedModel(max_context=99)])
    for name, replicas in groups.items():
        group = view.groups.add(status={"name": name, "role": "decode", "state": "ready"})
        for replica in replicas:
            servers.append(server := grpc.aio.server())
            rpc.add_ReplicaServiceServicer_to_server(replica, server)
            group.addresses.append(f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}")
            await server.start()
    dispatcher.fleet.update(view)
    try:
        async with asyncio.timeout(20):
            await dispatcher.wait_for_cluster()
            yield dispatcher
    finally:
        dispatcher.fleet.update(pb.ClusterView())
        await asyncio.gather(*(server.stop(None) for server in servers))


async def answer(dispatcher, after_a_burst=lambda: None):
    tokens = []
    with dispatcher.open([10], SamplingParams(max_tokens=5)) as stream:
        async for burst in stream:
            tokens += burst.token_ids
            after_a_burst()
        return tokens, stream.route.decode_replica


def test_a_lost_replicas_request_goes_on_in_another_group_not_on_its_stuck_peers():
    async def scenario():
        async with routing_to(
            a=[Replica("abort"), Replica("hang"), Replica("hang")], b=[Replica()]
        ) as dispatcher:
            assert await answer(dispatcher) == ([11, 12, 13, 14, 15], "b/0")

    asyncio.run(scenario())


def test_a_failed_groups_request_goes_straight_to_another_group():
    async def scenario():
        async with routing_to(a=[Replica("hang") for _ in range(4)], b=[Replica()]) as dispatcher:
            view = pb.ClusterView.FromString(dispatcher.fleet.view.SerializeToString())
            view.groups[0].status.state = "failed"
            assert await answer(dispatcher, lambda: dispatcher.fleet.update(view)) == (
                [11, 12, 13, 14, 15],
                "b/0",
            )

    asyncio.run(scenario())


def test_no_command_is_lost_after_a_reconnection(monkeypatch):
    monkeypatch.setattr(link, "_RECONNECT_SECONDS", 0.05)

    async def scenario():
        async with routing_to(a=[Replica("abort")], b=[Replica()]) as dispatcher:
            await answer(dispatcher)
            await dispatcher.wait_for_cluster()
            assert await answer(dispatcher) == ([11, 12, 13, 14, 15], "a/0")

    asyncio.run(scenario())
