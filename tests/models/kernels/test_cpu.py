"""The C kernels beside their reference implementations, with and without AVX-512."""

import importlib
import platform
from dataclasses import replace

import pytest
import torch

from crossfeed.core.scheduler.sequence import PADDING_SLOT
from crossfeed.models.kernels import ops
from crossfeed.models.kernels.activation import SILU, GatedActivation, swiglu
from crossfeed.models.kernels.attention import paged_attention
from crossfeed.models.kernels.batch_invariance import batch_invariant_mode
from crossfeed.models.kernels.cpu import library
from crossfeed.models.kernels.cpu.gemm import PackedBf16Weights
from crossfeed.models.kernels.fused_moe import fused_experts
from crossfeed.models.kernels.moe_gate import ExpertMap, GateConfig, select_experts
from crossfeed.models.kernels.norm import fused_add_rms_norm, rms_norm
from crossfeed.models.kernels.rope import HeadNorm, Rotary, rotate_and_store
from crossfeed.models.layers.linear import Linear
from tests.models.kernels.harness import KernelHarness

PAGE_SIZE = 8


@pytest.fixture
def compiled_with(monkeypatch):
    def use(command):
        monkeypatch.setattr(library, "_COMPILE", command)
        library.load_library.cache_clear()

    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield use
    torch.set_num_threads(threads)
    library.load_library.cache_clear()


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=str)
def dtype(request):
    return request.param


@pytest.fixture(params=[[], ["-mno-avx512f"]], ids=["native", "narrow vectors"])
def harness(request, compiled_with, dtype):
    compiled_with(library._COMPILE + request.param * (platform.machine() == "x86_64"))
    torch.manual_seed(0)
    return KernelHarness("cpu", dtype)


def in_c(kernel):
    module = kernel.__module__.replace(".kernels.", ".kernels.cpu.")
    return getattr(importlib.import_module(module), kernel.__name__)


def exact_weights(*shape):
    return (torch.randn(shape) / shape[-1] ** 0.5).bfloat16().float()


@pytest.mark.parametrize("rows", [0, 1, 2, 3, 4, 9, 50])
def test_linear(harness, rows):
    weights, x = exact_weights(3, 37, 96), harness.random(rows, 100)[:, :96]
    output = PackedBf16Weights.pack_lossless(weights.to(harness.dtype))[2](x)
    harness.assert_close(output, (x.double() @ weights[2].double().T).float())


@pytest.mark.parametrize("activation", [SILU, GatedActivation(0.7, 1.702, 1.0)])
@pytest.mark.parametrize(("tokens", "width", "inner"), [(0, 32, 32), (1, 128, 32), (19, 64, 96)])
def test_fused_experts(harness, tokens, width, inner, activation):
    weights = exact_weights(7, 2 * inner, width), exact_weights(7, width, inner)
    ids = torch.rand(tokens, 8).argsort()[:, :3].int() - 1
    ids[1:2] = -1
    inputs = harness.random(tokens, width), ids, torch.rand(tokens, 3)
    packed = (PackedBf16Weights.pack_lossless(stack.to(harness.dtype)) for stack in weights)
    output = in_c(fused_experts)(*inputs, *packed, activation)
    harness.assert_close(output, harness.reference(fused_experts, *inputs, *weights, activation))


def test_the_activation_holds_for_huge_and_nan_inputs(harness):
    x = torch.tensor([-1e4, -90, -20, 0, 20, 90, 1e4, torch.nan]).to(harness.dtype)[:, None].repeat(1, 32)
    weights = torch.eye(32).repeat(1, 2, 1), torch.eye(32)[None]
    inputs = x, torch.zeros(8, 1, dtype=torch.int32), torch.ones(8, 1)
    output = in_c(fused_experts)(*inputs, *map(PackedBf16Weights.pack_lossless, weights))
    harness.assert_close(output, harness.reference(fused_experts, *inputs, *weights))


@pytest.mark.parametrize("activation", [SILU, GatedActivation(0.7, 1.702, 1.0)])
def test_swiglu(harness, activation):
    gate_up = harness.random(20, 80)[:, :74]
    harness.assert_close(in_c(swiglu)(gate_up, activation), harness.reference(swiglu, gate_up, activation))


@pytest.mark.parametrize("rows", [1, 20])
def test_rms_norm(harness, rows):
    x, update, weight = harness.random(rows, 50), harness.random(rows, 50), torch.randn(50)
    for arguments in ((x, weight), (x.view(rows, 5, 10)[:, 1:, :7], None)):
        harness.assert_close(in_c(rms_norm)(*arguments, 0.1), harness.reference(rms_norm, *arguments, 0.1))
    arguments, total = (x, update, 0.25, weight, 0.1), x.float() + 0.25 * update.float()
    expected = harness.reference(fused_add_rms_norm, *arguments)
    harness.assert_close(in_c(fused_add_rms_norm)(*arguments), expected)
    harness.assert_close(x, total)


@pytest.mark.parametrize("variant", ["plain", "partial, adjacent and normed"])
def test_rotate_and_store(harness, variant):
    batch, pages = harness.batch([0, 7, 300], [(5, 20)], PAGE_SIZE)
    rotary, norm = Rotary(torch.rand(6)), None
    if variant != "plain":
        rotary, norm = Rotary(torch.rand(4), True, 1.2), HeadNorm(torch.randn(8, 12), 0.1)
    qkv, cache = harness.random(23, 10, 12), harness.random(pages, 3, 2, PAGE_SIZE, 24)[:, 1]
    expected_cache = cache.to(torch.float32, copy=True)
    expected = rotate_and_store.__wrapped__(
        qkv.to(torch.float32, copy=True), rotary, expected_cache, batch, norm
    )
    harness.assert_close(in_c(rotate_and_store)(qkv, rotary, cache, batch, norm), expected)
    harness.assert_close(cache, expected_cache)


def test_decode_attention_reads_only_its_context(harness):
    batch, pages = harness.batch([0, 15, 16, 70], [], PAGE_SIZE)
    cache = harness.random(pages, 3, 2, PAGE_SIZE, 40)[:, 1]
    for slot, position in zip(batch.slots, batch.positions, strict=True):
        cache[batch.page_table[slot, position // PAGE_SIZE], :, position % PAGE_SIZE + 1 :] = torch.nan
    arguments = harness.random(4, 6, 20), cache, batch, 0.9
    expected = harness.reference(paged_attention, *arguments)
    assert expected.isfinite().all()
    harness.assert_close(in_c(paged_attention)(*arguments), expected)


@pytest.mark.parametrize("config", [GateConfig(3), GateConfig(2, "sigmoid", False, 2.5)])
def test_select_experts(harness, config):
    slots = torch.arange(PADDING_SLOT, 20, dtype=torch.int32)
    ours, theirs = (ExpertMap(torch.zeros(2, 9, dtype=torch.int64), None, slots, slots) for _ in range(2))
    bias = torch.randn(9) if config.scoring == "sigmoid" else None
    arguments = harness.random(20, 50), harness.random(9, 50, scale=0.2), config, bias, None
    torch.testing.assert_close(
        (in_c(select_experts)(*arguments, ours), ours.counts),
        (harness.reference(select_experts, *arguments, theirs), theirs.counts),
    )
    arguments[0].fill_(torch.nan)
    ids, weights = in_c(select_experts)(*arguments, ours)
    assert ids.tolist() == [list(range(config.top_k))] * 20 and weights.isnan().all()


def test_weights_that_need_float32_are_not_narrowed():
    weights = exact_weights(2, 16, 32)
    weights[1, 5, 7] *= 1 + 2**-20
    assert PackedBf16Weights.pack_lossless(weights) is None


def test_without_a_compiler_there_is_a_warning_and_the_same_output(compiled_with, caplog):
    compiled_with(["no-such-compiler"])
    weight = exact_weights(20, 64)
    assert torch.equal(Linear(weight)(torch.eye(64)), weight.T)
    assert torch.equal(rms_norm(weight, None, 0.1), rms_norm.__wrapped__(weight, None, 0.1))
    assert "could not be built" in caplog.text


def test_the_library_is_built_once_and_needs_no_writable_home(compiled_with, monkeypatch, tmp_path):
    quick = [*library._COMPILE, "-O0", "-mno-avx512f" if platform.machine() == "x86_64" else "-O0"]
    (tmp_path / "file").touch()
    for home in (tmp_path / "file", tmp_path):
        monkeypatch.setenv("XDG_CACHE_HOME", str(home))
        compiled_with(quick)
        assert library.load_library()
    monkeypatch.delattr(library, "_build")
    compiled_with(quick)
    assert library.load_library()


def test_the_heads_logits_are_not_rounded_to_bfloat16(harness):
    x, weight = harness.random(3, 64).bfloat16(), harness.random(40, 64).bfloat16()
    head = Linear(weight)
    head._matrices = [(PackedBf16Weights.pack_lossless(weight[None]), 40)]  # with AMX too
    torch.testing.assert_close(head.keep_float32()(x), x.float() @ weight.float().T)


def assert_rows_are_independent(function, x):
    """Each row alone on one thread gives the bits that it has among the others, on two."""
    together = function(x)
    torch.set_num_threads(1)
    assert torch.equal(torch.cat([function(row[None]) for row in x]), together)


# Each takes [rows, 100] and a matrix, [150, 100], so that every kind of tile is partial somewhere.
INVARIANT_OPS = {
    "linear": ops.linear,
    "strided linear": lambda x, weight: ops.linear(x[:, :64], weight[:37, 3:67]),
    "matmul": lambda x, weight: ops.matmul(x, weight[:100, :75]),
    "batched": lambda x, weight: ops.matmul(
        ops.linear(x.view(-1, 5, 20), x.view(-1, 5, 20)), x.view(-1, 5, 20)
    ),
    "sum": lambda x, _: ops.sum(ops.sum(x.view(-1, 4, 25), 1), -1, keepdim=True),
    "softmax": lambda x, _: ops.softmax(ops.softmax(x, -1).view(-1, 4, 25), 1),
    "log_softmax": lambda x, _: ops.log_softmax(x.float()).to(x.dtype),
    "logsumexp": lambda x, _: ops.logsumexp(x),
    "layer_norm": lambda x, weight: ops.layer_norm(x.float(), *weight[:2].float(), 0.1).to(x.dtype),
    "add_scaled_": lambda x, _: ops.add_scaled_(x.clone(), x.flip(1), 0.22),
    "topk": lambda x, _: ops.topk(x, 7)[0],
    "gates": lambda x, _: ops.sigmoid(x) + ops.sqrt(ops.softplus(30 * x.float())).to(x.dtype),
    "angles": lambda x, _: ops.cos(100 * x) + 2 * ops.sin(100 * x),
    "logs": lambda x, _: (
        ops.log(x.abs() + 1) + ops.log1p(x.abs()) + ops.rsqrt(x.abs() + 1) + ops.exp(-x.abs())
    ),
}


@pytest.mark.parametrize("name", INVARIANT_OPS)
def test_a_batch_invariant_op(harness, name):
    x, weight, function = harness.random(70, 100), harness.random(150, 100, scale=0.1), INVARIANT_OPS[name]
    expected = function(x, weight).float()
    with batch_invariant_mode():
        harness.assert_close(function(x, weight), expected)
        assert_rows_are_independent(lambda rows: function(rows, weight), x)


def test_the_packed_gemm_is_batch_invariant(harness):
    """It is wide enough for AMX to take its rows in two passes."""
    packed = PackedBf16Weights.pack_lossless(exact_weights(1, 70, 8192).to(harness.dtype))
    assert_rows_are_independent(replace(packed, out_dtype=torch.float32), harness.random(119, 8192))


def test_a_chunks_tokens_attend_as_decodes_do(harness):
    batch, pages = harness.batch([3], [(20, 37), (0, 5)], PAGE_SIZE)
    queries, cache = harness.random(43, 6, 20), harness.random(pages, 2, PAGE_SIZE, 40)

    def attend(rows):
        some = replace(batch, positions=batch.positions[rows], slots=batch.slots[rows])
        return paged_attention(queries[rows], cache, some, 0.9)

    expected = harness.reference(paged_attention, queries, cache, batch, 0.9)
    with batch_invariant_mode():
        harness.assert_close(attend(slice(None)), expected)
        assert_rows_are_independent(attend, torch.arange(43))


def test_top_k_breaks_ties_by_index():
    scores = torch.tensor([-torch.inf, -0.0, 0.0, -1, 2, -0.0, 2, -torch.inf, -1]).repeat(5)
    with batch_invariant_mode():
        assert ops.topk(scores, 45)[1].tolist() == scores.sort(descending=True, stable=True).indices.tolist()
