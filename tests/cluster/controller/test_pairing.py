"""A starting group is refused if it could not transfer KV with its peers. No rank runs here."""

import asyncio
from unittest.mock import AsyncMock

import pytest

from crossfeed.cluster.controller.groups.group import Group, GroupRecord
from crossfeed.cluster.controller.groups.startup import GroupStartup
from crossfeed.cluster.controller.state.failures import GroupFailure
from crossfeed.workers.worker import EngineInfo
from tests.cluster.controller.test_supervision import release

FORMAT = {"revision": "a", "dtype": "bfloat16", "cache.dtype": "auto", "page_size": "16"}


def listening(role, changes, commit="a", state="starting"):
    engine_info = EngineInfo(9, 16, 1, FORMAT | changes)
    record = GroupRecord(
        name=f"{role}-0",
        release=release(commit),
        built_for=role,
        role=role,
        state=state,
        engine_info=engine_info,
    )
    return Group(record, "test")


def finish_launch(group, peer, links):
    launch = GroupStartup(
        group, None, group.record.release.deployment, None, links, [peer, group], (), asyncio.Event(), None
    )
    launch._place = launch._create_ranks = launch._load = launch._size_pool = launch._listen = AsyncMock()
    asyncio.run(launch.run())


@pytest.mark.parametrize("field", FORMAT)
def test_the_refusal_names_the_field_and_comes_before_any_transfer(field):
    links = AsyncMock()
    with pytest.raises(GroupFailure) as failure:
        finish_launch(listening("decode", {field: "other"}), listening("prefill", {}), links)
    assert f"decode-0 cannot pair with prefill-0: its {field} is other, not {FORMAT[field]}" in str(
        failure.value
    )
    links.admit.assert_not_awaited()


@pytest.mark.parametrize(
    ("changes", "peer"),
    [({}, {}), ({"revision": "b"}, {"commit": "b"}), ({"dtype": "float32"}, {"state": "failed"})],
    ids=["equal", "of-another-release-in-a-rollout", "failed"],
)
def test_a_peer_that_is_no_reason_to_refuse(changes, peer):
    links = AsyncMock()
    finish_launch(listening("decode", {}), listening("prefill", changes, **peer), links)
    links.admit.assert_awaited_once()
