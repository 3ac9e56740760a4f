import pytest
import torch

from crossfeed.models.kernels.experts import expert_mlp
from crossfeed.models.kernels.routing import route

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
    ("tokens", "experts", "top_k", "hidden"),
    [(1, 32, 8, 1024), (37, 12, 3, 200), (5, 384, 6, 80), (2, 2, 1, 64)],
)
def test_route(twins, tokens, experts, top_k, hidden):
    inputs = twins.random(tokens, hidden), twins.random(experts, hidden, scale=hidden**-0.5), top_k
    expert_ids, weights = twins.fast(route)(*inputs)
    expected_ids, expected_weights = twins.plain(route, *inputs)
    torch.testing.assert_close(expert_ids, expected_ids)
    torch.testing.assert_close(weights, expected_weights)


@pytest.mark.parametrize("value", [torch.nan, -torch.nan, -torch.inf, 0.0])
def test_route_picks_distinct_experts_whatever_the_input(twins, value):
    hidden = twins.random(1, 64).fill_(value)
    expert_ids, _ = twins.fast(route)(hidden, twins.random(12, 64).abs(), 3)
    assert len(set(expert_ids[0].tolist()) & set(range(12))) == 3


@pytest.mark.parametrize(
    ("tokens", "experts", "top_k"), [(0, 4, 2), (1, 12, 3), (16, 4, 4), (17, 5, 2), (70, 6, 3), (300, 3, 2)]
)
def test_expert_mlp(twins, tokens, experts, top_k):
    twins.assert_agree(expert_mlp, *expert_inputs(twins, tokens, experts, top_k, hidden=80, width=48))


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
