import pytest
import torch

from crossfeed.models.kernels.moe_gate import ExpertMap, GateConfig, select_experts

# The interpreter computes with numpy, which warns of NaN even where the result is dropped.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

# Experts, the config, and whether there is a bias.
GATES = {
    "granite": (32, GateConfig(8), False),
    "two": (2, GateConfig(1), False),
    "v2": (160, GateConfig(6, "softmax", False, 16.0, groups=8, kept_groups=3), False),
    "v3": (256, GateConfig(8, "sigmoid", True, 2.5, groups=8, kept_groups=4, group_top=2), True),
    "odd-groups": (15, GateConfig(3, "sigmoid", True, 2.5, groups=3, kept_groups=2, group_top=2), True),
    "v4": (384, GateConfig(6, "sqrtsoftplus", True, 1.5), True),
}


def check_gate(harness, name, tokens, hidden):
    experts, config, biased = GATES[name]
    bias = (
        torch.randn(experts, device=harness.device) / 6 - 2 if biased else None
    )  # every biased score is negative
    inputs = harness.random(tokens, hidden), harness.random(experts, hidden, scale=hidden**-0.5), config, bias
    topk_ids, topk_weights = harness.triton(select_experts)(*inputs)
    expected_ids, expected_weights = harness.reference(select_experts, *inputs)
    same = (topk_ids == expected_ids).all(1)
    assert (~same).sum() <= tokens // 200  # among many tokens, some have near ties
    torch.testing.assert_close(topk_weights[same], expected_weights[same], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("name", GATES)
def test_select_experts(harness, name):
    check_gate(harness, name, tokens=3, hidden=72)


@pytest.mark.parametrize(("tokens", "hidden"), [(2, 1024), (17, 200)])
def test_a_gate_gemm_of_several_tiles(harness, tokens, hidden):
    check_gate(harness, "odd-groups", tokens, hidden)


@pytest.mark.parametrize("tokens", [1, 100, 700, 4099])
@pytest.mark.parametrize("name", ["v3", "v4"])
def test_every_bucket_at_full_size(gpu_harness, name, tokens):
    check_gate(gpu_harness, name, tokens, hidden=7168)


def test_fixed_choices_are_weighed_even_if_their_scores_are_tiny(harness):
    hidden, gate_weight = harness.random(4, 64).abs(), -harness.random(12, 64, scale=0.5).abs()
    fixed = torch.rand(4, 12, device=harness.device).topk(3).indices.int()
    inputs = hidden, gate_weight, GateConfig(3, "sqrtsoftplus", scale=1.5), None, fixed
    torch.testing.assert_close(
        harness.triton(select_experts)(*inputs),
        harness.reference(select_experts, *inputs),
        atol=1e-5,
        rtol=1e-4,
    )


@pytest.mark.parametrize("config", [GateConfig(3), GATES["odd-groups"][1]], ids=["ungrouped", "grouped"])
@pytest.mark.parametrize("value", [torch.nan, -torch.nan, -torch.inf, 0.0])
def test_the_gate_picks_distinct_experts_whatever_the_input(harness, value, config):
    hidden = harness.random(1, 64).fill_(value)
    topk_ids, _ = harness.triton(select_experts)(hidden, harness.random(15, 64).abs(), config)
    assert len(set(topk_ids[0].tolist()) & set(range(15))) == 3


@pytest.mark.parametrize("fixed", [False, True], ids=["chosen", "fixed"])
@pytest.mark.parametrize("copied", [False, True], ids=["single", "copied"])
def test_choices_are_counted_without_padding_and_go_to_each_copy_in_turn(harness, copied, fixed):
    def indices(values):
        return torch.tensor(values, dtype=torch.int32, device=harness.device)

    fixed_ids = indices([[4, 0, 2]] * 5) if fixed else None
    inputs = harness.random(1, 64).repeat(5, 1), harness.random(6, 64), GateConfig(3), None, fixed_ids
    chosen, topk_weights = harness.reference(select_experts, *inputs)
    copies = indices([[2, expert + 10, expert + 20] for expert in range(6)]) if copied else None
    expected = chosen + indices([[20], [10], [20], [10], [10]]) if copied else chosen
    for kernel in (select_experts.__wrapped__, harness.triton(select_experts)):
        counts = torch.ones(2, 6, dtype=torch.int64, device=harness.device)
        expert_map = ExpertMap(
            counts, copies, slots=indices([1, 1, 1, 2, 0]), positions=indices([0, 1, 2, 2, 0])
        )
        torch.testing.assert_close(
            kernel(*inputs, expert_map), (expected, topk_weights), atol=1e-5, rtol=1e-4
        )
        assert torch.equal(counts.sum(0), 2 + 4 * chosen[0].bincount(minlength=6))
        skipping, _ = kernel(*inputs, expert_map._replace(skips_padding=True))
        assert skipping.tolist() == [*expected[:4].tolist(), [-1] * 3]
