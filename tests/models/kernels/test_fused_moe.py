from unittest import mock

import pytest
import torch

from crossfeed.models.kernels.activation import SILU, GatedActivation
from crossfeed.models.kernels.dequantize import dense
from crossfeed.models.kernels.fused_moe import batched_experts, fused_experts
from tests.models.kernels.formats import FORMATS, random_quantized
from tests.models.kernels.harness import KernelHarness

GPU = KernelHarness("cuda", torch.bfloat16)

# The interpreter computes with numpy, which warns of NaN even where the result is dropped.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def expert_inputs(harness, tokens, experts, top_k, hidden, width):
    """A quarter of the choices are for another rank's experts, and have a weight that must not matter."""
    topk_ids = torch.rand(tokens, experts, device=harness.device).topk(top_k).indices.to(torch.int32)
    topk_weights = torch.rand(tokens, top_k, device=harness.device)
    elsewhere = torch.rand_like(topk_weights) < 0.25
    return (
        harness.random(tokens, hidden),
        topk_ids.masked_fill(elsewhere, -1),
        topk_weights.masked_fill(elsewhere, torch.nan),
        harness.random(experts, 2 * width, hidden, scale=hidden**-0.5),
        harness.random(experts, hidden, width, scale=width**-0.5),
    )


@pytest.mark.parametrize(
    ("tokens", "experts", "top_k"),
    [(0, 4, 2), (1, 12, 3), (16, 4, 4), (17, 5, 2), (70, 6, 3), (100, 3, 2), (300, 3, 2)],
)
def test_fused_experts(harness, tokens, experts, top_k):
    harness.assert_agree(fused_experts, *expert_inputs(harness, tokens, experts, top_k, hidden=80, width=48))


@pytest.mark.parametrize(("hidden", "width"), [(512, 256), (400, 200)])
def test_large_m_with_several_n_tiles_per_program(harness, monkeypatch, hidden, width):
    from crossfeed.models.kernels.triton import fused_moe

    tile = fused_moe.Tile(16, 128, 32, 4, 2)
    monkeypatch.setattr(
        fused_moe, "_kernel_config", lambda *_: fused_moe.MoeKernelConfig(True, tile, tile, n_tiles=2)
    )
    harness.assert_agree(fused_experts, *expert_inputs(harness, 20, 2, 2, hidden, width))


def test_few_tokens_that_share_experts_among_many(harness):
    hidden, topk_ids, topk_weights, w13, w2 = expert_inputs(harness, 3, 13, 3, hidden=80, width=48)
    topk_ids.copy_(torch.tensor([[12, 0, 5], [5, -1, 12], [-1, 7, 5]]))
    inputs = hidden, topk_ids, torch.rand_like(topk_weights), w13, w2
    harness.assert_agree(fused_experts, *inputs, GatedActivation(1.25, 1.702, 1.0))


def check_quantized(harness, name, tokens, experts, top_k, hidden, width):
    *routed, _, _ = expert_inputs(harness, tokens, experts, top_k, hidden, width)
    w13 = random_quantized(harness, name, experts, 2 * width, hidden)
    harness.assert_agree(fused_experts, *routed, w13, random_quantized(harness, name, experts, hidden, width))


@pytest.mark.parametrize("name", FORMATS)
def test_quantized_experts(harness, name):
    check_quantized(harness, name, tokens=3, experts=2, top_k=2, hidden=160, width=96)


@pytest.mark.parametrize("name", ["mxfp8", "mxfp4", "nvfp4", "int4", "int4-zero-points"])
def test_experts_of_whole_words_of_scales(harness, name):
    check_quantized(harness, name, tokens=3, experts=2, top_k=2, hidden=384, width=128)


@pytest.mark.parametrize("name", ["mxfp8", "mxfp4"])
def test_every_mx_code_is_unpacked_exactly(harness, name):
    """One-hot inputs read the matrix back. Rows hold every byte but FP8's NaN, at scales far apart."""
    from crossfeed.models.kernels.triton import fused_moe, mx_gemm

    weight = random_quantized(harness, name, 1, 16, 512)
    codes = torch.rand(weight.values.shape, device=harness.device).argsort().to(torch.uint8)
    weight.values.view(torch.uint8).copy_(codes if name == "mxfp4" else codes * (codes & 127 != 127))
    reach = 5 if harness.dtype == torch.float16 else 53
    weight.scales.random_(127 - reach, 128 + reach)
    pack_factor = mx_gemm.mx_pack_factor(weight)
    assert pack_factor > 1

    chosen = torch.arange(0, 512, 7, device=harness.device)
    x = mx_gemm.to_unpacking_order(torch.eye(512).to(harness.device, harness.dtype)[chosen], pack_factor)
    ids = torch.zeros(len(x), 1, dtype=torch.int32, device=harness.device)
    tile = fused_moe.Tile(16, 64, 128, 4, 2)
    output = fused_moe._grouped_gemm(x, weight, ids, fused_moe.moe_align(ids, 1), tile, None, pack_factor)
    assert torch.equal(output, dense(weight[0], harness.dtype).T[chosen])


@pytest.mark.parametrize("name", ["nvfp4", "int4", "int4-zero-points"])
def test_every_4_bit_code_is_unpacked_exactly(harness, name):
    """One-hot inputs read the matrix back. NVFP4's scales take every E4M3 value but NaN."""
    from crossfeed.models.kernels.triton import fused_moe, mx_gemm

    weight = random_quantized(harness, name, 1, 16, 384)
    if name == "nvfp4":
        codes = torch.randperm(weight.scales.numel(), device=harness.device) % 256
        weight.scales.view(torch.uint8).view(-1).copy_(codes * (codes & 127 != 127))
    assert mx_gemm.mx_pack_factor(weight) == 4

    chosen = torch.arange(0, 384, 13, device=harness.device)
    x = mx_gemm.to_unpacking_order(torch.eye(384).to(harness.device, harness.dtype)[chosen], 4)
    ids = torch.zeros(len(x), 1, dtype=torch.int32, device=harness.device)
    tile = fused_moe.Tile(16, 64, 256, 4, 2)
    output = fused_moe._grouped_gemm(x, weight, ids, fused_moe.moe_align(ids, 1), tile, None, 4)
    assert torch.equal(output, dense(weight[0], harness.dtype).T[chosen])


@pytest.mark.parametrize("tokens", [1, 40, 100, 150, 500, 1000])
@pytest.mark.parametrize("name", ["fp8-joined", "mxfp8", "mxfp4", "nvfp4", "int4", "int4-zero-points"])
def test_quantized_experts_in_every_bucket(gpu_harness, name, tokens):
    check_quantized(gpu_harness, name, tokens, experts=16, top_k=3, hidden=1024, width=640)


FOUR_BIT = ["mxfp4", "nvfp4", "int4", "int4-zero-points"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*FOUR_BIT, "int4-128", "int4-zero-points-32", "int4-zero-points-64"])
def test_hoppers_w4a16_kernel_unpacks_every_code_exactly(name):
    from crossfeed.models.kernels.triton.hopper import w4a16_gemm
    from crossfeed.models.kernels.triton.mx_gemm import to_unpacking_order

    weight = random_quantized(GPU, name, 1, 768, 1536)[0]
    if name == "nvfp4":
        codes = torch.randint_like(weight.scales.view(torch.uint8), 256)
        weight.scales.view(torch.uint8).copy_(codes * (codes & 127 != 127))
    x = to_unpacking_order(torch.eye(1536, dtype=GPU.dtype, device="cuda")[:-5], 4)
    assert w4a16_gemm.is_supported(x, weight)
    assert torch.equal(w4a16_gemm.w4a16_gemm(x, weight, len(x)), dense(weight, GPU.dtype).T[:-5])


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "experts"), [(21, 7), (250, 7), (250, 29)])
@pytest.mark.parametrize("name", FOUR_BIT)
def test_hoppers_w4a16_kernel_gives_the_portable_ones_bits(name, tokens, experts, monkeypatch):
    """So a row's result does not depend on its batch, which decides between them."""
    from crossfeed.models.kernels.triton.hopper import w4a16_gemm

    *routed, _, _ = expert_inputs(GPU, tokens, experts, 3, 1536, 512)
    weights = (
        random_quantized(GPU, name, experts, 1024, 1536),
        random_quantized(GPU, name, experts, 1536, 512),
    )
    with mock.patch.object(w4a16_gemm, "w4a16_gemm", wraps=w4a16_gemm.w4a16_gemm) as kernel:
        output = fused_experts(*routed, *weights)
    assert kernel.call_count == 2
    GPU.assert_close(output, GPU.reference(fused_experts, *routed, *weights))
    monkeypatch.setattr(w4a16_gemm, "is_supported", lambda *_: False)
    assert torch.equal(output, fused_experts(*routed, *weights))


@pytest.mark.gpu
@pytest.mark.parametrize("width", [512, 384], ids=["both", "w13-only"])
def test_hoppers_w4a16_kernel_on_rows_batched_by_expert(width):
    counts = torch.tensor([3, 0, 131, 64, 150], dtype=torch.int32, device="cuda")
    used = torch.arange(150, device="cuda") < counts[:, None]
    hidden = GPU.random(5, 150, 1536).masked_fill(~used[..., None], torch.nan)
    weights = (
        random_quantized(GPU, "nvfp4", 5, 2 * width, 1536),
        random_quantized(GPU, "nvfp4", 5, 1536, width),
    )
    arguments = hidden, counts, *weights, SILU, 300
    GPU.assert_close(batched_experts(*arguments)[used], GPU.reference(batched_experts, *arguments)[used])


@pytest.mark.parametrize("expert", [-1, 2])
def test_every_token_makes_the_same_choice(harness, expert):
    hidden, topk_ids, topk_weights, w13, w2 = expert_inputs(harness, 130, 3, 1, hidden=80, width=48)
    harness.assert_agree(fused_experts, hidden, topk_ids.fill_(expert), topk_weights.fill_(0.5), w13, w2)


@pytest.mark.parametrize("tokens", [1, 7, 30, 64, 100, 256, 500, 1000, 4099, 9001])
@pytest.mark.parametrize("shape", [(32, 8, 1024, 512), (64, 6, 2048, 1408)], ids=str)
def test_every_bucket_at_full_size_gives_the_same_bits_twice(gpu_harness, tokens, shape):
    inputs = expert_inputs(gpu_harness, tokens, *shape)
    gpu_harness.assert_agree(fused_experts, *inputs)
    assert torch.equal(fused_experts(*inputs), fused_experts(*inputs))


@pytest.mark.parametrize(
    ("counts", "name"),
    [((70, 0, 3), None), ((0, 0, 0), None), ((18, 0, 3), "mxfp4"), ((2, 0, 3), "int4")],
    ids=str,
)
def test_batched_experts(harness, counts, name):
    *_, w13, w2 = expert_inputs(harness, 0, 3, 1, hidden=80, width=48)
    if name:
        w13, w2 = (random_quantized(harness, name, 3, outputs, 128) for outputs in (256, 128))
    counts = torch.tensor(counts, dtype=torch.int32, device=harness.device)
    used = torch.arange(72, device=harness.device) < counts[:, None]
    hidden = harness.random(3, 72, 128 if name else 80).masked_fill(~used[:, :, None], torch.nan)
    topk_ids = used.nonzero()[:, :1].int()
    topk_weights = torch.ones(topk_ids.shape, device=harness.device)
    expected = harness.reference(fused_experts, hidden[used], topk_ids, topk_weights, w13, w2)
    inputs = hidden, counts, w13, w2, GatedActivation(), 8
    harness.assert_close(harness.triton(batched_experts)(*inputs)[used], expected)
    torch.testing.assert_close(harness.reference(batched_experts, *inputs)[used], expected)
