"""A starting group is refused if it could not transfer KV with its peers. No rank runs here."""

import asyncio
from unittest.mock import AsyncMock

import pytest

from crossfeed.cluster.controller.groups.group import Group, GroupRecord
from crossfeed.cluster.controller.groups.startup import GroupStartup
from crossfeed.cluster.controller.state.failures import GroupFailure
from crossfeed.workers.worker import NUMERICS, EngineInfo
from tests.cluster.controller.test_supervision import release

FORMAT = {"revision": "a", "dtype": "bfloat16", "cache.dtype": "auto", "page_size": "16"}


def listening(role, changes, commit="a", state="starting", **settings):
    engine_info = EngineInfo(9, 16, 1, FORMAT | changes)
    record = GroupRecord(
        name=f"{role}-0",
        release=release(commit, **settings),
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


def test_a_deterministic_rollout_to_another_kind_of_cpu_is_refused():
    """The old group's streams would move to the new one."""
    old = listening("decode", {NUMERICS: "AVX-512"}, deterministic=True)
    new = {"deterministic": True, "decode": {"ranks": 2}}
    finish_launch(listening("decode", {NUMERICS: "AVX-512", "page_size": "32"}, **new), old, AsyncMock())
    with pytest.raises(GroupFailure, match="its kind of device is FMA, not AVX-512"):
        finish_launch(listening("decode", {NUMERICS: "FMA"}, **new), old, AsyncMock())


TP_2 = {"ranks": 2, "tensor_parallel": 2}


@pytest.mark.parametrize(
    ("changes", "agrees"),
    [
        ({"deterministic": False}, False),
        ({"prefill": TP_2, "decode": TP_2}, False),
        ({"cache": {"dtype": "fp8"}}, False),
        ({"fp8_products": True}, False),
        ({"decode": {"ranks": 4, "pipeline_parallel": 2}, "experts": {"rebalance_every": 1}}, True),
        ({"cache": {"page_size": 64}, "speculation": {"method": "ngram"}}, True),
    ],
    ids=str,
)
def test_streams_and_pages_stay_among_deterministic_groups_that_agree(changes, agrees):
    """Routers move a stream only within its model id, and pages only within a transfer format."""
    one, other = (listening("decode", {}, **{"deterministic": True} | each) for each in ({}, changes))
    assert (one.record.release.model_id == other.record.release.model_id) == agrees
    assert (one.transfer_format == other.transfer_format) == agrees


def test_the_kind_of_device_is_in_the_model_id_only_if_deterministic():
    for deterministic in (False, True):
        ids = {
            release(deterministic=deterministic).model_copy(update={"kind": kind}).model_id
            for kind in ("cpu", "cuda")
        }
        assert len(ids) == 1 + deterministic
