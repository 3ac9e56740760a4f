"""What becomes of requests when groups fail, drain or switch."""

import random

import pytest

from crossfeed.cluster.router.policy.failover import Disconnect
from crossfeed.cluster.router.policy.request import AttemptStatus
from crossfeed.core.errors import ErrorCode, ModelReplaced, RequestError
from crossfeed.core.protocol.events import (
    Admitted,
    KVTransferMessage,
    NonFiniteLogits,
    ReplicaUpdate,
    RouterLoad,
    TokenOutput,
    Transferred,
)
from crossfeed.core.protocol.roles import Capability, GroupState, Role
from crossfeed.core.protocol.sampling import SamplingParams
from tests.cluster.router.test_routing_policy import PROMPT, world_with
from tests.cluster.router.toy import POISON, Crash, ToyExecutor, next_token, undisturbed
from tests.cluster.router.world import check_output


def streaming(world, count=1, **options):
    requests = [world.open([first, *PROMPT], **{"max_tokens": 60, **options}) for first in range(count)]
    world.run(until=lambda: all(len(request.output_ids) > 2 for request in requests))
    return requests


def finish(world, *requests):
    world.run()
    for request in requests:
        check_output(request)
    world.check_nothing_is_left()


def test_a_group_with_one_lost_replica_is_lost_as_a_whole():
    world = world_with("decode-0", replicas=3)
    requests = streaming(world, 3)
    world.add_group("decode-1")
    world.kill(world.node("decode-0/1"))
    finish(world, *requests)
    assert {(request.decode_replica, request.failovers) for request in requests} == {("decode-1/0", 1)}


def test_a_stream_waits_for_a_replacement_and_never_takes_other_weights():
    world = world_with("decode-0")
    (request,) = streaming(world)
    world.models = {"new": frozenset(Capability), **world.models}
    world.add_group("decode-1", model="new")
    world.kill(world.node("decode-0/0"))
    world.run()
    assert request.queued_at is not None
    world.serve(PROMPT, model="new")
    world.add_group("decode-2")
    world.change("decode-2", state=GroupState.DRAINING)
    finish(world, request)


def test_a_stream_whose_weights_are_gone_fails_clearly():
    world = world_with("decode-0")
    (request,) = streaming(world)
    world.models = {"new": frozenset(Capability)}
    world.add_group("decode-0", model="new")
    world.run()
    assert "no longer served" in str(request.outcome)


@pytest.mark.parametrize("heard", [True, False], ids=["after admission", "before it"])
def test_cached_tokens_are_those_of_the_undisturbed_run(heard):
    world = world_with("decode-0", "decode-1")
    home = world.serve(PROMPT).decode_replica
    request = world.open([*PROMPT, 1], max_tokens=30)
    world.run(until=lambda: request.output_ids or not heard)
    world.kill(world.node(home))
    finish(world, request)
    assert (request.failovers, request.cached_tokens) == (1, 20)


def fail_reads(world, request):
    node, sources = world.node("decode-0/0"), []
    while True:
        world.run(until=lambda: node.engine.transport.reads or request.outcome)
        if request.outcome:
            return sources
        if request.prefill_replica not in (*sources, "decode-0/0"):
            sources.append(request.prefill_replica)
        world.end_read(node, node.engine.transport.reads[0], fails=True)


@pytest.mark.parametrize("policy", ["auto", "always"])
@pytest.mark.parametrize("prefills, tried", [(1, 1), (3, 2)])
def test_a_failed_transfer_falls_back_to_another_prefill_and_then_to_decode(policy, prefills, tried):
    world = world_with("decode-0", *(f"prefill-{index}" for index in range(prefills)), remote_prefill=policy)
    request = world.open(PROMPT)
    assert len(fail_reads(world, request)) == tried == request.failovers
    assert request.prefill_replica == "decode-0/0"
    finish(world, request)


def test_a_handoff_that_stalls_is_given_up():
    world = world_with("prefill-0", "decode-0")
    world.tamper = lambda message: [] if isinstance(message, KVTransferMessage) else [message]
    request = world.open(PROMPT)
    world.run()
    assert len(request.output_ids) == 1
    world.pass_time(60)
    finish(world, request)


def test_the_first_token_may_come_from_decode():
    world = world_with("prefill-0", "decode-0")
    core, request = world.cores[0], world.open(PROMPT)
    prefill, decode = core._registry.replicas.values()
    attempt = request.attempt.id
    core.on_update(prefill, ReplicaUpdate([Admitted(attempt, 0)]), 1)
    core.on_update(prefill, ReplicaUpdate([KVTransferMessage(attempt, b"")]), 3)
    core.on_update(decode, ReplicaUpdate([Transferred(attempt, 9, 0.1)]), 7)
    core.on_update(decode, ReplicaUpdate([TokenOutput(attempt, 5)]), 7)
    assert (request.ttft, request.output_ids, prefill.backlog, decode.backlog) == ((1, 2, 4), [5], 0, 0)


def replace_lost_groups(world, until, **options):
    while not until():
        world.run()
        world.pass_time(10)
        for name in world.specs:
            if any(node.engine.dead for node in world.node(f"{name}/0").group):
                world.add_group(name, **options)
        assert world.crashes < 10


@pytest.mark.parametrize(
    "groups", [["decode-0"], ["decode-0", "decode-1"], ["prefill-0", "decode-0"]], ids="+".join
)
def test_a_request_that_kills_twice_is_failed_and_its_neighbours_are_not(groups):
    world = world_with(*groups)
    innocents = streaming(world, 2)
    poison = world.open([*PROMPT, *PROMPT, POISON])
    world.run(until=lambda: poison.attempt.admitted_at is not None)
    innocents += [world.open([first, *PROMPT]) for first in (7, 8)]
    replace_lost_groups(world, until=lambda: all(request.outcome for request in [poison, *innocents]))
    assert poison.outcome.code is ErrorCode.INTERNAL and "2 groups were lost" in str(poison.outcome)
    assert world.crashes == 2
    finish(world, *innocents)


def poison_at_60(tokens, model):
    return POISON if tokens[0] == 49 and len(tokens) == 60 else next_token(tokens, model)


def compute_but_crash_in_decoding(executor, work, pages, compute=ToyExecutor.compute):
    """The same tokens do no harm in a prompt."""
    request = work.sequence.request
    if request.tokens[0] == 49 and work.position >= max(len(request.tokens), 60):
        raise Crash
    return compute(executor, work, pages)


BUSY = {"max_running": 32, "pages": 999, "step_tokens": 64}


@pytest.mark.parametrize("only_decoding", [False, True], ids=["at a token", "only in decoding"])
@pytest.mark.parametrize("replicas", [1, 3])
@pytest.mark.parametrize(
    "groups", [["decode-0"], ["decode-0", "decode-1"], ["prefill-0", "decode-0", "decode-1"]], ids="+".join
)
def test_a_crash_that_names_no_request_costs_two_busy_groups(groups, replicas, only_decoding, monkeypatch):
    if only_decoding:
        monkeypatch.setattr(ToyExecutor, "compute", compute_but_crash_in_decoding)
    engine = BUSY | {"rule": next_token if only_decoding else poison_at_60}
    world = world_with(*groups, replicas=replicas, engine=engine)
    requests = [world.open([first, *PROMPT], max_tokens=90) for first in (*range(12), 49, *range(12, 29))]
    poison = requests.pop(12)
    replace_lost_groups(
        world, lambda: all(f.outcome for f in [poison, *requests]), replicas=replicas, **engine
    )
    assert (poison.outcome.code, world.crashes) == (ErrorCode.INTERNAL, 2)
    assert sum(request.failovers > 0 for request in requests) > 8
    finish(world, *requests)


def test_a_poison_candidate_starts_again_in_the_role_that_it_was_lost_in():
    world = world_with("prefill-0", "decode-0", engine=BUSY | {"step_tokens": 8}, remote_prefill="always")
    (stream,) = streaming(world, max_tokens=400)
    prompt = world.open(PROMPT * 8)
    world.run(until=lambda: prompt.attempt.admitted_at is not None)
    for name in ("prefill-0", "decode-0"):
        world.kill(world.node(f"{name}/0"))
    world.run()
    for name in ("prefill-0", "decode-0"):
        world.add_group(name, **BUSY | {"step_tokens": 8})
    world.run(until=lambda: prompt.attempt and prompt.attempt.decode and stream.attempt)
    assert (stream.prefill_replica, prompt.prefill_replica) == ("decode-0/0", "prefill-0/0")
    # It is no candidate on decode, whose one candidate, if any, is the stream.
    candidates = [replica.own.poison_candidates for replica in prompt.attempt.replicas]
    assert candidates == [1, stream.attempt.poison_candidate]
    finish(world, stream, prompt)


@pytest.mark.parametrize("loss, num_isolated", [(Disconnect.CRASH, 6), (Disconnect.TIMEOUT, 0)])
def test_only_the_streams_of_a_replica_that_crashed_are_isolated(loss, num_isolated):
    world = world_with("decode-0", replicas=3, engine=BUSY)
    requests, core = streaming(world, 18), world.cores[0]
    lost = core._registry.replicas["decode-0/1"]
    there = [request for request in requests if request.decode_replica == lost.name]
    world.kill(world.node(lost.name))
    core.on_disconnect(lost, "gone", world.now, loss)
    assert [request for request in requests if request.needs_isolation] == there[:num_isolated] and len(
        there
    ) == 6
    world.add_group("decode-0", **BUSY)
    finish(world, *requests)


def test_a_stream_outlives_two_replicas_that_fall_silent():
    world = world_with("decode-0", "decode-1", "decode-2", engine={"step_tokens": 2})
    (request,), core = streaming(world), world.cores[0]
    for _ in range(2):
        world.run(until=lambda: request.attempt and request.attempt.admitted_at is not None)
        lost = request.attempt.first_replica
        world.kill(world.node(lost.name))
        core.on_disconnect(lost, "silent", world.now, Disconnect.TIMEOUT)
        assert request.outcome is None
        world.flush(core)
    assert request.lost_groups == 2
    finish(world, request)


def test_new_requests_pass_the_poison_candidates_but_leave_them_their_room():
    world = world_with("decode-0", engine=BUSY)
    candidates = streaming(world, 8)
    world.kill(world.node("decode-0/0"))
    world.run()
    new = [world.open([first, *PROMPT]) for first in range(20, 30)]
    world.add_group("decode-0", **BUSY | {"max_running": 8})  # it takes ten
    world.run(until=lambda: candidates[0].attempt)
    assert [sum(request.attempt is not None for request in some) for some in (candidates, new)] == [1, 2]
    finish(world, *candidates, *new)


@pytest.mark.parametrize("groups", [["decode-0"], ["decode-0", "decode-1"]], ids="+".join)
def test_two_routers_never_isolate_requests_on_a_group_at_once(groups):
    world = world_with(*groups, routers=2, replicas=2, engine=BUSY)
    requests = [world.open([first, *PROMPT], 90, router=first // 12) for first in range(24)]
    world.run(until=lambda: all(len(request.output_ids) > 2 for request in requests))
    world.kill(world.node("decode-0/0"))
    order, tried = random.Random(0), set()

    def choose(actions):
        isolated = {f: f.attempt.first_replica for f in requests if f.attempt and f.needs_isolation}
        assert len({replica.group.spec.name for replica in isolated.values()}) == len(isolated)
        tried.update(isolated)
        return order.choice(actions)

    world.run(choose=choose)
    world.add_group("decode-0", 2, **BUSY)
    for core in world.cores * 20:  # their clocks tick apart
        world.run(choose=choose)
        core.tick(world.now)
        world.flush(core)
    assert {requests.index(request) // 12 for request in tried} == {0, 1}
    finish(world, *requests)


def test_the_gap_between_two_of_another_routers_isolated_requests_is_not_taken():
    world = world_with("decode-0", "decode-1")
    (request,), core = streaming(world), world.cores[0]
    lost, other = sorted(core._registry.replicas.values(), key=lambda r: r.name != request.decode_replica)
    for replica in (lost, other):
        core.on_update(
            replica, ReplicaUpdate([], other_routers=RouterLoad(requests=1, poison_candidates=1)), world.now
        )
    core.on_disconnect(lost, "gone", world.now)
    for _ in range(5):
        core.tick(world.now)
    core.on_update(other, ReplicaUpdate([], other_routers=RouterLoad(requests=1)), world.now)
    assert request.attempt is None
    for _ in range(5):
        core.tick(world.now)
    assert request.attempt


@pytest.mark.parametrize("theirs", [0, 1])
def test_a_poison_candidate_is_not_failed_beside_another_routers(theirs):
    world = world_with("decode-0", engine={"step_tokens": 2})
    (request,) = streaming(world)
    world.kill(world.node("decode-0/0"))
    world.run()
    world.add_group("decode-0", step_tokens=2)
    world.run(until=lambda: request.attempt and request.attempt.admitted_at is not None)
    core, replica = world.cores[0], request.attempt.decode
    core.on_update(
        replica, ReplicaUpdate([], other_routers=RouterLoad(requests=1, poison_candidates=theirs)), world.now
    )
    core.on_disconnect(replica, "gone", world.now)
    assert isinstance(request.outcome, RequestError) == (not theirs)


def test_the_prompts_of_a_wide_group_are_isolated_after_one_loss():
    world = world_with("decode-0", replicas=8)
    requests = [world.open([first, *PROMPT * 8]) for first in range(7)]
    poison = world.open([*PROMPT * 3, POISON])
    replace_lost_groups(world, lambda: poison.outcome, replicas=8)
    assert (poison.outcome.code, world.crashes) == (ErrorCode.INTERNAL, 2)
    finish(world, *requests)


def test_a_stream_with_non_finite_logits_on_two_groups_is_failed_whoever_ran_beside_it():
    world = world_with("decode-0", engine={"max_running": 16, "pages": 999, "step_tokens": 999})
    poison, *others = streaming(world, 10)
    core = world.cores[0]
    for _ in range(2):
        world.run(until=lambda: poison.attempt and core._registry.replicas["decode-0/0"].connected)
        core.on_update(poison.attempt.decode, ReplicaUpdate([NonFiniteLogits(poison.attempt.id)]), world.now)
        world.kill(world.node("decode-0/0"))
        world.run()
        assert not any(request.lost_groups for request in others)
        world.add_group("decode-0", max_running=16, pages=999, step_tokens=999)
    assert "2 groups were lost" in str(poison.outcome)
    finish(world, *others)


def test_a_stream_that_goes_on_between_losses_outlives_any_number():
    world = world_with("decode-0")
    (request,) = streaming(world, max_tokens=200)
    for _ in range(8):
        world.kill(world.node("decode-0/0"))
        world.run()
        world.add_group("decode-0")
        world.run(until=lambda: not request.lost_groups)
    finish(world, request)
    assert request.failovers == 8


def test_a_draining_groups_streams_move_a_few_at_a_time():
    world = world_with("decode-0", engine={"max_running": 16, "pages": 1000, "step_tokens": 64})
    requests = streaming(world, 10, max_tokens=150)
    world.add_group("decode-1", max_running=16, pages=1000, step_tokens=64)
    world.run(until=lambda: not world.behind and world.cores[0]._registry.count("m", Role.DECODE) == 2)
    world.change("decode-0", state=GroupState.DRAINING)
    for moved in (4, 8, 10):
        world.run(
            until=lambda: (
                not world.behind
                and all(request.attempt.status is AttemptStatus.DECODING for request in requests)
            )
        )
        assert sum(request.decode_replica == "decode-1/0" for request in requests) == moved
        world.pass_time(0.1)
    finish(world, *requests)
    assert not any(request.failovers for request in requests)


def test_with_nowhere_to_go_streams_finish_on_a_draining_group_and_new_requests_wait():
    world = world_with("decode-0")
    (request,) = streaming(world)
    world.change("decode-0", state=GroupState.DRAINING)
    world.run(until=lambda: not world.behind)
    new = world.open(PROMPT)
    world.run()
    assert (request.num_attempts, request.outcome, new.num_attempts) == (1, "length", 0)


def test_draining_prefill_ends_what_it_began_and_hands_on_its_queue():
    world = world_with("prefill-0", "decode-0", engine={"pages": 200})
    begun, queued = (world.open([first, *PROMPT * 10]) for first in range(2))
    world.add_group("prefill-1")
    world.run(until=lambda: begun.attempt.decode and world.cores[0]._registry.count("m", Role.PREFILL) == 2)
    world.change("prefill-0", state=GroupState.DRAINING)
    finish(world, begun, queued)
    assert (begun.prefill_replica, begun.num_attempts, queued.prefill_replica) == (
        "prefill-0/0",
        1,
        "prefill-1/0",
    )


def test_a_switched_group_keeps_its_stream_and_its_cache():
    world = world_with("prefill-0", "decode-0")
    world.serve(PROMPT)
    wires = list(world.wires)
    world.change("prefill-0", role=Role.DECODE)
    world.change("decode-0", role=Role.PREFILL)
    world.run()
    request = world.serve(PROMPT)
    assert (request.prefill_replica, request.decode_replica, request.cached_tokens) == (
        "prefill-0/0",
        "prefill-0/0",
        20,
    )
    assert world.wires == wires


def test_what_an_engine_lacks_is_refused():
    world = world_with("decode-0", capabilities=frozenset())
    for options, lacks in [
        ({"sampling": SamplingParams(5, grammar="g")}, "grammar"),
        ({"sampling": SamplingParams(5, prompt_logprobs=0)}, "prompt_logprobs"),
        ({"sampling": SamplingParams(5), "output_ids": [1]}, "resume_seed"),
    ]:
        with pytest.raises(RequestError, match=f"lacks: {lacks}$") as refusal:
            world.open(PROMPT, **options)
        assert refusal.value.code is ErrorCode.FAILED_PRECONDITION


def test_a_request_that_cannot_be_resumed_is_neither_disaggregated_nor_migrated_and_fails_clearly():
    world = world_with("prefill-0", "decode-0", "decode-1", capabilities=frozenset())
    (request,) = streaming(world, sampling=SamplingParams(60, temperature=0, presence_penalty=1))
    world.change("decode-0", state=GroupState.DRAINING)
    world.run(until=lambda: not world.behind)
    assert not world.cores[0].pause(request)
    assert (request.prefill_replica, request.num_attempts) == ("decode-0/0", 1)
    world.kill(world.node("decode-0/0"))
    world.run()
    assert "the engine lacks: resume_penalties" in str(request.outcome)


@pytest.mark.parametrize("sent", [3, 6])
def test_another_routers_output_is_continued(sent):
    world = world_with("prefill-0", "decode-0")
    request = world.serve(PROMPT, output_ids=undisturbed(PROMPT, SamplingParams(6))[:sent])
    assert request.num_generated == 6 - sent


def test_groups_that_are_lost_together_fail_no_request():
    world = world_with(*(f"decode-{index}" for index in range(8)))
    (request,) = streaming(world)
    core = world.cores[0]
    for _ in range(7):
        world.kill(world.node(request.decode_replica))
        core.on_disconnect(core._registry.replicas[request.decode_replica], "its node died", world.now)
    world.flush(core)
    finish(world, request)
    assert request.failovers == 7


@pytest.mark.parametrize("started", [[], ["prefill-1"], ["decode-1"]], ids=str)
def test_a_request_does_not_wait_for_a_release_that_was_reverted(started):
    world = world_with(*started, remote_prefill="always")
    request = world.open(PROMPT)
    world.models = {"former": frozenset(Capability), **world.models}
    world.add_group("decode-0", model="former")
    world.run()
    assert isinstance(request.outcome, ModelReplaced)


@pytest.mark.parametrize("lost, length", [(False, 100), (True, 64 - 22)], ids=["drained", "lost"])
def test_a_smaller_context_cuts_an_output_short_only_if_its_group_is_lost(lost, length):
    world = world_with("decode-0")
    (request,) = streaming(world, max_tokens=100)
    world.contexts = {"m": 64}
    world.add_group("decode-1", pages=16)
    world.run(until=lambda: world.cores[0]._registry.count("m", Role.DECODE) == 2)
    world.change("decode-0", state=GroupState.FAILED if lost else GroupState.DRAINING)
    world.run()
    assert (request.outcome, request.output_ids) == (
        "length",
        undisturbed(request.prompt, SamplingParams(length)),
    )
