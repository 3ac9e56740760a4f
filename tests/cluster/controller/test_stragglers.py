"""Straggler detection on made-up step times, and the replacement of a straggler's group. No rank runs here."""

import asyncio
import random
from unittest.mock import AsyncMock, Mock

import pytest

from crossfeed.cluster.controller.control_loop import Controller
from crossfeed.cluster.controller.groups import placement
from crossfeed.cluster.controller.groups.group import RankRecord
from crossfeed.cluster.controller.state.desired_state import DesiredState
from crossfeed.cluster.controller.state.failures import GroupFailure
from crossfeed.cluster.controller.state.stragglers import (
    WINDOW_SECONDS,
    Straggler,
    StragglerDetector,
    TimedGroup,
)
from crossfeed.cluster.controller.store import PersistedState
from crossfeed.core.layout import Layout
from crossfeed.core.protocol.heartbeat import StepTotals
from crossfeed.core.protocol.roles import GroupState
from tests.cluster.controller.test_supervision import release


def step(decodes=8, context=500, prompt=0, slowdown=1, stall=0, run_queue=0, sampling=0):
    """A replica's step. `run_queue` and `sampling` are multiples of its cost."""
    cost = (0.01 + 5e-4 * decodes + 2e-7 * decodes * context + 1e-4 * prompt) if decodes + prompt else 0.002
    return stall, StepTotals(
        steps=1,
        seconds=cost * (slowdown + run_queue + sampling),
        cpu_seconds=cost,
        run_queue_seconds=cost * run_queue,
        sampling_seconds=cost * sampling,
        steps_with_tokens=bool(decodes + prompt),
        prefill_steps=bool(prompt),
        prefill_tokens=prompt,
        prefill_pairs=prompt**2 // 2,
        decode_tokens=decodes,
        context_tokens=decodes * context,
    )


class Fleet:
    """Equal groups whose replicas share experts. On a GPU, a slow device makes every rank wait for its own."""

    def __init__(self, groups, ranks=1, on_gpu=False, **fields):
        layout, self.on_gpu = Layout(dp_size=ranks), on_gpu
        self.groups = [TimedGroup(f"g{n}", "b", layout, True, not on_gpu, **fields) for n in range(groups)]
        self.detector, self.now, self.ever_named = StragglerDetector(), 1000.0, set()

    def run(self, seconds, *groups):
        """Each group is a list of its ranks' steps, which fill the time, or is None if it idles."""
        for _ in range(int(seconds / WINDOW_SECONDS)):
            for group, ranks in zip(self.groups, groups, strict=True):
                for rank, (stall, own) in enumerate(ranks or ()):
                    slowest, stalled = max(each.seconds for _, each in ranks), max(each for each, _ in ranks)
                    own_seconds = 0.001 if self.on_gpu else own.seconds
                    one = own._replace(seconds=slowest, peer_wait_seconds=slowest - own_seconds)
                    count = max(int(WINDOW_SECONDS / slowest), 1)
                    pause = StepTotals(seconds=stalled, peer_wait_seconds=stalled - stall)
                    longest = StepTotals(longest_seconds=own_seconds + stall)
                    totals = StepTotals.of([StepTotals(*(count * value for value in one)), pause, longest])
                    self.detector.observe(group.name, rank, totals)
            self.now += WINDOW_SECONDS
            self.detector.update(self.now, self.groups, threshold=3)
            self.ever_named.update(named := [(each.group, each.rank) for each in self.detector.stragglers])
        return named


def test_a_slow_replica_is_named_probed_and_cleared():
    fleet = Fleet(2)
    assert fleet.run(12, [step()], [step(slowdown=10)]) == []
    assert fleet.run(12, [step(decodes=6)], [step(decodes=10, slowdown=10)]) == [("g1", 0)]
    (straggler,) = fleet.detector.stragglers
    assert 3 < straggler.slowdown <= 11 and not straggler.probing
    assert fleet.run(60, [step()], None) == [("g1", 0)] and fleet.detector.stragglers[0].probing
    assert fleet.run(3, [step()], [step(slowdown=10)]) and not fleet.detector.stragglers[0].probing
    assert fleet.detector.stragglers[0].slow_seconds > 60
    assert fleet.run(30, [step()], [step(slowdown=2.8)]), "it must not flap at the threshold"
    assert fleet.run(12, [step()], [step()]) == []


def test_a_replica_whose_neighbour_never_worked_is_compared_with_its_own_past():
    fleet = Fleet(2)
    fleet.run(9, None, [step()])
    fleet.run(3, None, [step(stall=30)])  # gets no verdict, and must not become the norm
    assert (
        fleet.run(15, None, [step(slowdown=10)]) == fleet.run(200, None, [step(slowdown=10)]) == [("g1", 0)]
    )


@pytest.mark.parametrize("groups", [1, 2])
def test_in_a_wide_group_the_rank_is_named_and_not_its_peers(groups):
    fleet, others = Fleet(groups, ranks=16), [[step()] * 16] * (groups - 1)
    fleet.run(15, [step()] * 16, *others)
    fleet.run(30, [step(decodes=40, slowdown=10 if rank == 5 else 1) for rank in range(16)], *others)
    assert fleet.ever_named == {("g0", 5)} and fleet.detector.stragglers[0].replicas == range(16)
    times = fleet.detector.step_times("g0")
    assert times[5].peer_wait_seconds == 0 and times[4].peer_wait_seconds > 0.8 * times[5].seconds


def test_peers_that_wait_for_cores_do_not_hide_a_slow_rank():
    assert Fleet(1, ranks=4).run(30, [step(slowdown=10), *[step(run_queue=4)] * 3]) == [("g0", 0)]


def test_a_slow_gpu_among_peers_names_its_group():
    fleet = Fleet(2, ranks=4, on_gpu=True)
    assert fleet.run(30, [step()] * 4, [step(slowdown=10), *[step()] * 3]) == [("g1", None)]


@pytest.mark.parametrize("ranks", [1, 4])
@pytest.mark.parametrize(
    "busier",
    [
        step(context=100_000),
        step(decodes=256),
        step(prompt=4096),
        step(run_queue=9),
        step(run_queue=4, slowdown=4),  # the threads that it waits for lack cores too
        step(sampling=20),
        step(stall=30),
        step(slowdown=2.5),
    ],
)
def test_load_compiles_and_oversubscribed_cores_make_no_straggler(busier, ranks):
    fleet, usual = Fleet(2, ranks), [step()] * ranks
    fleet.run(15, usual, usual)
    fleet.run(120, usual, [busier, *usual[1:]])
    assert not fleet.ever_named


def test_neither_do_a_warm_up_idle_peers_hot_experts_a_shared_gpu_or_a_slowdown_of_all():
    slow, fleets = [step(slowdown=5)], [Fleet(2), Fleet(2), Fleet(2, has_own_devices=False)]
    fleets += [Fleet(1, 4), Fleet(1, 4, expert_imbalance=2)]
    fleets[0].run(18, [step()], slow), fleets[0].run(30, [step()], [step()])
    fleets[1].run(30, [step()], [step()]), fleets[1].run(60, slow, slow)
    fleets[2].run(60, [step()], slow)
    fleets[3].run(60, [step(decodes=1), *[step(decodes=0)] * 3])
    fleets[4].run(60, [*slow, *[step()] * 3])
    assert [fleet.ever_named for fleet in fleets] == [set()] * 5


def test_no_mix_of_loads_on_equal_hardware_makes_a_straggler():
    rng = random.Random(0)

    def any_step():
        decodes, prompt = rng.choice([0, 1, 3, 30, 200]), rng.choice([0, 0, 20, 3000])
        return step(decodes, rng.choice([10, 2000, 90_000]), prompt, slowdown=rng.uniform(1, 1.5))

    for ranks in (1, 3):
        fleet = Fleet(3, ranks)
        for _ in range(40):
            fleet.run(18, *([any_step() for _ in range(ranks)] for _ in range(3)))
        assert not fleet.ever_named


@pytest.mark.parametrize("outcome", ["ready", "fails", "recovers", "no room"])
def test_a_group_that_stays_slow_is_replaced_once_and_only_on_other_nodes(outcome, monkeypatch):
    monkeypatch.setattr(placement, "has_room", lambda need, nodes: outcome != "no room")
    monkeypatch.setattr(placement, "release", Mock())

    async def run():
        state = PersistedState(desired=DesiredState.first(release(prefill={"groups": 0})), started_with="")
        controller = Controller("test", Mock(can_grow=False), AsyncMock(), state)
        manager = controller.manager
        manager._launch = lambda group, barrier: asyncio.Event().wait()

        async def slow_for(seconds):
            for group in manager.live:
                group.stragglers = [Straggler(group.name, range(1), 0, 9, seconds, False)] * group.serves
            await controller._stragglers.replace_overdue()
            controller.step()
            await asyncio.sleep(0)
            return {group.name: group.record.state for group in manager.live}

        def become_ready(group, node):
            group.record.ranks = [RankRecord(node=node)]
            manager.mark_ready(group)

        controller.step()
        become_ready(old := manager.groups["decode-0"], "a")
        assert await slow_for(299) == {"decode-0": GroupState.READY}
        if outcome == "no room":
            assert await slow_for(300) == {"decode-0": GroupState.READY}
            return
        assert await slow_for(300) == {"decode-0": GroupState.READY, "decode-1": GroupState.STARTING}
        new = manager.groups["decode-1"]
        assert new.excluded_nodes == {"a"} and controller.settled
        if outcome == "ready":
            become_ready(new, "b")
            assert (await slow_for(300))["decode-0"] is GroupState.DRAINING
            manager.stop("decode-0")
        elif outcome == "fails":
            manager._fail(new, GroupFailure("no nodes came"))
        else:
            new.placing_since, old.stragglers = 1, []
        controller.step()
        assert await slow_for(999) == {"decode-1" if outcome == "ready" else "decode-0": GroupState.READY}
        assert controller.settled

    asyncio.run(run())
