"""What the router makes of host memory, and when it has a replica pull from a peer."""

import math

import pytest

from crossfeed.cluster.router.policy.cache_index import Prefix
from crossfeed.cluster.router.policy.peer_prefix import find_prefix_peer
from crossfeed.cluster.router.policy.scoring import COMPUTE_WEIGHT, Pick, pick
from crossfeed.core.protocol.events import KVEvents, ReplicaLoad
from crossfeed.core.protocol.roles import GroupState
from tests.cluster.router.test_routing_policy import PROMPT, world_with
from tests.cluster.router.world import check_output

LONG = Prefix([token % 50 for token in range(4001)], b"")
KEYS = LONG[4, 0]


def test_a_prompt_goes_where_host_memory_has_it():
    world = world_with("decode-0", replicas=3, engine={"pages": 8, "host_pages": 200})
    prompts = [[first, *PROMPT] for first in range(9)]
    homes = [world.serve(prompt).decode_replica for prompt in prompts]
    again = [world.serve(prompt) for prompt in reversed(prompts)]
    assert [(request.decode_replica, request.cached_tokens) for request in again[::-1]] == [
        (home, 20) for home in homes
    ]
    assert all(replica.cache.in_host for replica in world.cores[0]._registry.replicas.values())
    world.check_nothing_is_left()


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("on_device", "winner"), [(1000, "device"), (950, "device"), (800, "host")])
def test_the_device_is_preferred_unless_host_memory_has_much_more(order, on_device, winner):
    world = world_with("decode-0", replicas=2, engine={"pages": 2000})
    replicas = dict(zip(("device", "host"), world.cores[0]._registry.replicas.values(), strict=True))
    replicas["device"].cache.apply(KVEvents(stored=KEYS[:on_device]))
    replicas["host"].cache.apply(KVEvents(stored=KEYS[:100], offloaded=KEYS[100:]))
    assert pick(list(replicas.values())[::order], LONG, COMPUTE_WEIGHT).replica is replicas[winner]


@pytest.mark.parametrize(
    ("policy", "own", "computed", "pulled", "peer_fetch_below"),
    [
        ("auto", 0, 10_000, 1e6, 3745),  # the least that is worth it is 256 tokens
        ("auto", 3748, 10_000, 1e6, None),
        ("auto", 0, 100_000, math.inf, 2001),  # or what takes 20 ms to compute
        ("auto", 2004, 100_000, math.inf, None),
        ("auto", 0, 10_000, 9000, None),  # a slow link
        ("auto", 0, 0, 9000, 3745),
        ("always", 3996, 10_000, 9000, 4000),
        ("always", 4000, 10_000, 9000, None),
        ("always", 0, 10_000, 0, None),  # an engine that cannot
        ("never", 0, 10_000, 1e6, None),
        (None, 0, 10_000, 1e6, None),  # with no host memory
    ],
)
def test_a_prefix_is_pulled_only_if_that_is_quicker(policy, own, computed, pulled, peer_fetch_below):
    registry = world_with("decode-0", replicas=4).cores[0]._registry
    receiver, shorter, in_host, on_device = registry.replicas.values()
    shorter.cache.apply(KVEvents(stored=KEYS[:999]))
    in_host.cache.apply(KVEvents(offloaded=KEYS))
    on_device.cache.apply(KVEvents(stored=KEYS))
    receiver.load = ReplicaLoad(prefill_tokens_per_second=computed)
    receiver.group.spec = receiver.group.spec._replace(pull_tokens_per_second=pulled)
    assert find_prefix_peer(registry, Pick(receiver, own), LONG, policy) == (
        peer_fetch_below and (on_device, peer_fetch_below)
    )


def cached_on_decode_alone(prompt=PROMPT, peer_pull="always", **engine):
    world = world_with("decode-0", engine=engine, remote_prefill="never", peer_pull=peer_pull)
    world.serve(prompt, cache_salt=b"ours")
    world.settings = world.settings.model_copy(update={"remote_prefill": "always"})
    world.add_group("prefill-0", **engine)
    world.run()
    return world


def test_with_host_memory_prefill_pulls_from_decode_by_default_and_under_the_same_salt_alone():
    prompt = LONG.tokens[:301]
    world = cached_on_decode_alone(prompt, None, pages=200, host_pages=8, step_tokens=512)
    requests = [world.serve(prompt, cache_salt=salt) for salt in (b"theirs", b"ours")]
    assert [(request.prefill_replica, request.cached_tokens) for request in requests] == [
        ("prefill-0/0", 0),
        ("prefill-0/0", 300),
    ]
    world.check_nothing_is_left()


@pytest.mark.parametrize("fault", ["dies", "read fails", "lets go", "stalls", "cancelled"])
def test_whatever_happens_during_a_read_the_prompt_is_computed(fault):
    world = cached_on_decode_alone()
    peer, receiver = world.node("decode-0/0"), world.node("prefill-0/0")
    request = world.open(PROMPT, cache_salt=b"ours")
    world.run(until=lambda: receiver.engine.transport.reads)
    if fault == "dies":
        world.kill(peer)
        world.change("decode-0", state=GroupState.FAILED)
        world.add_group("decode-1")
    elif fault == "read fails":
        world.end_read(receiver, receiver.engine.transport.reads[0], fails=True)
    elif fault == "lets go":
        peer.engine.cancel(request.attempt.id)
        peer.engine.step()
    elif fault == "stalls":
        world.pass_time(10)
        receiver.engine.step()
    else:
        world.cores[0].abort(request)
        request = world.open(PROMPT[:3])
    world.run()
    check_output(request)
    assert (request.cached_tokens, request.failovers, receiver.engine._receiver.tokens_from_peers) == (
        0,
        fault == "dies",
        0,
    )
    world.check_nothing_is_left()
