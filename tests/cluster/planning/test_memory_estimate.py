import json

import pytest
import torch

from crossfeed.cluster.deployment import Deployment
from crossfeed.cluster.planning.engine_spec import Sharing
from crossfeed.cluster.planning.gpus import find_gpu
from crossfeed.cluster.planning.memory_budget import Buffers, DeviceBudget, rank_buffers
from crossfeed.cluster.planning.memory_estimate import GroupEstimator
from crossfeed.cluster.planning.native_spec import resolve_spec
from crossfeed.cluster.simulator.cost_model.estimated import Estimated
from crossfeed.core.errors import SetupError
from crossfeed.core.kv_cache.state_layout import StateLayout
from crossfeed.core.layout import Layout
from crossfeed.core.protocol.roles import Role
from crossfeed.models.platform import CPU
from crossfeed.models.state_pool import StatePool
from crossfeed.workers.native.runner.driver_runner import DriverRunner
from tests.support.published import PUBLISHED
from tests.support.tiny import CONFIGS, write_config

GIB = 2**30


@pytest.fixture
def folder(tmp_path):
    """folder(name) holds nothing but that model's config.json."""
    return lambda name: write_config(tmp_path / name, (PUBLISHED | CONFIGS)[name])


@pytest.fixture
def check(cli, folder):
    def check(name, *arguments):
        code, out, err = cli("check", folder(name), "--json", *arguments)
        return code, json.loads(out), err

    return check


def decode_only(ranks):
    return "--prefill=0", f"--decode=1x{ranks}"


def test_host_memory_is_counted_in_tokens_and_comes_out_of_a_cpu_ranks_kv_cache(cli, check, folder):
    _, result, _ = check(
        "granite-1b", "--set=cache.host_memory=48GiB", "--decode=1x2", "--set=decode.tensor_parallel=2"
    )
    assert [role["each_rank"]["host_tokens"] for role in result["roles"]] == [2**20, 2**21]
    code, _, err = cli("check", folder("granite-1b"), "--set=cache.host_memory=1MB")
    assert code == 1 and "is less than one page" in err

    def pages(kind, host_memory):
        spec = resolve_spec(Deployment(model=str(folder("granite-1b")), cache={"host_memory": host_memory}))
        return spec.size_pool(Sharing("it", kind, 100 * GIB, (GIB,), (Role.DECODE,)), 99 * GIB)

    assert [pages(kind, 0) - pages(kind, 3 * GIB) for kind in ("cpu", "cuda")] == [2048, 0]


def test_without_a_gpu_a_file_is_validated_and_sized(cli, folder, tmp_path):
    file = tmp_path / "deployment.yaml"
    file.write_text(f"model: {folder('granite-1b')}\ndecode: {{groups: 3, ranks: 4}}")
    code, out, err = cli("check", "-f", file)
    assert (code, err) == (0, "")
    rows = [line.split() for line in out.splitlines()]
    assert ["each", "rank", "prefill", "1x1", "decode", "3x4"] in rows
    # 1,334,628,352 parameters, of which 1,207,959,552 are in the experts.
    assert ["weights", "2.49", "GiB", "817.6", "MiB"] in rows
    assert "49,152 bytes of KV per token" in out and "(estimate)" in out and "KV cache" not in out


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--decode=1x5"], "decode.ranks: 32 experts do not divide among 5 ranks"),
        (["--set=limits.max_context=200000"], "more than the model's max_position_embeddings"),
        (["--decode=1x3", "--set=decode.tensor_parallel=3"], "decode.tensor_parallel: 3 does not divide"),
        (["--prefill=1x25", "--set=prefill.pipeline_parallel=25"], "prefill.pipeline_parallel: 25 is more"),
        (["--set=fp8_products=true"], "fp8_products needs a checkpoint with FP8 weights"),
        (
            ["--prefill=1x2", "--set=prefill.context_parallel=2"],
            "prefill.context_parallel: needs a model with MLA",
        ),
        (["--gpu=t4"], "unknown GPU 't4'; the known ones are a100"),
        (["--gpu=h200", "--set=device=cpu"], "the deployment's device is cpu"),
    ],
)
def test_a_mistake_is_named(cli, folder, arguments, expected):
    code, out, err = cli("check", folder("granite-1b"), *arguments)
    assert (code, out) == (1, "") and expected in err


@pytest.mark.parametrize(
    ("name", "kv_bytes"),
    [
        ("granite-1b", 24 * 8 * (128 + 16)),
        ("deepseek-v2-lite", 27 * (512 + 2 * 64 + 16)),
        ("deepseek-v3.2", 61 * (512 + 2 * 64 + 16 + 128 + 16)),
        ("deepseek-v4-flash", 21 * (512 + 16 + 128 + 16) // 4 + 20 * 2 * 512 // 128),
        ("minimax-m3", 60 * 4 * (256 + 16) + 57 * 2 * 128),
    ],
)
def test_an_fp8_cache_takes_a_byte_for_a_value_and_16_for_an_entrys_scales(folder, name, kv_bytes):
    keys = {"cache": {"dtype": "fp8"}, "prefill": {"groups": 0}, "decode": {"ranks": 32}}
    spec = resolve_spec(Deployment(model=str(folder(name)), **keys))
    assert spec.whole_state.page_bytes == kv_bytes * spec.whole_state.page_size
    assert spec.worker_settings(Role.DECODE, "cuda").fp8.cache


@pytest.mark.parametrize(
    ("keys", "index_key_bytes"), [({}, 128 + 16), ({"fp8_products": False}, 256), ({"device": "cpu"}, 256)]
)
def test_index_keys_are_fp8_with_fp8_products(folder, keys, index_key_bytes):
    sizes = {"prefill": {"groups": 0}, "decode": {"ranks": 32}}
    spec = resolve_spec(Deployment(model=str(folder("deepseek-v3.2")), **sizes, **keys))
    assert spec.whole_state.page_bytes == 61 * (2 * 576 + index_key_bytes) * spec.whole_state.page_size
    assert spec.stages(Role.DECODE, "cpu")[0].states[1].width == 128  # where `device: auto` finds no GPU


def test_fp8_gemms_reach_the_ranks_unless_the_blocks_are_wrong(tmp_path):
    def settings(block):
        stated = {"quantization_config": {"quant_method": "fp8", "weight_block_size": block}}
        model = str(write_config(tmp_path, CONFIGS["deepseek_v3"] | stated))
        return resolve_spec(Deployment(model=model, fp8_products=True)).worker_settings(Role.DECODE, "cuda")

    assert settings([128, 128]).fp8.products
    with pytest.raises(SetupError, match=r"weight_block_size of \(128, 128\), not \(64, 64\)"):
        settings([64, 64])


@pytest.mark.parametrize(
    ("block", "device", "keys", "expected"),
    [
        (128, "cuda", {"dtype": "bfloat16"}, True),
        (128, "cuda", {"dtype": "bfloat16", "fp8_products": False}, False),
        (128, "cuda", {"dtype": "float32"}, False),
        (128, "cpu", {"dtype": "bfloat16"}, False),
        (64, "cuda", {"dtype": "bfloat16"}, False),
    ],
)
def test_fp8_gemms_are_the_default_on_a_gpu(tmp_path, block, device, keys, expected):
    stated = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [block, block]}}
    model = str(write_config(tmp_path, CONFIGS["deepseek_v3"] | stated))
    settings = resolve_spec(Deployment(model=model, **keys)).worker_settings(Role.DECODE, device)
    assert settings.fp8.products is expected


@pytest.mark.parametrize(
    ("name", "device", "keys", "expected"),
    [
        ("deepseek-v3", "cuda", {}, True),
        ("deepseek-v3", "cuda", {"decode": {"ranks": 8, "fp8_dispatch": False}}, False),
        ("deepseek-v3", "cuda", {"decode": {"ranks": 1}}, False),
        ("deepseek-v3", "cuda", {"fp8_products": False}, False),
        ("deepseek-v3", "cuda", {"deterministic": True}, False),
        ("deepseek-v3", "cpu", {}, False),
        ("deepseek-v4-flash", "cuda", {}, False),
        ("deepseek-v2-lite", "cuda", {}, False),
        ("deepseek-v2-lite", "cuda", {"decode": {"ranks": 8, "fp8_dispatch": True}}, True),
    ],
)
def test_fp8_dispatch_is_the_default_for_w8a8_experts(folder, name, device, keys, expected):
    keys = {"prefill": {"groups": 0}, "decode": {"ranks": 8}} | keys
    settings = resolve_spec(Deployment(model=str(folder(name)), **keys)).worker_settings(Role.DECODE, device)
    assert settings.experts.fp8_dispatch is expected


@pytest.mark.parametrize(
    ("width", "ignored", "expected"),
    [(128, [], True), (192, [], False), (128, ["model.layers.2.mlp"], False)],
    ids=["whole blocks", "blocks that fusion cuts", "a 16-bit layer"],
)
def test_fp8_dispatch_is_not_the_default_if_any_expert_takes_16_bits(tmp_path, width, ignored, expected):
    stated = {"quant_method": "fp8", "weight_block_size": [128, 128], "ignored_layers": ignored}
    config = CONFIGS["deepseek_v3"] | {"moe_intermediate_size": width, "quantization_config": stated}
    deployment = Deployment(model=str(write_config(tmp_path, config)), dtype="bfloat16", decode={"ranks": 2})
    assert resolve_spec(deployment).worker_settings(Role.DECODE, "cuda").experts.fp8_dispatch is expected


def stating_activations(activations):
    """Each library's config for FP8 weights."""
    weights = {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [128, 128]}
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    layer = {"weight": {"dtype": "fp8_e4m3", "qscheme": "per_tensor"}, "input_tensors": activations}
    return {
        "compressed-tensors": {"format": "float-quantized", "config_groups": {"group_0": group}},
        "quark": {"global_quant_config": layer, "export": {"weight_format": "real_quantized"}},
        "modelopt": {"quant_algo": "FP8" if activations else "FP8_PB_WO"},
    }


@pytest.mark.parametrize("method", stating_activations(None))
def test_a_weight_only_fp8_checkpoint_gets_fp8_gemms_only_on_request(tmp_path, method):
    def has_products(activations, **keys):
        stated = {"quant_method": method} | stating_activations(activations)[method]
        model = str(write_config(tmp_path, CONFIGS["deepseek_v3"] | {"quantization_config": stated}))
        spec = resolve_spec(Deployment(model=model, dtype="bfloat16", **keys))
        return spec.worker_settings(Role.DECODE, "cuda").fp8.products

    assert has_products({"dynamic": True}) and has_products(None, fp8_products=True)
    assert not has_products(None)


def test_an_fp8_cache_holds_more_tokens_here_and_in_the_simulator(check, folder):
    wide, narrow = (
        check("granite-1b", "--gpu=h200", f"--set=cache.dtype={name}")[1] for name in ("auto", "fp8")
    )
    assert (wide["kv_bytes_per_token"], narrow["kv_bytes_per_token"]) == (49_152, 27_648)
    tokens = narrow["roles"][-1]["each_rank"]["kv_tokens"]
    assert tokens == pytest.approx(49_152 / 27_648 * wide["roles"][-1]["each_rank"]["kv_tokens"], rel=1e-3)
    asked = Deployment(model=str(folder("granite-1b")), cache={"dtype": "fp8"})
    estimated = Estimated(asked, find_gpu("h200"))
    assert (estimated.kv_bytes_per_token, estimated.group(asked, Role.DECODE).size.pool_tokens) == (
        27_648,
        tokens,
    )


def test_helm_values_give_the_deployment_and_its_nodes(cli, folder, tmp_path):
    def buffers(gpus):
        file = tmp_path / "values.yaml"
        file.write_text(
            f"workers: {{gpus: {gpus}}}\ndeployment: {{prefill: {{groups: 0}}, decode: {{ranks: 8}}}}"
        )
        code, out, error = cli("check", folder("deepseek-v2-lite"), "--json", "--gpu=h200", "-f", file)
        return error if code else json.loads(out)["roles"][0]["each_rank"]["all_to_all_bytes"]

    assert 0 < buffers(8) != buffers(4)
    assert "device is cpu" in buffers(0)
    assert "workers.gpus: should be a whole number" in buffers("eight")


def test_the_parts_of_a_rank_fill_its_share_of_the_gpu(check):
    code, result, _ = check("deepseek-v4-flash", "--gpu=H200", "--prefill=2x4", "--decode=1x8")
    assert (code, result["fits"], result["kv_bytes_per_token"]) == (0, True, 6292)
    assert 138 * GIB < result["gpu_usable_bytes"] < 140 * GIB
    for rank in (role["each_rank"] for role in result["roles"]):
        assert rank.pop("host_bytes") == 0
        parts = [value for name, value in rank.items() if name.endswith("_bytes")]
        assert min(parts) > 0 and rank["kv_bytes"] == rank["kv_tokens"] * 6292
        assert 0 < 0.9 * result["gpu_usable_bytes"] - sum(parts) <= 2 * 128 * 6292  # scratch, and rounding


def test_the_kv_cache_bounds_the_context_and_max_tokens_bounds_the_kv_cache(check):
    result = check("minimax-m3", "--gpu=b200", *decode_only(8))[1]
    assert result["max_context"] == result["roles"][0]["each_rank"]["kv_tokens"] < 524288
    result = check("granite-1b", "--gpu=l40s", "--set=cache.max_tokens=1000")[1]
    assert [role["each_rank"]["kv_tokens"] for role in result["roles"]] == [992, 992]


@pytest.mark.parametrize(
    ("gpu", "asked_tokens", "step_tokens_suffice"), [("h200", 8192, True), ("h100", 32768, False)]
)
def test_the_suggested_layout_fits_and_a_smaller_one_does_not(check, gpu, asked_tokens, step_tokens_suffice):
    asked = f"--gpu={gpu}", f"--set=limits.max_step_tokens={asked_tokens}"
    code, result, err = check("deepseek-v3", *asked, *decode_only(4))
    ranks, tensor, pipeline, step_tokens, kv_tokens = result["smallest_layout"].values()
    assert (tensor, pipeline) == (1, 1)
    assert (code, result["fits"], step_tokens == asked_tokens) == (1, False, step_tokens_suffice)
    assert "decode does not fit" in err and "the weights need" in err and f"has {ranks} rank(s)" in err
    assert ("decode.max_step_tokens" in err) != step_tokens_suffice

    settings = (*asked, f"--set=decode.max_step_tokens={step_tokens}")
    code, result, _ = check("deepseek-v3", *settings, *decode_only(ranks))
    assert (code, result["roles"][0]["each_rank"]["kv_tokens"]) == (0, kv_tokens)
    assert check("deepseek-v3", *settings, *decode_only(ranks // 2))[0] == 1


@pytest.mark.parametrize("ranks", [64, 128])
def test_a_wide_decode_group_keeps_most_of_its_memory_for_kv(check, ranks):
    code, result, _ = check("deepseek-v3", "--gpu=h200", "--prefill=1x32", f"--decode=1x{ranks}")
    prefill, decode = result["roles"]
    assert (code, prefill["max_step_tokens"], decode["max_step_tokens"]) == (0, 8192, 2048)
    assert decode["each_rank"]["kv_bytes"] >= 75 * GIB


@pytest.mark.parametrize(
    ("keys", "prefill", "decode"),
    [
        ({}, (256, 8192), (256, 4096)),
        ({"limits": {"max_running": 9, "max_step_tokens": 99}}, (9, 99), (9, 99)),
        (
            {"limits": {"max_running": 9}, "prefill": {"max_running": 3, "max_step_tokens": 33}},
            (3, 33),
            (9, 4096),
        ),
        ({"limits": {"max_step_tokens": 99}, "decode": {"max_step_tokens": 33}}, (256, 99), (256, 33)),
        ({"prefill": {"groups": 0}}, (256, 8192), (256, 8192)),
        ({"prefill": {"max_step_tokens": 33}, "router": {"remote_prefill": "never"}}, (256, 33), (256, 33)),
    ],
)
def test_each_role_has_its_own_limits_and_a_colocated_group_prefills(folder, keys, prefill, decode):
    keys = keys | {"decode": {"ranks": 16, **keys.get("decode", {})}}
    spec = resolve_spec(Deployment(model=str(folder("granite-1b")), **keys))
    limits = [spec.worker_settings(role, "cuda").limits for role in (Role.PREFILL, Role.DECODE)]
    assert [(each.max_running, each.max_step_tokens) for each in limits] == [prefill, decode]


def test_tp_and_pp_divide_the_weights_and_the_cache(check, cli, folder):
    split = ("--decode=1x4", "--set=decode.tensor_parallel=2", "--set=decode.pipeline_parallel=2")
    code, result, _ = check("granite-1b", "--gpu=mi355x", *split)
    whole, quarter = (role["each_rank"] for role in result["roles"])
    assert (code, result["kv_bytes_per_token"]) == (0, 49_152)
    assert quarter["kv_bytes"] == quarter["kv_tokens"] * 49_152 // 4
    assert quarter["weight_bytes"] == pytest.approx(whole["weight_bytes"] / 4, rel=0.05)
    assert "tensor x pipeline 1 x 1 2 x 2" in " ".join(cli("check", folder("granite-1b"), *split)[1].split())


def test_cp_divides_the_experts_and_the_working_memory_but_not_the_cache(check):
    code, result, _ = check(
        "deepseek-v2-lite", "--gpu=h200", "--prefill=1x4", "--decode=1x4", "--set=prefill.context_parallel=4"
    )
    cp_rank, replica = (role["each_rank"] for role in result["roles"])
    assert (code, [role["context_parallel"] for role in result["roles"]]) == (0, [4, 1])
    assert cp_rank["weight_bytes"] == replica["weight_bytes"]
    assert cp_rank["kv_bytes"] == cp_rank["kv_tokens"] * result["kv_bytes_per_token"]
    assert cp_rank["estimated_working_bytes"] < 0.7 * replica["estimated_working_bytes"]


def test_a_dense_model_too_large_for_one_gpu_is_given_tp(cli, tmp_path):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "head_dim": 128}
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8, "torch_dtype": "bfloat16"}
    arguments = ("check", write_config(tmp_path, CONFIGS["llama"] | sizes | heads), "--gpu=l40s")
    code, _, err = cli(*arguments, *decode_only(1))
    assert code == 1 and "With decode.tensor_parallel=4, the smallest layout that fits has 4 rank(s)" in err
    assert cli(*arguments, *decode_only(4), "--set=decode.tensor_parallel=4")[0] == 0


def test_when_no_layout_fits_it_says_so(cli, folder):
    code, out, err = cli("check", folder("granite"), "--gpu=h100", "--set=limits.memory_fraction=0.0001")
    assert code == 1 and "weights" in out and "No layout fits on h100" in err


def test_buffers_are_what_a_rank_allocates(folder):
    spec = resolve_spec(Deployment(model=str(folder("deepseek_v4")), limits={"max_running": 5}))
    limits, model = spec.scheduler_limits(Role.DECODE, CPU), spec.checkpoint.outline("float32", Layout())
    pool = StatePool(StateLayout(model.states, limits.page_size), 0, CPU.device, limits.rings)
    runner = DriverRunner(model, pool, limits, CPU)
    sampler = sum(held.nbytes for held in vars(runner._sampler).values() if isinstance(held, torch.Tensor))
    allocated = Buffers(pool.rings.nbytes, sampler, runner._inputs._page_table.nbytes)
    assert rank_buffers(limits, pool.layout, model.vocab_size) == allocated


def test_buffers_count_even_where_the_free_memory_does_not_show_them():
    budget = DeviceBudget("host", 10_000, 1.0, weight_bytes=(1000, 1000), buffers=Buffers(100, 300, 100))
    assert budget.pages_per_rank(free_when_loaded=8000, page_bytes=100, page_size=32, context=None) == 34


def test_no_layout_is_sized_whose_weights_exceed_the_memory_fraction(check, monkeypatch):
    sized, fullest_rank = [], GroupEstimator.fullest_rank
    monkeypatch.setattr(
        GroupEstimator, "fullest_rank", lambda *given: sized.append(1) or fullest_rank(*given)
    )
    code, result, _ = check("granite-1b", "--gpu=h200", "--prefill=0", "--set=limits.memory_fraction=0.00001")
    assert (code, result["smallest_layout"], len(sized)) == (1, None, 1)
