import pytest
import torch

from crossfeed.models.kernels.activation import Gating
from crossfeed.models.kernels.experts import expert_mlp, expert_mlp_by_expert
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
    ("tokens", "experts", "top_k"), [(0, 4, 2), (1, 12, 3), (16, 4, 4), (17, 5, 2), (70, 6, 3), (300, 3, 2)]
)
def test_expert_mlp(twins, tokens, experts, top_k):
    twins.assert_agree(expert_mlp, *expert_inputs(twins, tokens, experts, top_k, hidden=80, width=48))


def test_few_tokens_that_share_experts_among_many(twins):
    hidden, expert_ids, weights, gate_up, down = expert_inputs(twins, 3, 13, 3, hidden=80, width=48)
    expert_ids.copy_(torch.tensor([[12, 0, 5], [5, -1, 12], [-1, 7, 5]]))
    inputs = hidden, expert_ids, torch.rand_like(weights), gate_up, down
    twins.assert_agree(expert_mlp, *inputs, Gating(1.25, 1.702, 1.0))


def check_quantized(twins, name, tokens, experts, top_k, hidden, width):
    *routed, _, _ = expert_inputs(twins, tokens, experts, top_k, hidden, width)
    gate_up = random_quantized(twins, name, experts, 2 * width, hidden)
    twins.assert_agree(expert_mlp, *routed, gate_up, random_quantized(twins, name, experts, hidden, width))


@pytest.mark.parametrize("name", FORMATS)
def test_quantized_experts(twins, name):
    check_quantized(twins, name, tokens=3, experts=2, top_k=2, hidden=160, width=96)


@pytest.mark.parametrize("tokens", [1, 40, 150, 1000])
@pytest.mark.parametrize("name", ["fp8-joined", "mxfp8", "mxfp4"])
def test_quantized_experts_in_every_tier(gpu_twins, name, tokens):
    check_quantized(gpu_twins, name, tokens, experts=16, top_k=3, hidden=1024, width=704)


@pytest.mark.parametrize("expert", [-1, 2])
def test_every_token_makes_the_same_choice(twins, expert):
    hidden, expert_ids, weights, gate_up, down = expert_inputs(twins, 130, 3, 1, hidden=80, width=48)
    twins.assert_agree(expert_mlp, hidden, expert_ids.fill_(expert), weights.fill_(0.5), gate_up, down)


@pytest.mark.parametrize("tokens", [1, 7, 30, 64, 100, 256, 500, 1000, 4099])
@pytest.mark.parametrize("shape", [(32, 8, 1024, 512), (64, 6, 2048, 1408)], ids=str)
def test_every_tier_at_full_size_gives_the_same_bits_twice(gpu_twins, tokens, shape):
    inputs = expert_inputs(gpu_twins, tokens, *shape)
    gpu_twins.assert_agree(expert_mlp, *inputs)
    assert torch.equal(expert_mlp(*inputs), expert_mlp(*inputs))


@pytest.mark.parametrize("counts", [(70, 0, 3), (0, 0, 0)], ids=str)
def test_rows_that_come_sorted_by_expert(twins, counts):
    *_, gate_up, down = expert_inputs(twins, 0, 3, 1, hidden=80, width=48)
    counts = torch.tensor(counts, dtype=torch.int32, device=twins.device)
    used = torch.arange(72, device=twins.device) < counts[:, None]
    hidden = twins.random(3, 72, 80).masked_fill(~used[:, :, None], torch.nan)
    expert_ids = used.nonzero()[:, :1].int()
    weights = torch.ones(expert_ids.shape, device=twins.device)
    expected = twins.plain(expert_mlp, hidden[used], expert_ids, weights, gate_up, down)
    inputs = hidden, counts, gate_up, down
    twins.assert_close(twins.fast(expert_mlp_by_expert)(*inputs)[used], expected)
    torch.testing.assert_close(twins.plain(expert_mlp_by_expert, *inputs)[used], expected)
