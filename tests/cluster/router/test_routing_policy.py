"""Where requests go."""

import random
from collections import Counter

import pytest

from crossfeed.cluster.router.dispatch.view import group_statuses
from crossfeed.cluster.router.policy.cache_index import Prefix
from crossfeed.cluster.router.policy.replica_registry import GroupEntry, GroupSpec
from crossfeed.cluster.router.policy.scoring import COMPUTE_WEIGHT, pick
from crossfeed.core.errors import ErrorCode, RequestError
from crossfeed.core.protocol.events import ReplicaLoad, ReplicaUpdate, RouterLoad
from crossfeed.core.protocol.roles import GroupState, Role
from crossfeed.proto.control_pb2 import ClusterView
from tests.cluster.router.world import World, check_output

PROMPT = list(range(21))


def world_with(*groups, replicas=1, engine=None, **options):
    world = World(**options)
    for name in groups:
        world.add_group(name, replicas, **(engine or {}))
    world.run()
    return world


def test_a_prompt_goes_where_its_prefix_is_cached_and_others_spread_out():
    world = world_with("decode-0", replicas=4)
    prompts = [[first, *PROMPT] for first in range(4)]
    homes = [world.serve(prompt).decode_replica for prompt in prompts]
    assert len(set(homes)) == 4
    for prompt, home in reversed(list(zip(prompts, homes, strict=True))):
        again = world.serve([*prompt, 7])
        assert (again.decode_replica, again.cached_tokens) == (home, 20)


def test_another_salt_is_not_drawn_to_a_cache_that_it_cannot_use():
    world = world_with("decode-0", replicas=2)
    first, second = (world.serve(PROMPT, cache_salt=salt) for salt in (b"a", b"b"))
    assert second.cached_tokens == 0 and second.decode_replica != first.decode_replica


def test_a_shared_prefix_overloads_no_replica():
    world = world_with("decode-0", replicas=8, engine={"max_running": 500, "pages": 4000})
    prefix = [token % 50 for token in range(8000)]
    world.cores[0]._registry.replicas["decode-0/3"].cache.keys.update(Prefix(prefix, b"")[4, 0])
    requests = [world.open(prefix) for _ in range(120)]
    counts = Counter(request.decode_replica for request in requests)
    assert counts.most_common(1)[0][0] == "decode-0/3"
    assert counts["decode-0/3"] <= 1.2 * 120 / 8 + 5


def test_a_straggler_gets_its_speeds_share_whatever_it_has_cached_and_the_rest_once_it_has_recovered():
    world = world_with("decode-0", replicas=2, engine={"max_running": 500, "pages": 4000})
    assert world.serve(PROMPT).decode_replica == "decode-0/0"
    world.change("decode-0", slowdowns={0: 10})
    world.run()
    counts = Counter(world.open(PROMPT).decode_replica for _ in range(44))
    assert counts == {"decode-0/0": 4, "decode-0/1": 40}
    world.change("decode-0", slowdowns={})
    world.run()
    assert {world.open(PROMPT).decode_replica for _ in range(2)} == {"decode-0/0", "decode-0/1"}


def test_a_straggler_serves_when_no_other_replica_has_room():
    world = world_with("decode-0", replicas=2)
    world.change("decode-0", slowdowns={0: 10})
    world.run()
    assert Counter(world.open(PROMPT).decode_replica for _ in range(12)) == {"decode-0/0": 6, "decode-0/1": 6}


def test_pick_finds_the_lowest_score_without_looking_at_every_cache():
    rng = random.Random(0)
    for _ in range(200):
        replicas = GroupEntry(GroupSpec("g", Role.DECODE, GroupState.READY, "m", ("",) * 12, 4, 0)).replicas
        prefix, scores = Prefix(list(range(101)), b""), {}
        for replica in replicas:
            pages, backlog = rng.choice([0, 25, rng.randint(0, 25)]), rng.randint(0, 400)
            replica.cache.keys.update(prefix[replica.paging][:pages])
            replica.set_load(ReplicaLoad(pages_free=1000), RouterLoad(prompt_tokens=backlog))
            scores[replica, 4 * pages] = backlog - COMPUTE_WEIGHT * 4 * pages
        assert scores[pick(replicas, prefix, COMPUTE_WEIGHT)] == min(scores.values())


def test_a_replica_that_is_short_of_pages_is_passed_over():
    replicas = GroupEntry(GroupSpec("g", Role.DECODE, GroupState.READY, "m", ("", ""), 4, 0)).replicas
    replicas[0].set_load(ReplicaLoad(pages_free=2, pages_held=998), RouterLoad(requests=1))
    replicas[1].set_load(ReplicaLoad(pages_free=900, pages_held=100), RouterLoad(requests=2))
    assert pick(replicas, Prefix(list(range(200)), b""), COMPUTE_WEIGHT).replica is replicas[1]


def test_other_routers_requests_count():
    world = world_with("decode-0", replicas=2, routers=2)
    first = world.open(PROMPT, max_tokens=100, router=0)
    world.run(until=lambda: len(first.output_ids) > 10)
    assert world.open([1], router=1).decode_replica != first.decode_replica


def predicted_hit(world, prompt):
    replica = world.cores[0]._registry.replicas["decode-0/0"]
    return 4 * replica.cache.count_pages(Prefix(prompt, b"")[4, 0])


def test_the_index_forgets_a_replica_that_restarted_in_place():
    world = world_with("decode-0")
    world.serve(PROMPT)
    assert predicted_hit(world, PROMPT) == 20
    world.kill(world.node("decode-0/0"))
    world.add_group("decode-0")
    world.run()
    assert predicted_hit(world, PROMPT) == 0 == world.serve(PROMPT).cached_tokens


def test_the_index_heals_after_lost_kv_events_and_a_new_router_gets_it_whole():
    world, other = world_with("decode-0", engine={"pages": 8}), [9, *PROMPT]
    world.serve(PROMPT)
    world.tamper = lambda message: [
        message._replace(kv_events=None) if isinstance(message, ReplicaUpdate) else message
    ]
    world.serve(other)
    assert (predicted_hit(world, PROMPT), predicted_hit(world, other)) == (20, 0)

    world.tamper = lambda message: [message]
    world.add_router()
    world.pass_time(1)  # a heartbeat
    world.run()
    world.check_nothing_is_left()
    assert predicted_hit(world, other) == 20
    assert predicted_hit(world, PROMPT) == world.serve(PROMPT).cached_tokens < 20


@pytest.mark.parametrize("policy, moves", [("auto", [1, 0, 1]), ("always", [1, 1, 1]), ("never", [0, 0, 0])])
def test_a_short_follow_up_moves_no_kv_and_a_long_one_does(policy, moves):
    world = world_with("prefill-0", "decode-0", replicas=2, remote_prefill=policy, local_prefill_tokens=8)
    cold = world.serve(PROMPT)
    short = world.serve([*PROMPT, *cold.output_ids, 1, 2])
    long = world.serve([*PROMPT, *cold.output_ids, *PROMPT])
    assert [request.transfer_bytes > 0 for request in (cold, short, long)] == moves
    assert short.decode_replica == cold.decode_replica and short.cached_tokens >= 20


@pytest.mark.parametrize(("max_graph_tokens", "moves"), [(0, True), (2, True), (16, False)])
def test_a_follow_up_that_would_take_decode_out_of_its_graphs_goes_to_prefill(max_graph_tokens, moves):
    world = world_with("prefill-0", local_prefill_tokens=8)
    world.add_group("decode-0")
    world.change("decode-0", max_graph_tokens=max_graph_tokens)
    world.run()
    cold = world.serve(PROMPT)
    assert (world.serve([*PROMPT, *cold.output_ids, 1, 2]).prefill_replica == "prefill-0/0") == moves


@pytest.mark.parametrize(("history", "moves"), [(4000, False), (13000, True)])
def test_a_follow_up_whose_prefix_is_too_long_for_a_graph_goes_to_prefill(history, moves):
    engine = {"max_running": 128, "pages": 2**13}
    world = world_with("prefill-0", "decode-0", engine=engine, local_prefill_tokens=256)
    world.change("decode-0", max_graph_tokens=1024)
    world.run()
    cold = world.serve(prompt := [token % 50 for token in range(history)])
    assert (world.serve([*prompt, *cold.output_ids, *[1] * 200]).prefill_replica == "prefill-0/0") == moves


@pytest.mark.parametrize(
    ("max_graph_tokens", "extra_decode_tokens", "spills"), [(16, 0, False), (33, 0, True), (36, 4, False)]
)
def test_a_backlog_spills_to_no_group_whose_graphs_take_no_prompts(
    max_graph_tokens, extra_decode_tokens, spills
):
    world = world_with("prefill-0", "decode-0", engine={"max_running": 32}, max_prefill_backlog=100)
    world.change("decode-0", max_graph_tokens=max_graph_tokens, extra_decode_tokens=extra_decode_tokens)
    world.run()
    requests = [world.open([first, *[1] * 39]) for first in range(12)]
    assert any(each.prefill_replica == "decode-0/0" for each in requests) == spills


@pytest.mark.parametrize(
    ("prefill", "remote_prefill", "max_graph_tokens", "kept_off"),
    [
        (True, "auto", 16, True),
        (True, "auto", 33, False),
        (True, "never", 16, False),
        (False, "auto", 16, False),
    ],
)
def test_prompts_wait_for_a_full_prefill_if_decodes_graphs_take_none(
    prefill, remote_prefill, max_graph_tokens, kept_off
):
    world = world_with(*["prefill-0"] * prefill, engine={"max_running": 2}, remote_prefill=remote_prefill)
    world.add_group("decode-0", max_running=32)
    world.change("decode-0", max_graph_tokens=max_graph_tokens)
    world.run()
    requests = with_full_prefill(world)
    world.run()
    for request in requests:
        check_output(request)
    assert all(each.prefill_replica == "prefill-0/0" for each in requests) == kept_off

    view = ClusterView(groups=[{"status": {"name": "decode-0", "ranks": [{}]}}])
    [status] = group_statuses(view, world.cores[0]._registry)
    assert status.only_prompts_in_graphs == kept_off


def with_full_prefill(world):
    return [world.open([first, *[1] * 39]) for first in range(20)]


def test_a_group_without_prompt_graphs_keeps_no_prompt_off_one_that_has_them():
    world = world_with("prefill-0", engine={"max_running": 2})
    for name, max_graph_tokens in {"decode-0": 16, "decode-1": 2048}.items():
        world.add_group(name, max_running=32)
        world.change(name, max_graph_tokens=max_graph_tokens)
    world.run()
    requests = with_full_prefill(world)
    assert {each.prefill_replica for each in requests} == {"prefill-0/0", "decode-1/0"}


def test_a_stream_that_must_move_does_not_wait_for_a_full_prefill():
    world = world_with("prefill-0", engine={"max_running": 2})
    for name in ("decode-0", "decode-1"):
        world.add_group(name, max_running=32)
        world.change(name, max_graph_tokens=16)
    world.run()
    stream = world.open(PROMPT, max_tokens=50)
    world.run(until=lambda: len(stream.output_ids) > 2)
    home, cold = stream.decode_replica, with_full_prefill(world)
    world.change(home.split("/")[0], state=GroupState.DRAINING)
    world.run(until=lambda: stream.num_attempts > 1)
    assert stream.prefill_replica.startswith("decode") and any(each.queued_at is not None for each in cold)
    world.run()
    check_output(stream)


@pytest.mark.parametrize("has_ring_buffers", [False, True])
def test_a_follow_up_whose_hit_needs_a_state_snapshot_goes_to_prefill(has_ring_buffers):
    world = world_with("prefill-0", local_prefill_tokens=8)
    world.add_group("decode-0")
    world.change("decode-0", has_ring_buffers=has_ring_buffers)
    world.run()
    cold = world.serve(PROMPT)
    follow_up = world.serve([*PROMPT, *cold.output_ids, 1, 2])
    assert (follow_up.prefill_replica == "prefill-0/0") == has_ring_buffers


def test_decode_helps_out_when_prefill_is_backed_up():
    world = world_with("prefill-0", "decode-0", engine={"max_running": 32}, max_prefill_backlog=100)
    requests = [world.open([first, *PROMPT[:19]]) for first in range(12)]
    assert [index for index, f in enumerate(requests) if f.prefill_replica == "decode-0/0"] == [6, 9]


def test_decode_takes_about_a_step_of_prefills_backlog_however_long_that_is():
    world = world_with("prefill-0", "decode-0", engine={"max_running": 64, "pages": 2**16})
    requests = [world.open([first] * 3000) for first in range(40)]
    assert [request.prefill_replica for request in requests].count("decode-0/0") == 2


def test_only_groups_with_the_same_format_are_paired():
    world = World()
    for name, form in [("prefill-0", "a"), ("prefill-1", "b"), ("decode-0", "b"), ("decode-1", "c")]:
        world.add_group(name, form=form)
    world.run()
    requests = [world.open([first, *PROMPT]) for first in range(4)]
    world.run()
    assert {(f.prefill_replica, f.decode_replica, f.failovers) for f in requests} == {
        ("prefill-1/0", "decode-0/0", 0)
    }


def full_world(**settings):
    world = world_with("decode-0", engine={"max_running": 1}, **settings)
    running = [world.open(PROMPT, max_tokens=20) for _ in range(3)]
    assert all(request.attempt for request in running)
    return world


def test_overload_is_refused_at_once_with_a_hint():
    world = full_world(max_queued=2)
    held = [world.open(PROMPT) for _ in range(2)]
    world.pass_time(4)
    with pytest.raises(RequestError, match="queue is full") as refusal:
        world.open(PROMPT)
    assert (refusal.value.code, refusal.value.retry_seconds) == (ErrorCode.RESOURCE_EXHAUSTED, 4)
    traffic = world.cores[0].take_traffic(world.now)
    assert (traffic.rejected, traffic.active, traffic.held, len(traffic.prompt_tokens)) == (1, 5, 2, 6)
    world.run()
    for request in held:
        check_output(request)


def test_a_higher_priority_goes_first_and_displaces_the_lowest():
    world = full_world(max_queued=2)
    assert world.open(PROMPT, priority=1).attempt, "the first goes to the full replica"
    normal, low, high = (world.open(PROMPT, priority=priority) for priority in (0, -1, 1))
    assert low.outcome.code is ErrorCode.RESOURCE_EXHAUSTED
    world.run(until=lambda: high.num_attempts or normal.num_attempts)
    assert not normal.num_attempts


def test_a_deadline_ends_a_request_wherever_it_is():
    world = world_with("decode-0", engine={"max_running": 1})
    requests = [world.open(PROMPT, max_tokens=100, deadline=5) for _ in range(4)]
    world.run(until=lambda: requests[0].output_ids)
    world.pass_time(5)
    assert {request.outcome.code for request in requests} == {ErrorCode.DEADLINE_EXCEEDED}
    world.run()
    world.check_nothing_is_left()


def test_with_no_groups_requests_are_held_and_reported():
    world = world_with(max_wait=10)
    impatient, patient = world.open(PROMPT), world.open(PROMPT, deadline=100)
    traffic = world.cores[0].take_traffic(1)
    assert (traffic.held, traffic.held_tokens) == (2, 42)
    world.pass_time(10)
    assert impatient.outcome.code is ErrorCode.UNAVAILABLE and "router.max_wait" in str(impatient.outcome)
    world.add_group("decode-0")
    world.run()
    check_output(patient)
    assert patient.ttft.queue == 10
    traffic = world.cores[0].take_traffic(11)
    assert (traffic.first_token_seconds, traffic.output_tokens, traffic.active) == ([10], [6], 0)


def test_the_time_to_the_first_token_is_split_into_its_parts():
    world = world_with("prefill-0", "decode-0")
    request = world.open(PROMPT)
    for seconds, until in [
        (1, lambda: request.attempt.admitted_at),
        (2, lambda: request.output_ids),
        (4, None),
    ]:
        world.pass_time(seconds)
        world.run(until)
    assert request.ttft == (1, 2, 4)
