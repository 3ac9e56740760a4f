import pytest
import torch

from crossfeed.models.kernels.activation import GatedActivation
from crossfeed.models.kernels.dequantize import dense
from crossfeed.models.kernels.fused_moe import batched_experts, fused_experts
from tests.models.kernels.formats import FORMATS, random_quantized

# The interpreter computes with numpy, which warns of NaN even where the result is dropped.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def expert_inputs(twins, tokens, experts, top_k, hidden, width):
    """A quarter of the choices are for another rank's experts, and have a weight that must not matter."""
    expert_ids = torch.rand(tokens, experts, device=twins.device).topk(top_k).indices.to(torch.int32)
    weights = torch.rand(tokens, top_k, device=twins.device)
    elsewhere = torch.rand_like(weights) < 0.25
    return (
        twins.random(tokens, hidden),
        expert_ids.masked_fill(elsewhere, -1),
        weights.masked_fill(elsewhere, torch.nan),
        twins.random(experts, 2 * width, hidden, scale=hidden**-0.5),
        twins.random(experts, hidden, width, scale=width**-0.5),
    )


@pytest.mark.parametrize(
    ("tokens", "experts", "top_k"),
    [(0, 4, 2), (1, 12, 3), (16, 4, 4), (17, 5, 2), (70, 6, 3), (100, 3, 2), (300, 3, 2)],
)
def test_expert_mlp(twins, tokens, experts, top_k):
    twins.assert_agree(fused_experts, *expert_inputs(twins, tokens, experts, top_k, hidden=80, width=48))


@pytest.mark.parametrize(("hidden", "width"), [(512, 256), (400, 200)])
def test_busy_experts_whose_programs_span_several_tiles(twins, monkeypatch, hidden, width):
    from crossfeed.models.kernels.triton import fused_moe

    tile = fused_moe.Tile(16, 128, 32, 4, 2)
    monkeypatch.setattr(fused_moe, "_plan", lambda *_: fused_moe.Plan(True, tile, tile, span=2))
    twins.assert_agree(fused_experts, *expert_inputs(twins, 20, 2, 2, hidden, width))


def test_few_tokens_that_share_experts_among_many(twins):
    hidden, expert_ids, weights, gate_up, down = expert_inputs(twins, 3, 13, 3, hidden=80, width=48)
    expert_ids.copy_(torch.tensor([[12, 0, 5], [5, -1, 12], [-1, 7, 5]]))
    inputs = hidden, expert_ids, torch.rand_like(weights), gate_up, down
    twins.assert_agree(fused_experts, *inputs, GatedActivation(1.25, 1.702, 1.0))


def check_quantized(twins, name, tokens, experts, top_k, hidden, width):
    *routed, _, _ = expert_inputs(twins, tokens, experts, top_k, hidden, width)
    gate_up = random_quantized(twins, name, experts, 2 * width, hidden)
    twins.assert_agree(fused_experts, *routed, gate_up, random_quantized(twins, name, experts, hidden, width))


@pytest.mark.parametrize("name", FORMATS)
def test_quantized_experts(twins, name):
    check_quantized(twins, name, tokens=3, experts=2, top_k=2, hidden=160, width=96)


@pytest.mark.parametrize("name", ["mxfp8", "mxfp4"])
def test_microscaled_experts_of_whole_words_of_scales(twins, name):
    check_quantized(twins, name, tokens=3, experts=2, top_k=2, hidden=384, width=128)


@pytest.mark.parametrize("name", ["mxfp8", "mxfp4"])
def test_every_microscaled_code_is_unpacked_exactly(twins, name):
    """One-hot inputs read the matrix back. Rows hold every byte but FP8's NaN, at scales far apart."""
    from crossfeed.models.kernels.triton import fused_moe, mx_gemm

    weight = random_quantized(twins, name, 1, 16, 512)
    codes = torch.rand(weight.values.shape, device=twins.device).argsort().to(torch.uint8)
    weight.values.view(torch.uint8).copy_(codes if name == "mxfp4" else codes * (codes & 127 != 127))
    reach = 5 if twins.dtype == torch.float16 else 53
    weight.scales.random_(127 - reach, 128 + reach)
    in_word = mx_gemm.values_in_word(weight)
    assert in_word > 1

    chosen = torch.arange(0, 512, 7, device=twins.device)
    x = mx_gemm.in_unpacking_order(torch.eye(512).to(twins.device, twins.dtype)[chosen], in_word)
    ids = torch.zeros(len(x), 1, dtype=torch.int32, device=twins.device)
    tile = fused_moe.Tile(16, 64, 128, 4, 2)
    product = fused_moe._multiply(x, weight, ids, fused_moe.list_pairs(ids, 1), tile, None, in_word)
    assert torch.equal(product, dense(weight[0], twins.dtype).T[chosen])


@pytest.mark.parametrize("tokens", [1, 40, 100, 150, 500, 1000])
@pytest.mark.parametrize("name", ["fp8-joined", "mxfp8", "mxfp4"])
def test_quantized_experts_in_every_tier(gpu_twins, name, tokens):
    check_quantized(gpu_twins, name, tokens, experts=16, top_k=3, hidden=1024, width=640)


@pytest.mark.parametrize("expert", [-1, 2])
def test_every_token_makes_the_same_choice(twins, expert):
    hidden, expert_ids, weights, gate_up, down = expert_inputs(twins, 130, 3, 1, hidden=80, width=48)
    twins.assert_agree(fused_experts, hidden, expert_ids.fill_(expert), weights.fill_(0.5), gate_up, down)


@pytest.mark.parametrize("tokens", [1, 7, 30, 64, 100, 256, 500, 1000, 4099, 9001])
@pytest.mark.parametrize("shape", [(32, 8, 1024, 512), (64, 6, 2048, 1408)], ids=str)
def test_every_tier_at_full_size_gives_the_same_bits_twice(gpu_twins, tokens, shape):
    inputs = expert_inputs(gpu_twins, tokens, *shape)
    gpu_twins.assert_agree(fused_experts, *inputs)
    assert torch.equal(fused_experts(*inputs), fused_experts(*inputs))


@pytest.mark.parametrize(
    ("counts", "name"), [((70, 0, 3), None), ((0, 0, 0), None), ((18, 0, 3), "mxfp4")], ids=str
)
def test_rows_that_come_sorted_by_expert(twins, counts, name):
    *_, gate_up, down = expert_inputs(twins, 0, 3, 1, hidden=80, width=48)
    if name:
        gate_up, down = (random_quantized(twins, name, 3, outputs, 128) for outputs in (256, 128))
    counts = torch.tensor(counts, dtype=torch.int32, device=twins.device)
    used = torch.arange(72, device=twins.device) < counts[:, None]
    hidden = twins.random(3, 72, 128 if name else 80).masked_fill(~used[:, :, None], torch.nan)
    expert_ids = used.nonzero()[:, :1].int()
    weights = torch.ones(expert_ids.shape, device=twins.device)
    expected = twins.plain(fused_experts, hidden[used], expert_ids, weights, gate_up, down)
    inputs = hidden, counts, gate_up, down
    twins.assert_close(twins.fast(batched_experts)(*inputs)[used], expected)
    torch.testing.assert_close(twins.plain(batched_experts, *inputs)[used], expected)
