"""Updates in place that meet other changes and failures, on a cluster with no spare devices. No rank runs here."""

import asyncio
from unittest.mock import AsyncMock, Mock

import pytest

from crossfeed.cluster.controller.admin import ControllerAdmin
from crossfeed.cluster.controller.control_loop import Controller
from crossfeed.cluster.controller.groups import placement
from crossfeed.cluster.controller.state.desired_state import DesiredState
from crossfeed.cluster.controller.state.failures import GroupFailure
from crossfeed.cluster.controller.store import PersistedState
from crossfeed.core.errors import SetupError
from crossfeed.core.protocol.roles import GroupState, Role
from tests.cluster.controller.test_supervision import release


def weights(commit, **settings):
    plain = release(commit, **{"prefill": {"groups": 0}, "decode": {"groups": 3}} | settings)
    return plain.model_copy(update={"small_files": {"tokenizer.json": "same"}})


class Cluster:
    """Starts, drains and loads end at the next step, but a group starts only if one of `size` places is free."""

    def __init__(self, first, size):
        self.size, self.deleted, self.broken = size, set(), set()  # commits, and (group, commit)
        self.resolver = Mock(engine_spec=self._engine_spec, check_tensors=AsyncMock(), files_of=lambda _: {})
        state = PersistedState(desired=DesiredState.first(first), started_with="")
        self.controller = Controller("test", self.resolver, AsyncMock(), state)
        self.controller._has_drained = lambda group, now: bool(group.draining)
        self.manager = self.controller.manager
        self.manager._launch = lambda group, barrier: self._load(group)
        self.manager._update = lambda group, spec: self._load(group)

    async def apply(self, new, in_place=True):
        self.resolver.resolve = AsyncMock(return_value=new)
        await ControllerAdmin(self.controller, self.resolver).apply(new.deployment, in_place=in_place)

    async def run(self, until=lambda: False):
        """Returns each ready group's commit."""
        for _ in range(100):
            self.controller.step()
            await asyncio.sleep(0)
            if until():
                break
        ready = [group.record for group in self.manager.live if group.record.state is GroupState.READY]
        return {record.name: record.release.facts.commit for record in ready}

    async def _engine_spec(self, wanted, check_files=True):
        if wanted.facts.commit in self.deleted:
            raise SetupError("the folder is gone")

    async def _load(self, group):
        if group.ready_at is None:
            await self.manager._spec_to_start(group)
        while group not in self.manager.live[: self.size]:
            group.placing_since = -1e9
            await asyncio.sleep(0)
        group.placing_since = None
        if (group.name, group.record.release.facts.commit) in self.broken:
            raise GroupFailure("broken")
        self.manager.mark_ready(group)
        await asyncio.Event().wait()


@pytest.fixture(autouse=True)
def no_ray(monkeypatch):
    monkeypatch.setattr(placement, "release", Mock())


def on_a_full_cluster(test):
    async def run():
        cluster = Cluster(weights("a"), size=3)
        await cluster.run()
        await test(cluster)

    return lambda: asyncio.run(run())


def all_on(commit):
    return {f"decode-{number}": commit for number in range(3)}


@on_a_full_cluster
async def test_a_plain_apply_of_the_same_weights_lets_the_update_go_on(cluster):
    await cluster.apply(weights("b"))
    await cluster.apply(weights("b", router={"max_wait": "9s"}), in_place=False)
    assert await cluster.run() == all_on("b") and cluster.controller.settled


@on_a_full_cluster
async def test_in_place_takes_over_from_a_rollout_that_waits_for_devices(cluster):
    await cluster.apply(weights("b"), in_place=False)
    assert await cluster.run() == all_on("a")
    await cluster.apply(weights("b"))
    assert await cluster.run() == all_on("b") and cluster.controller.settled


@on_a_full_cluster
async def test_a_group_that_differs_in_more_than_its_weights_is_not_updated(cluster):
    await cluster.apply(weights("a", limits={"max_running": 3}), in_place=False)
    await cluster.apply(weights("b", limits={"max_running": 3}))
    assert await cluster.run() == all_on("a")


@on_a_full_cluster
async def test_a_straggler_is_updated_while_its_replacement_waits_for_nodes(cluster):
    slow = cluster.manager.groups["decode-0"]
    slow.stragglers = [Mock(rank=None, replicas=range(1), slowdown=9, probing=True)]
    cluster.manager.replace_straggler(slow, ["node"])
    await cluster.apply(weights("b"))
    assert await cluster.run() == all_on("b") and cluster.controller.settled


def test_in_place_is_refused_where_the_number_of_prefill_groups_would_change_decodes_limits():
    async def run():
        cluster = Cluster(weights("a", prefill={"groups": 1, "max_step_tokens": 9}), size=4)
        cluster.controller.set_desired(cluster.controller.desired.scaled({Role.PREFILL: 0}))
        await cluster.apply(weights("b", prefill={"groups": 0, "max_step_tokens": 9}))

    with pytest.raises(SetupError, match=r"would change: prefill\.groups;"):
        asyncio.run(run())


async def fail_twice(cluster):
    """decode-0 takes the new weights. decode-1 and its replacement fail on them."""
    cluster.broken = {("decode-1", "b"), ("decode-3", "b")}
    await cluster.apply(weights("b"))
    await cluster.run(until=lambda: cluster.controller.desired.reverted)


@on_a_full_cluster
async def test_a_failed_update_is_rolled_back_in_place(cluster):
    await fail_twice(cluster)
    assert list((await cluster.run()).values()) == ["a"] * 3 and cluster.controller.settled
    assert "decode-0" in cluster.manager.groups and not cluster.controller.desired.in_place


@on_a_full_cluster
async def test_a_group_goes_on_serving_if_the_weights_to_roll_back_to_are_gone(cluster):
    cluster.deleted.add("a")
    await fail_twice(cluster)
    assert (await cluster.run())["decode-0"] == "b"
    await cluster.apply(weights("c"))
    assert list((await cluster.run()).values()) == ["c"] * 3 and cluster.controller.settled


@on_a_full_cluster
async def test_no_group_stays_drained_for_earlier_weights_that_are_gone(cluster):
    await cluster.apply(weights("b"))
    await cluster.run(until=lambda: cluster.manager.groups["decode-1"].draining)
    await cluster.apply(weights("a"))
    cluster.deleted.add("a")
    assert (await cluster.run())["decode-0"] == "b"


def test_streams_do_not_wait_for_a_group_whose_weights_are_gone(monkeypatch):
    async def run():
        old, new = (weights(commit, decode={"groups": 1}) for commit in "ab")
        cluster = Cluster(old, size=1)
        await cluster.run()
        monkeypatch.setattr(type(cluster.controller.publisher), "busy_models", {old.model_id})
        cluster.deleted.add("a")
        await cluster.apply(new)
        cluster.manager._fail(cluster.manager.groups["decode-0"], GroupFailure("died"))
        assert await cluster.run() == {"decode-1": "b"}
        assert [model.id for model in cluster.controller.publisher.view.models] == [new.model_id]

    asyncio.run(run())


def test_a_group_that_was_restarted_for_old_streams_is_updated_if_it_has_the_only_devices(monkeypatch):
    async def run():
        old, new = (weights(commit, decode={"groups": 1}) for commit in "ab")
        cluster, busy = Cluster(old, size=1), {old.model_id}
        await cluster.run()
        monkeypatch.setattr(type(cluster.controller.publisher), "busy_models", busy)
        await cluster.apply(new)
        cluster.manager._fail(cluster.manager.groups["decode-0"], GroupFailure("died"))
        cluster.size = 0
        await cluster.run()
        cluster.manager.groups["decode-1"] = cluster.manager.groups.pop("decode-1")  # Ray places the other
        cluster.size = 1
        await cluster.run()
        busy.clear()
        assert await cluster.run() == {"decode-2": "b"} and cluster.controller.settled

    asyncio.run(run())


@pytest.mark.parametrize("is_gone", [False, True])
def test_a_rollback_goes_on_under_a_controller_that_has_not_fetched_its_weights(is_gone):
    async def run():
        rollout = {"max_surge": 0, "max_unavailable": 1}
        cluster = Cluster(weights("b", rollout=rollout), size=3)
        await cluster.run()
        cluster.deleted = {"a"} if is_gone else set()
        fetch = cluster.resolver.engine_spec = AsyncMock(side_effect=cluster._engine_spec)
        cluster.resolver.has = lambda release: fetch.called and not is_gone
        cluster.controller.set_desired(DesiredState.first(weights("a", rollout=rollout)))
        prefetching = asyncio.create_task(cluster.controller._prefetch_weights())
        assert (
            list((await cluster.run()).values()) == ["b" if is_gone else "a"] * 3 and not prefetching.done()
        )
        assert cluster.controller.publisher.view.status.controller.blocked == "the folder is gone" * is_gone

    asyncio.run(run())
