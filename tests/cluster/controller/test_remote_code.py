import asyncio
import json
from unittest.mock import AsyncMock, Mock

import pytest

from crossfeed.cluster.controller.admin import ControllerAdmin
from crossfeed.cluster.deployment import Deployment
from crossfeed.core.errors import ErrorCode, RequestError
from crossfeed.proto import admin_pb2 as pb

PLAIN = {"model": "a/b", "engine": "vllm"}
TRUSTING = PLAIN | {"engine_args": {"trust_remote_code": True}}


def trusting(**arguments):
    return PLAIN | {"engine_args": {"trust_remote_code": True, **arguments}}


@pytest.fixture(autouse=True)
def plain_plan(monkeypatch):
    monkeypatch.setattr("crossfeed.cluster.controller.admin.describe_changes", lambda old, new: ["change"])


def admin_of(running, newest_commit="1"):
    def release(deployment, commit):
        return Mock(deployment=deployment, pinned=deployment.model_copy(update={"revision": commit}))

    current = release(Deployment(**running), "1")
    resolver = Mock(resolve=AsyncMock(side_effect=lambda new, current: release(new, newest_commit)))
    admin = ControllerAdmin(Mock(deployment=current.deployment, desired=Mock(release=current)), resolver)
    admin._commit = AsyncMock(return_value=pb.Plan())
    return admin


def call(admin, deployment):
    return asyncio.run(admin.Apply(pb.ApplyRequest(deployment=json.dumps(deployment)), None))


@pytest.mark.parametrize(
    ("running", "new", "commit"),
    [
        (PLAIN, TRUSTING, "1"),
        (PLAIN, PLAIN | {"engine_args": {"--trust-remote-code": "false"}}, "1"),
        (PLAIN, PLAIN | {"engine_args": {"speculative_config": {"trust_remote_code": True}}}, "1"),
        (TRUSTING, TRUSTING | {"model": "c/d"}, "1"),
        (TRUSTING, TRUSTING | {"revision": "other"}, "1"),
        (TRUSTING, TRUSTING, "2"),
        (TRUSTING, trusting(speculative_config={"model": "c/d"}), "1"),
        (TRUSTING, trusting(hf_overrides={"auto_map": {"AutoModel": "c/d--model.Model"}}), "1"),
    ],
)
def test_only_the_controllers_own_file_chooses_remote_code(running, new, commit):
    admin = admin_of(running, commit)
    with pytest.raises(RequestError, match="trust_remote_code") as refusal:
        call(admin, new)
    assert refusal.value.code is ErrorCode.PERMISSION_DENIED and not admin._commit.called
    asyncio.run(admin.apply(Deployment(**new)))
    assert admin._commit.called


@pytest.mark.parametrize(
    "new", [trusting(kv_cache_dtype="fp8") | {"decode": {"groups": 2}}, PLAIN | {"model": "c/d"}]
)
def test_a_call_may_keep_remote_code_or_turn_it_off(new):
    assert call(admin_of(TRUSTING), new).plan.steps
