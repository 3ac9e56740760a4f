"""The dispatcher and the replicas' servers, over gRPC."""

import asyncio
import time
from collections import Counter

import grpc
import pytest

from crossfeed.cluster.router import metrics
from crossfeed.cluster.router.dispatch import dispatcher
from crossfeed.cluster.router.policy.request import ChildRequest
from crossfeed.core.errors import ErrorCode, RequestError
from crossfeed.core.protocol.channels import token_metadata
from crossfeed.core.protocol.sampling import SamplingParams
from crossfeed.proto import replica_pb2 as pb
from crossfeed.proto.replica_pb2_grpc import ReplicaServiceStub
from tests.cluster.router.live import Cable, routing, until, view_of
from tests.cluster.router.toy import undisturbed

PROMPT, SAMPLING = [1, 2, 3, 4, 5], SamplingParams(max_tokens=40)
OUTPUT = undisturbed(PROMPT, SAMPLING)


def new_request():
    return ChildRequest("m", PROMPT, SAMPLING)


async def read(deltas):
    return [token async for delta in deltas for token in delta.token_ids]


def metric(name, **labels):
    return metrics.REGISTRY.get_sample_value(f"crossfeed_{name}", labels)


def test_a_replica_admits_no_call_without_the_clusters_token(start_engine):
    engine = start_engine()
    ((header, _),) = token_metadata()
    with grpc.insecure_channel(engine.server.address) as channel:
        stub = ReplicaServiceStub(channel)
        for metadata in (None, [(header, "another")]):
            with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
                stub.Wake(pb.WakeRequest(round=1), metadata=metadata)
            with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
                next(stub.Serve(iter([pb.Commands()]), metadata=metadata))
        stub.Wake(pb.WakeRequest(round=2), metadata=token_metadata())
    assert engine.woken == [2]


def test_silence_is_noticed_at_both_ends_and_the_replica_is_used_again_when_it_is_back(start_engine):
    cut_off, other = start_engine(), start_engine()
    cut_off.stop_after(3)

    async def scenario():
        async with (
            Cable(cut_off.server.address) as cable,
            routing(view_of(cable.address, other.server.address, failure_seconds=0.7)) as dispatcher,
        ):
            failovers = metric("failovers_total", cause="replica")
            with dispatcher.open([request := new_request()]) as stream:
                await until(lambda: dispatcher.status().groups[0].ranks[0].generated_tokens == 3)
                cable.connected.clear()
                assert await read(stream) == OUTPUT
                assert request.route.decode_replica == "decode-1/0"
                assert request.failovers == metric("failovers_total", cause="replica") - failovers == 1
            assert "cannot reach decode-0/0: silent for 0.7 s" in dispatcher.status().warnings[0]
            await until(lambda: not cut_off.load.pages_held)

            cut_off.go_on()
            cable.connected.set()
            await dispatcher.wait_for_cluster()
            other.stop()
            with dispatcher.open([request := new_request()]) as stream:
                assert await read(stream) == OUTPUT

    asyncio.run(scenario())


def test_neither_a_slow_step_nor_the_routers_own_stall_is_taken_for_a_failure(start_engine):
    engine = start_engine()
    engine.stop_after(3)

    async def scenario():
        async with routing(view_of(engine.server.address, failure_seconds=1.5)) as dispatcher:
            with dispatcher.open([request := new_request()]) as stream:
                await until(lambda: engine.load.generated_tokens == 3)
                await asyncio.sleep(1.7)
                time.sleep(1.7)  # noqa: ASYNC251
                await asyncio.sleep(0.2)
                engine.go_on()
                assert (await read(stream), request.failovers) == (OUTPUT, 0)

    asyncio.run(scenario())


def test_a_slow_reader_is_paused_and_loses_nothing(start_engine, monkeypatch):
    monkeypatch.setattr(dispatcher, "MAX_UNREAD_TOKENS", 10)
    engine = start_engine(max_running=1)
    engine.stop_after(15)

    async def scenario():
        async with routing(view_of(engine.server.address)) as dispatcher:
            with dispatcher.open([request := new_request()]) as slow:
                await until(lambda: engine.load.generated_tokens > 10 and not engine.load.running)
                engine.go_on()
                with dispatcher.open([ChildRequest("m", [9], SamplingParams(max_tokens=5))]) as quick:
                    assert len(await read(quick)) == 5
                assert engine.load.generated_tokens <= 20
                assert dispatcher.requests_by_model() == {"m": 1}
                assert (await read(slow), request.failovers) == (OUTPUT, 0)

    asyncio.run(scenario())


def test_a_cluster_scaled_to_zero_is_ready_and_holds_what_its_queue_takes(start_engine):
    view = view_of()
    view.status.controller.connected, view.router_settings = True, '{"max_queued": 1}'

    async def scenario():
        async with routing(view) as dispatcher:
            rejections, timed = metric("rejected_requests_total"), metric("queue_seconds_count")
            with dispatcher.open([new_request()]) as stream:
                with pytest.raises(RequestError) as refusal, dispatcher.open([new_request()]):
                    pass
                assert refusal.value.code is ErrorCode.RESOURCE_EXHAUSTED and refusal.value.retry_seconds
                assert dispatcher.take_traffic().held == metric("queued_requests") == 1
                dispatcher.update(view_of(start_engine().server.address))
                assert await read(stream) == OUTPUT
            assert (
                metric("rejected_requests_total") - rejections == metric("queue_seconds_count") - timed == 1
            )

    asyncio.run(scenario())


def test_during_a_rollout_models_are_chosen_by_their_ready_replicas(start_engine):
    view = view_of(*(start_engine().server.address for _ in range(4)))
    view.models.add(id="old", names=["m", "former"], max_context=100)
    view.groups[0].model = "old"

    def choices(dispatcher, *arguments):
        return Counter(dispatcher.choose_model(*arguments).id for _ in range(2000))

    async def scenario():
        async with routing(view) as dispatcher:
            assert 350 < choices(dispatcher, "m")["old"] < 650
            assert set(choices(dispatcher, "former")) == set(choices(dispatcher, "m", "old")) == {"old"}
            view.groups[0].status.state = "draining"
            dispatcher.update(view)
            assert set(choices(dispatcher)) == {"m"}
            with pytest.raises(RequestError, match="cannot be resumed"):
                dispatcher.choose_model("m", "older")

    asyncio.run(scenario())


def test_a_replicas_load_is_shown_on_its_first_rank(start_engine):
    view = view_of(start_engine(pages=7).server.address)
    view.groups[0].addresses.append(start_engine(pages=9).server.address)
    for pid in (1, 2, 3):
        view.groups[0].status.ranks.add(pid=pid)

    async def scenario():
        async with routing(view) as dispatcher:
            await until(lambda: sum(rank.pages_free for rank in dispatcher.status().groups[0].ranks) == 16)
            ranks = dispatcher.status().groups[0].ranks
            assert [(rank.pid, rank.pages_free) for rank in ranks] == [(0, 7), (1, 0), (2, 9), (3, 0)]
            assert metric("kv_pages", replica="decode-0/1", state="free") == 9

    asyncio.run(scenario())


def test_aborting_one_choice_frees_it_and_the_other_goes_on(start_engine):
    engine = start_engine()
    engine.stop_after(6)

    async def scenario():
        async with routing(view_of(engine.server.address)) as dispatcher:
            aborted, other = (ChildRequest("m", PROMPT, SAMPLING, index=index) for index in range(2))
            with dispatcher.open([aborted, other]) as deltas:
                await until(lambda: aborted.has_token)
                dispatcher.abort(aborted)
                await until(lambda: engine.load.running + engine.load.waiting == 1)
                engine.go_on()
                assert await read(deltas) == OUTPUT
            assert not dispatcher.requests_by_model()

    asyncio.run(scenario())


def test_a_lost_replica_leaves_no_writer_waiting(start_engine):
    engine = start_engine()

    async def scenario():
        async with routing(view_of(engine.server.address, failure_seconds=600)):
            (writer,) = (task for task in asyncio.all_tasks() if "request_iterator" in repr(task.get_coro()))
            engine.stop()
            await asyncio.wait([writer])  # asyncio logs an error for a task that is collected while it waits

    asyncio.run(scenario())
