"""What `deterministic` refuses before any rank starts."""

import json

import pytest

from crossfeed.cluster.deployment import parse_deployment
from crossfeed.cluster.planning import devices
from crossfeed.cluster.planning.gpus import find_gpu
from crossfeed.cluster.planning.memory_estimate import estimate_memory
from crossfeed.cluster.planning.native_spec import resolve_spec
from crossfeed.core.errors import SetupError
from crossfeed.core.protocol.roles import Role
from tests.support.published import PUBLISHED
from tests.support.tiny import write_config

TP_2 = {"ranks": 2, "tensor_parallel": 2}


def deployment(**keys):
    return parse_deployment(json.dumps({"model": "m", "deterministic": True} | keys), "test")


@pytest.mark.parametrize(
    ("keys", "error"),
    [
        ({"engine": "vllm"}, "deterministic: needs engine: native"),
        ({"moe_backend": "deepgemm"}, "moe_backend: must be auto or crossfeed"),
        ({"decode": TP_2}, r"prefill.tensor_parallel: must equal decode.tensor_parallel \(2\)"),
        ({"prefill": TP_2, "router": {"remote_prefill": "never"}}, "prefill.tensor_parallel: must equal"),
        ({"decode": {"ranks": 2, "fp8_dispatch": True}}, "decode.fp8_dispatch: cannot be set"),
    ],
    ids=str,
)
def test_a_key_that_would_break_determinism_is_refused_by_name(keys, error):
    deployment(deterministic=False, **keys)
    with pytest.raises(SetupError, match=error):
        deployment(**keys)


def test_it_takes_the_gpu_where_there_is_one(monkeypatch):
    monkeypatch.setattr(devices, "_torch_has_gpus", lambda: True)
    assert devices.choose_devices(deployment(), 0, False)[0] == "cpu"
    assert devices.choose_devices(deployment(device="cpu"), 8, False)[0] == "cpu"
    for device in ("auto", "cuda"):
        assert devices.choose_devices(deployment(device=device), 8, False)[0] == "cuda"


def test_a_role_without_groups_is_checked_when_it_gets_one(tiny):
    spec = resolve_spec(deployment(model=str(tiny("granite")), prefill={"groups": 0}, decode=TP_2))
    assert spec.worker_settings(Role.DECODE, "cpu").deterministic
    with pytest.raises(SetupError, match=r"prefill\.tensor_parallel: must equal"):
        spec.worker_settings(Role.PREFILL, "cpu")


def test_check_refuses_a_gpu_whose_tiles_may_add_differently(tiny):
    with pytest.raises(SetupError, match="and this is sm100"):
        estimate_memory(resolve_spec(deployment(model=str(tiny("granite")))), find_gpu("b200"))


def test_check_counts_the_room_for_a_row_for_each_expert(tmp_path):
    folder = write_config(tmp_path, PUBLISHED["deepseek-v3"])

    def memory(deterministic):
        keys = {"prefill": {"groups": 0}, "decode": {"ranks": 16}, "deterministic": deterministic}
        [role] = estimate_memory(resolve_spec(deployment(model=str(folder), **keys)), find_gpu("h200")).roles
        return role.each_rank

    plain, expanded = memory(False), memory(True)
    assert expanded.all_to_all_bytes > 2**30  # DeepEP 1's low-latency buffer
    assert expanded.estimated_graph_bytes > plain.estimated_graph_bytes + 2**30
