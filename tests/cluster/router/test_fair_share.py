"""Tenants' shares and priorities, through the real router and schedulers."""

import pytest

from crossfeed.core.errors import ErrorCode, RequestError
from crossfeed.core.protocol.tenant import Tenant
from tests.cluster.router.test_routing_policy import PROMPT, world_with
from tests.cluster.router.world import check_output
from tests.support.noisy_neighbor import TOP_PRIORITY, Contention, compare
from tests.support.simulated import deployment

A, B, VIP = Tenant("a"), Tenant("b"), Tenant("vip", max_priority=1)


@pytest.mark.parametrize(("prefill", "decode"), [(0, 1), (1, 2)])
def test_a_flood_neither_delays_nor_displaces_another_tenant(prefill, decode):
    found = compare(prefill, decode, 200, 100, quiet_requests=40, router__max_queued=64)
    assert found.flooded < 2 * found.full
    assert found.quiet_refused == 0 and found.quiet_requests > 10 and found.noisy_refused > 1000


@pytest.mark.parametrize(("prefill", "weight"), [(0, 1), (0, 3), (1, 3)])
def test_busy_tenants_get_tokens_by_weight_whatever_their_lengths_and_concurrency(prefill, weight):
    heavy, contention = Tenant("heavy", weight), Contention(deployment(f"{prefill}x1", "1x1"))
    contention.keep_open(30, heavy, 50, 50)
    contention.keep_open(200, B, 600, 100, TOP_PRIORITY)
    tokens = contention.run_for(300).tokens
    assert tokens[heavy] / tokens[B] == pytest.approx(weight, rel=0.15)


def test_a_full_queue_drops_from_the_tenant_that_has_most_in_it():
    world = world_with(max_queued=4)
    flood = [world.open(PROMPT, tenant=A, priority=TOP_PRIORITY) for _ in range(4)]
    others = [world.open(PROMPT, tenant=B, priority=-1) for _ in range(2)]
    assert [bool(request.outcome) for request in flood + others] == [False, False, True, True, False, False]
    assert flood[-1].outcome.code is ErrorCode.RESOURCE_EXHAUSTED
    with pytest.raises(RequestError, match="queue is full"):
        world.open(PROMPT, tenant=A, priority=TOP_PRIORITY)


@pytest.mark.parametrize("router", [0, 1], ids=["same router", "another router"])
@pytest.mark.parametrize("groups", [["decode-0"], ["prefill-0", "decode-0"]], ids=["colocated", "split"])
@pytest.mark.parametrize(
    ("low", "high", "preempts"),
    [
        (Tenant(), Tenant(), True),
        (A, A, True),
        (A, VIP, True),
        (A, B, False),
        (Tenant("bulk", 1, -1), B, True),
    ],
)
def test_priority_preempts_on_a_full_replica_only_where_it_applies(low, high, preempts, groups, router):
    world = world_with(*groups, engine={"max_running": 2}, routers=2)
    lows = [world.open(PROMPT, max_tokens=40, tenant=low) for _ in range(6)]
    world.run(until=lambda: sum(request.num_generated > 2 for request in lows) == 2)
    assert world.cores[0].num_queued == 2
    urgent = world.open(PROMPT, tenant=high, priority=5, router=router)
    world.run(until=lambda: urgent.outcome)
    assert any(request.outcome for request in lows) != preempts
    assert sum(bool(request.outcome) for request in lows) <= 2, "it passes those that wait"
    world.run()
    for request in (*lows, urgent):
        check_output(request)
    world.check_nothing_is_left()


def test_a_higher_priority_can_take_every_slot():
    world = world_with("decode-0", engine={"max_running": 4})
    lows = [world.open(PROMPT, max_tokens=60) for _ in range(8)]
    world.run(until=lambda: lows[3].num_generated > 2)
    highs = [world.open(PROMPT, max_tokens=40, priority=1) for _ in range(4)]
    world.run(until=lambda: all(request.has_token for request in highs))
    assert not any(request.outcome for request in lows + highs)


@pytest.mark.parametrize(("spread", "ratio"), [(True, 3), (False, 1)])
def test_each_router_applies_the_weights_and_none_starves_another(spread, ratio):
    world = world_with("decode-0", engine={"max_running": 8, "pages": 200}, routers=2)
    light, heavy = (
        [
            world.open([number, home], max_tokens=12, tenant=tenant, router=number % 2 if spread else home)
            for number in range(160)
        ]
        for home, tenant in enumerate([A, Tenant("heavy", ratio)])
    )
    world.run(until=lambda: any(request.has_token for request in light[16:]))
    before = [sum(request.num_generated for request in requests) for requests in (light, heavy)]
    world.run(until=lambda: any(request.has_token for request in heavy[-2:]))
    after = [sum(request.num_generated for request in requests) for requests in (light, heavy)]
    assert (after[1] - before[1]) / (after[0] - before[0]) == pytest.approx(ratio, rel=0.3)


def test_a_failed_over_stream_may_go_to_a_full_replica_as_a_new_request_may():
    world = world_with("prefill-0", engine={"max_running": 2}, remote_prefill="always")
    for name in ("decode-0", "decode-1"):
        world.add_group(name, 2, max_running=32)
    world.run()
    stream = world.open(PROMPT, max_tokens=50, tenant=A)
    world.run(until=lambda: len(stream.output_ids) > 2)
    flood = [world.open([first, *[1] * 39], tenant=B) for first in range(20)]
    group, index = stream.decode_replica.split("/")
    world.kill(world.node(f"{group}/{1 - int(index)}"))
    world.run(until=lambda: stream.lost_groups)
    assert stream.queued_at is None and any(each.queued_at is not None for each in flood)
    world.run()
    check_output(stream)
