"""What becomes of requests when groups fail, drain or switch."""

import random

import pytest

from crossfeed.cluster.router.policy.recovery import Disconnect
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
from tests.cluster.router.test_placement import PROMPT, world_with
from tests.cluster.router.toy import POISON, Crash, ToyExecutor, next_token, undisturbed
from tests.cluster.router.world import check_answer


def streaming(world, count=1, **options):
    flights = [world.open([first, *PROMPT], **{"max_tokens": 60, **options}) for first in range(count)]
    world.run(until=lambda: all(len(flight.answer) > 2 for flight in flights))
    return flights


def finish(world, *flights):
    world.run()
    for flight in flights:
        check_answer(flight)
    world.check_nothing_is_left()


def test_a_group_with_one_lost_replica_is_lost_as_a_whole():
    world = world_with("decode-0", replicas=3)
    flights = streaming(world, 3)
    world.add_group("decode-1")
    world.kill(world.node("decode-0/1"))
    finish(world, *flights)
    assert {(flight.decode_replica, flight.failovers) for flight in flights} == {("decode-1/0", 1)}


def test_a_stream_waits_for_a_replacement_and_never_takes_other_weights():
    world = world_with("decode-0")
    (flight,) = streaming(world)
    world.models = {"new": frozenset(Capability), **world.models}
    world.add_group("decode-1", model="new")
    world.kill(world.node("decode-0/0"))
    world.run()
    assert flight.held_since is not None
    world.serve(PROMPT, model="new")
    world.add_group("decode-2")
    world.change("decode-2", state=GroupState.DRAINING)
    finish(world, flight)


def test_a_stream_whose_weights_are_gone_fails_clearly():
    world = world_with("decode-0")
    (flight,) = streaming(world)
    world.models = {"new": frozenset(Capability)}
    world.add_group("decode-0", model="new")
    world.run()
    assert "no longer served" in str(flight.ending)


@pytest.mark.parametrize("heard", [True, False], ids=["after admission", "before it"])
def test_cached_tokens_are_those_of_the_undisturbed_run(heard):
    world = world_with("decode-0", "decode-1")
    home = world.serve(PROMPT).decode_replica
    flight = world.open([*PROMPT, 1], max_tokens=30)
    world.run(until=lambda: flight.answer or not heard)
    world.kill(world.node(home))
    finish(world, flight)
    assert (flight.failovers, flight.cached_tokens) == (1, 20)


def fail_reads(world, flight):
    node, sources = world.node("decode-0/0"), []
    while True:
        world.run(until=lambda: node.engine.transport.reads or flight.ending)
        if flight.ending:
            return sources
        if flight.prefill_replica not in (*sources, "decode-0/0"):
            sources.append(flight.prefill_replica)
        world.end_read(node, node.engine.transport.reads[0], fails=True)


@pytest.mark.parametrize("policy", ["auto", "always"])
@pytest.mark.parametrize("prefills, tried", [(1, 1), (3, 2)])
def test_a_failed_transfer_falls_back_to_another_prefill_and_then_to_decode(policy, prefills, tried):
    world = world_with("decode-0", *(f"prefill-{index}" for index in range(prefills)), remote_prefill=policy)
    flight = world.open(PROMPT)
    assert len(fail_reads(world, flight)) == tried == flight.failovers
    assert flight.prefill_replica == "decode-0/0"
    finish(world, flight)


def test_a_handoff_that_stalls_is_given_up():
    world = world_with("prefill-0", "decode-0")
    world.tamper = lambda message: [] if isinstance(message, KVTransferMessage) else [message]
    flight = world.open(PROMPT)
    world.run()
    assert len(flight.answer) == 1
    world.pass_time(60)
    finish(world, flight)


def test_the_first_token_may_come_from_decode():
    world = world_with("prefill-0", "decode-0")
    board, flight = world.boards[0], world.open(PROMPT)
    prefill, decode = board.fleet.replicas.values()
    attempt = flight.attempt.id
    board.hear(prefill, ReplicaUpdate([Admitted(attempt, 0)]), 1)
    board.hear(prefill, ReplicaUpdate([KVTransferMessage(attempt, b"")]), 3)
    board.hear(decode, ReplicaUpdate([Transferred(attempt, 9, 0.1)]), 7)
    board.hear(decode, ReplicaUpdate([TokenOutput(attempt, 5)]), 7)
    assert (flight.first_token, flight.answer, prefill.backlog, decode.backlog) == ((1, 2, 4), [5], 0, 0)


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
    replace_lost_groups(world, until=lambda: all(flight.ending for flight in [poison, *innocents]))
    assert poison.ending.code is ErrorCode.INTERNAL and "2 groups were lost" in str(poison.ending)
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
    flights = [world.open([first, *PROMPT], max_tokens=90) for first in (*range(12), 49, *range(12, 29))]
    poison = flights.pop(12)
    replace_lost_groups(world, lambda: all(f.ending for f in [poison, *flights]), replicas=replicas, **engine)
    assert (poison.ending.code, world.crashes) == (ErrorCode.INTERNAL, 2)
    assert sum(flight.failovers > 0 for flight in flights) > 8
    finish(world, *flights)


def test_a_suspect_starts_again_in_the_role_that_it_was_lost_in():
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
    assert [leg.suspect for leg in prompt.attempt.legs] == [True, False]  # it takes no turn on decode
    finish(world, stream, prompt)


@pytest.mark.parametrize("loss, in_turn", [(Disconnect.CRASH, 6), (Disconnect.SILENCE, 0)])
def test_only_the_streams_of_a_replica_that_crashed_wait_their_turn(loss, in_turn):
    world = world_with("decode-0", replicas=3, engine=BUSY)
    flights, board = streaming(world, 18), world.boards[0]
    lost = board.fleet.replicas["decode-0/1"]
    there = [flight for flight in flights if flight.decode_replica == lost.name]
    world.kill(world.node(lost.name))
    board.lose(lost, "gone", world.now, loss)
    assert [flight for flight in flights if flight.isolated] == there[:in_turn] and len(there) == 6
    world.add_group("decode-0", **BUSY)
    finish(world, *flights)


def test_a_stream_outlives_two_replicas_that_fall_silent():
    world = world_with("decode-0", "decode-1", "decode-2", engine={"step_tokens": 2})
    (flight,), board = streaming(world), world.boards[0]
    for _ in range(2):
        world.run(until=lambda: flight.attempt and flight.attempt.admitted_at is not None)
        lost = flight.attempt.legs[0].replica
        world.kill(world.node(lost.name))
        board.lose(lost, "silent", world.now, Disconnect.SILENCE)
        assert flight.ending is None
        world.flush(board)
    assert flight.losses == 2
    finish(world, flight)


def test_new_requests_pass_the_suspects_but_leave_them_their_room():
    world = world_with("decode-0", engine=BUSY)
    suspects = streaming(world, 8)
    world.kill(world.node("decode-0/0"))
    world.run()
    new = [world.open([first, *PROMPT]) for first in range(20, 30)]
    world.add_group("decode-0", **BUSY | {"max_running": 8})  # it takes ten
    world.run(until=lambda: suspects[0].attempt)
    assert [sum(flight.attempt is not None for flight in some) for some in (suspects, new)] == [1, 2]
    finish(world, *suspects, *new)


@pytest.mark.parametrize("groups", [["decode-0"], ["decode-0", "decode-1"]], ids="+".join)
def test_two_routers_never_try_their_suspects_on_a_group_at_once(groups):
    world = world_with(*groups, routers=2, replicas=2, engine=BUSY)
    flights = [world.open([first, *PROMPT], 90, router=first // 12) for first in range(24)]
    world.run(until=lambda: all(len(flight.answer) > 2 for flight in flights))
    world.kill(world.node("decode-0/0"))
    order, tried = random.Random(0), set()

    def choose(actions):
        legs = {f: f.attempt.legs[0] for f in flights if f.attempt and f.isolated}
        assert len({leg.replica.group.spec.name for leg in legs.values()}) == len(legs)
        tried.update(legs)
        return order.choice(actions)

    world.run(choose=choose)
    world.add_group("decode-0", 2, **BUSY)
    for board in world.boards * 20:  # their clocks tick apart
        world.run(choose=choose)
        board.tick(world.now)
        world.flush(board)
    assert {flights.index(flight) // 12 for flight in tried} == {0, 1}
    finish(world, *flights)


def test_the_gap_between_two_of_another_routers_turns_is_not_taken():
    world = world_with("decode-0", "decode-1")
    (flight,), board = streaming(world), world.boards[0]
    lost, other = sorted(board.fleet.replicas.values(), key=lambda r: r.name != flight.decode_replica)
    for replica in (lost, other):
        board.hear(
            replica, ReplicaUpdate([], other_routers=RouterLoad(requests=1, poison_candidates=1)), world.now
        )
    board.lose(lost, "gone", world.now)
    for _ in range(5):
        board.tick(world.now)
    board.hear(other, ReplicaUpdate([], other_routers=RouterLoad(requests=1)), world.now)
    assert flight.attempt is None
    for _ in range(5):
        board.tick(world.now)
    assert flight.attempt


@pytest.mark.parametrize("theirs", [0, 1])
def test_a_suspect_is_not_convicted_beside_another_routers(theirs):
    world = world_with("decode-0", engine={"step_tokens": 2})
    (flight,) = streaming(world)
    world.kill(world.node("decode-0/0"))
    world.run()
    world.add_group("decode-0", step_tokens=2)
    world.run(until=lambda: flight.attempt and flight.attempt.admitted_at is not None)
    board, replica = world.boards[0], flight.attempt.decode.replica
    board.hear(
        replica, ReplicaUpdate([], other_routers=RouterLoad(requests=1, poison_candidates=theirs)), world.now
    )
    board.lose(replica, "gone", world.now)
    assert isinstance(flight.ending, RequestError) == (not theirs)


def test_the_prompts_of_a_wide_group_are_tried_in_turn_after_one_loss():
    world = world_with("decode-0", replicas=8)
    flights = [world.open([first, *PROMPT * 8]) for first in range(7)]
    poison = world.open([*PROMPT * 3, POISON])
    replace_lost_groups(world, lambda: poison.ending, replicas=8)
    assert (poison.ending.code, world.crashes) == (ErrorCode.INTERNAL, 2)
    finish(world, *flights)


def test_a_stream_that_two_groups_accuse_is_failed_whoever_ran_beside_it():
    world = world_with("decode-0", engine={"max_running": 16, "pages": 999, "step_tokens": 999})
    poison, *others = streaming(world, 10)
    board = world.boards[0]
    for _ in range(2):
        world.run(until=lambda: poison.attempt and board.fleet.replicas["decode-0/0"].connected)
        board.hear(
            poison.attempt.decode.replica, ReplicaUpdate([NonFiniteLogits(poison.attempt.id)]), world.now
        )
        world.kill(world.node("decode-0/0"))
        world.run()
        assert not any(flight.losses for flight in others)
        world.add_group("decode-0", max_running=16, pages=999, step_tokens=999)
    assert "2 groups were lost" in str(poison.ending)
    finish(world, *others)


def test_a_stream_that_goes_on_between_losses_outlives_any_number():
    world = world_with("decode-0")
    (flight,) = streaming(world, max_tokens=200)
    for _ in range(8):
        world.kill(world.node("decode-0/0"))
        world.run()
        world.add_group("decode-0")
        world.run(until=lambda: not flight.losses)
    finish(world, flight)
    assert flight.failovers == 8


def test_a_draining_groups_streams_move_a_few_at_a_time():
    world = world_with("decode-0", engine={"max_running": 16, "pages": 1000, "step_tokens": 64})
    flights = streaming(world, 10, max_tokens=150)
    world.add_group("decode-1", max_running=16, pages=1000, step_tokens=64)
    world.run(until=lambda: not world.behind and world.boards[0].fleet.count("m", Role.DECODE) == 2)
    world.change("decode-0", state=GroupState.DRAINING)
    for moved in (4, 8, 10):
        world.run(until=lambda: not world.behind and all(flight.attempt.tokens == 2 for flight in flights))
        assert sum(flight.decode_replica == "decode-1/0" for flight in flights) == moved
        world.pass_time(0.1)
    finish(world, *flights)
    assert not any(flight.failovers for flight in flights)


def test_with_nowhere_to_go_streams_finish_on_a_draining_group_and_new_requests_wait():
    world = world_with("decode-0")
    (flight,) = streaming(world)
    world.change("decode-0", state=GroupState.DRAINING)
    world.run(until=lambda: not world.behind)
    new = world.open(PROMPT)
    world.run()
    assert (flight.attempts, flight.ending, new.attempts) == (1, "length", 0)


def test_draining_prefill_ends_what_it_began_and_hands_on_its_queue():
    world = world_with("prefill-0", "decode-0", engine={"pages": 200})
    begun, queued = (world.open([first, *PROMPT * 10]) for first in range(2))
    world.add_group("prefill-1")
    world.run(until=lambda: begun.attempt.decode and world.boards[0].fleet.count("m", Role.PREFILL) == 2)
    world.change("prefill-0", state=GroupState.DRAINING)
    finish(world, begun, queued)
    assert (begun.prefill_replica, begun.attempts, queued.prefill_replica) == (
        "prefill-0/0",
        1,
        "prefill-1/0",
    )


def test_a_switched_group_keeps_its_link_and_its_cache():
    world = world_with("prefill-0", "decode-0")
    world.serve(PROMPT)
    wires = list(world.wires)
    world.change("prefill-0", role=Role.DECODE)
    world.change("decode-0", role=Role.PREFILL)
    world.run()
    flight = world.serve(PROMPT)
    assert (flight.prefill_replica, flight.decode_replica, flight.cached_tokens) == (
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
        ({"sampling": SamplingParams(5), "answer": [1]}, "resume_seed"),
    ]:
        with pytest.raises(RequestError, match=f"lacks: {lacks}$") as refusal:
            world.open(PROMPT, **options)
        assert refusal.value.code is ErrorCode.FAILED_PRECONDITION


def test_a_request_that_cannot_be_resumed_is_neither_split_nor_moved_and_fails_clearly():
    world = world_with("prefill-0", "decode-0", "decode-1", capabilities=frozenset())
    (flight,) = streaming(world, sampling=SamplingParams(60, temperature=0, presence_penalty=1))
    world.change("decode-0", state=GroupState.DRAINING)
    world.run(until=lambda: not world.behind)
    assert not world.boards[0].pause(flight)
    assert (flight.prefill_replica, flight.attempts) == ("decode-0/0", 1)
    world.kill(world.node("decode-0/0"))
    world.run()
    assert "the engine lacks: resume_penalties" in str(flight.ending)


@pytest.mark.parametrize("sent", [3, 6])
def test_another_routers_answer_is_continued(sent):
    world = world_with("prefill-0", "decode-0")
    flight = world.serve(PROMPT, answer=undisturbed(PROMPT, SamplingParams(6))[:sent])
    assert flight.generated == 6 - sent


def test_groups_that_are_lost_together_convict_nobody():
    world = world_with(*(f"decode-{index}" for index in range(8)))
    (flight,) = streaming(world)
    board = world.boards[0]
    for _ in range(7):
        world.kill(world.node(flight.decode_replica))
        board.lose(board.fleet.replicas[flight.decode_replica], "its node died", world.now)
    world.flush(board)
    finish(world, flight)
    assert flight.failovers == 7


@pytest.mark.parametrize("started", [[], ["prefill-1"], ["decode-1"]], ids=str)
def test_a_request_does_not_wait_for_a_release_that_was_reverted(started):
    world = world_with(*started, remote_prefill="always")
    flight = world.open(PROMPT)
    world.models = {"former": frozenset(Capability), **world.models}
    world.add_group("decode-0", model="former")
    world.run()
    assert isinstance(flight.ending, ModelReplaced)


@pytest.mark.parametrize("lost, length", [(False, 100), (True, 64 - 22)], ids=["drained", "lost"])
def test_a_smaller_context_cuts_an_answer_short_only_if_its_group_is_lost(lost, length):
    world = world_with("decode-0")
    (flight,) = streaming(world, max_tokens=100)
    world.contexts = {"m": 64}
    world.add_group("decode-1", pages=16)
    world.run(until=lambda: world.boards[0].fleet.count("m", Role.DECODE) == 2)
    world.change("decode-0", state=GroupState.FAILED if lost else GroupState.DRAINING)
    world.run()
    assert (flight.ending, flight.answer) == (
        "length",
        undisturbed(flight.order.prompt, SamplingParams(length)),
    )
