"""The vLLM engine's spec, where vLLM is not installed."""

import json

import pytest

from crossfeed.cluster.controller.state.release import Release
from crossfeed.cluster.deployment import Deployment
from crossfeed.cluster.planning.engines import resolve_spec
from crossfeed.core.errors import SetupError
from crossfeed.core.protocol.roles import Capability, Role

WIDE = {"ranks": 4}
FP8 = {"dtype": "fp8"}


@pytest.fixture
def model(tmp_path):
    """One that the native engine lacks, with its language settings nested."""
    language = {"vocab_size": 100, "eos_token_id": 3, "dtype": "float16"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "novel", "text_config": language}))
    return str(tmp_path)


def vllm_spec(model, **keys):
    return resolve_spec(Deployment(model=model, engine="vllm", **keys))


def test_the_native_engine_points_to_vllm(model):
    with pytest.raises(SetupError, match="--engine vllm"):
        resolve_spec(Deployment(model=model))


def test_the_facts_need_only_the_config(model):
    facts = vllm_spec(model).facts
    assert (facts.engine, facts.dtype, facts.vocab_size, facts.eos_token_ids) == (
        "vllm",
        "float16",
        100,
        (3,),
    )


def test_serving_without_vllm_names_the_extra(model):
    with pytest.raises(SetupError, match="its `vllm` extra"):
        vllm_spec(model).fetch()
    with pytest.raises(SetupError, match="its `vllm` extra"):
        vllm_spec(model).worker_settings(Role.DECODE, "cpu").build("127.0.0.1")


def test_engine_args_are_passed_on_and_override_defaults(model):
    given = {"--kv-cache-dtype": "fp8", "enforce_eager": False}
    arguments = vllm_spec(model, engine_args=given).worker_settings(Role.DECODE, "cpu").arguments
    assert (arguments["kv_cache_dtype"], arguments["enforce_eager"]) == ("fp8", False)


def test_with_its_own_speculation_a_seeded_request_is_not_resumed(model):
    assert set(vllm_spec(model).facts.capabilities) == set(Capability)
    speculating = vllm_spec(model, engine_args={"speculative-config": {"method": "ngram"}})
    assert set(Capability) - set(speculating.facts.capabilities) == {Capability.RESUME_SEED}


def test_to_the_routers_the_same_weights_on_another_engine_are_another_model(model):
    """They pair groups, and move streams, only within one model."""
    vllm = vllm_spec(model)
    release = Release(
        deployment=vllm.deployment, facts=vllm.facts, revision="same", kind="cpu", devices_per_rank=1
    )
    native = release.model_copy(update={"facts": vllm.facts.model_copy(update={"engine": "native"})})
    assert release.model_id != native.model_id


def test_an_fp8_cache_is_vllms_too(model):
    assert (
        vllm_spec(model, cache=FP8).worker_settings(Role.DECODE, "cuda").arguments["kv_cache_dtype"] == "fp8"
    )
    assert "kv_cache_dtype" not in vllm_spec(model).worker_settings(Role.DECODE, "cuda").arguments


def test_each_role_gets_its_own_all_to_all(model):
    plan = vllm_spec(model, prefill=WIDE | {"all_to_all": "deepep"}, decode=WIDE | {"all_to_all": "deepep"})
    backends = [plan.worker_settings(role, "cuda").expert_arguments["all2all_backend"] for role in Role]
    assert backends == ["deepep_high_throughput", "deepep_low_latency"]


@pytest.mark.parametrize(
    ("keys", "has_connector"),
    [
        ({"prefill": {"groups": 0}}, True),
        ({"router": {"remote_prefill": "never"}}, False),
        ({"prefill": {"groups": 0}, "decode": {"ranks": 2, "pipeline_parallel": 2}}, False),
    ],
)
def test_the_connector_is_there_unless_it_cannot_be_needed(model, keys, has_connector):
    assert vllm_spec(model, **keys).worker_settings(Role.DECODE, "cuda").has_connector is has_connector


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"engine_args": {"max-model-len": 9}}, "engine_args.max_model_len .* `limits.max_context`"),
        ({"engine_args": {"data_parallel_size": 2}}, "engine_args.data_parallel_size cannot be set"),
        (
            {"engine_args": {"--enable-lora": True}},
            "enable_lora cannot be set: .* does not serve LoRA adapters",
        ),
        ({"engine_args": {"kv_transfer_config": {}}}, "engine_args.kv_transfer_config cannot be set"),
        ({"decode": WIDE | {"fp8_dispatch": True}}, "decode.fp8_dispatch cannot be set"),
        ({"decode": WIDE | {"pipeline_parallel": 2}}, "decode.pipeline_parallel needs prefill.groups: 0"),
        ({"device": "cpu", "decode": WIDE | {"all_to_all": "mori"}}, "decode.all_to_all: mori needs GPUs"),
        ({"moe_backend": "deepgemm"}, "moe_backend cannot be set"),
        ({"fp8_products": True}, "fp8_products cannot be set"),
        ({"device": "cpu", "cache": FP8}, "cache.dtype: fp8 needs GPUs"),
        ({"cache": FP8, "engine_args": {"kv-cache-dtype": "auto"}}, "cannot both be set"),
        ({"device": "cpu", "decode": WIDE, "experts": {"redundant": 4}}, "experts.redundant needs GPUs"),
    ],
)
def test_what_vllm_would_not_honour_is_refused(model, keys, cause):
    with pytest.raises(SetupError, match=cause):
        vllm_spec(model, **keys)
