"""Every all-to-all backend against the one contract."""

import pytest
import torch
import torch.distributed as dist

from crossfeed.models.kernels.act_quant import quantize
from crossfeed.models.kernels.batch_invariance import batch_invariant_mode
from crossfeed.models.kernels.fused_moe import sum_experts
from crossfeed.models.parallel import RoutedTokens, SingleRank, TorchAllToAll
from crossfeed.models.parallel.all_to_all import BatchedTokens, DispatchConfig
from crossfeed.models.parallel.choice import open_all_to_all
from crossfeed.models.parallel.contract import check_contract
from crossfeed.models.parallel.node_capabilities import detect_node_capabilities, gather_node_capabilities
from crossfeed.models.platform import CPU, CUDA
from tests.models.experts.machines import DEEPEP_MODES, LIBRARIES

CONFIG = DispatchConfig(hidden=2048, top_k=3, slots=3, dtype=torch.bfloat16, max_tokens=9, max_decodes=3)
VARIANTS = pytest.mark.parametrize(
    "config", [CONFIG, CONFIG._replace(fp8=True, at_once=2)], ids=["plain", "fp8-two-at-once"]
)


def over_gloo(config, max_broadcast_tokens):
    all_to_all = TorchAllToAll(dist.group.WORLD, config.act_quant(CPU.device), max_broadcast_tokens)
    return check_contract(all_to_all, config, CPU.device)


def received_rows(max_broadcast_tokens):
    """Each rank sends five tokens to the first two ranks' experts. Returns the rows here, and if they are as sent."""
    hidden = torch.linspace(-3, 3, 5 * 256).view(5, 256).bfloat16()
    tokens = RoutedTokens(hidden, torch.tensor([[0, 1, 3]] * 5, dtype=torch.int32), torch.ones(5, 3))
    quant = CONFIG._replace(fp8=True, pow2_scales=True).act_quant(CPU.device)
    rows, _ = TorchAllToAll(dist.group.WORLD, quant, max_broadcast_tokens).dispatch(tokens, 3, (5,) * 4)()
    return len(rows.hidden), torch.equal(rows.hidden.scales[:5], quantize(hidden, quant).scales)


def through_a_stand_in(machines, config):
    with machines.installed() as (nodes, calls):
        choice, all_to_all = open_all_to_all("auto", config, nodes, dist.group.WORLD, CPU.device)
        failed = check_contract(all_to_all, config, CPU.device)
        return choice.description, failed, set(calls)


def gpu_nodes(backend, changes):
    node = detect_node_capabilities(CUDA, backend)._replace(**changes)
    return gather_node_capabilities(node, dist.group.WORLD, CUDA.device)


def on_a_gpu(backend, config, changes):
    nodes = gpu_nodes(backend, changes)
    choice, all_to_all = open_all_to_all(backend, config, nodes, dist.group.WORLD, CUDA.device)
    return choice.description, check_contract(all_to_all, config, CUDA.device, choice.max_graph_tokens)


@batch_invariant_mode()
def differing_sums(nodes, device):
    """The steps in which a deterministic DeepEP's sums have other bits than `sum_experts` gives."""
    config = CONFIG._replace(top_k=6, max_tokens=72, max_decodes=64, deterministic=True)
    choice, all_to_all = open_all_to_all("deepep", config, nodes, dist.group.WORLD, device)
    torch.manual_seed(all_to_all.rank)
    experts, differing = config.slots * all_to_all.ranks, []
    factors = torch.linspace(-2, 3, experts, device=device).bfloat16()
    local = factors.view(all_to_all.ranks, -1)[all_to_all.rank]
    for count in (config.max_decodes, config.max_tokens, 1):
        hidden, weights = torch.randn(count, config.hidden).bfloat16(), torch.rand(count, config.top_k)
        ids = torch.rand(count, experts).topk(config.top_k).indices.int()
        hidden, ids, weights = tokens = RoutedTokens(hidden.to(device), ids.to(device), weights.to(device))
        rows, handle = all_to_all.dispatch(tokens, config.slots, (count,) * all_to_all.ranks)()
        own = local[:, None, None] if isinstance(rows, BatchedTokens) else local[rows.expert_ids]
        sums = all_to_all.combine(rows.hidden * own, handle)()
        expected = sum_experts(hidden[:, None] * factors[ids, None], ids, weights)
        differing += [count] * (not torch.equal(sums, expected))
    return choice.description, differing


def sums_through_a_stand_in(machines):
    with machines.installed() as (nodes, calls):
        return differing_sums(nodes, CPU.device)[1], set(calls)


def sums_on_a_gpu(changes):
    return differing_sums(gpu_nodes("deepep", changes), CUDA.device)


def counted_over_nccl(config):
    all_to_all = TorchAllToAll(dist.group.WORLD, config.act_quant(CUDA.device), max_broadcast_tokens=0)
    return check_contract(all_to_all, config, CUDA.device)


@pytest.mark.parametrize(
    "config",
    [
        CONFIG,
        CONFIG._replace(dtype=torch.float32, hidden=6, at_once=2),
        CONFIG._replace(hidden=200, fp8=True),
    ],
    ids=["bfloat16", "float32-two-at-once", "fp8"],
)
@pytest.mark.parametrize("max_broadcast_tokens", [0, 9], ids=["counted", "broadcast"])
def test_torch(peers, config, max_broadcast_tokens):
    assert peers.run(over_gloo, config, max_broadcast_tokens) == [[]] * 4


def test_torch_sends_a_large_step_only_to_its_experts_and_leaves_it_quantized(peers):
    assert peers.run(received_rows, 5) == [(20, True)] * 4
    assert peers.run(received_rows, 4) == [(20, True), (20, True), (0, False), (0, False)]


@VARIANTS
@pytest.mark.parametrize("name", LIBRARIES)
def test_a_library_by_its_stand_in(peers, name, config):
    machines, described, kinds_of_call = LIBRARIES[name]
    for description, failed, calls in peers.run(through_a_stand_in, machines, config):
        assert description.startswith(described)
        assert failed == []
        assert calls == kinds_of_call


@pytest.mark.parametrize("name", ["deepep-1-two-nodes", "deepep-1-nvlink"])
def test_a_deterministic_exchange_adds_as_one_rank_does(peers, name):
    machines, _, kinds_of_call = LIBRARIES[name]
    assert peers.run(sums_through_a_stand_in, machines) == [([], kinds_of_call)] * 4


@pytest.mark.gpu
@pytest.mark.parametrize("mode", DEEPEP_MODES)
def test_deepep_adds_as_one_rank_does(gpu_peers, mode):
    pytest.importorskip("deep_ep")
    for description, differing in gpu_peers.run(sums_on_a_gpu, DEEPEP_MODES[mode]):
        assert description.startswith(f"deepep 1, {mode}") and differing == []


@pytest.mark.gpu
@VARIANTS
def test_nccl(gpu_peers, config):
    assert gpu_peers.run(on_a_gpu, "torch", config, {}) == [("torch (as configured)", [])] * 2
    assert gpu_peers.run(counted_over_nccl, config) == [[]] * 2


@pytest.mark.gpu
@VARIANTS
@pytest.mark.parametrize("mode", [*DEEPEP_MODES, "elastic"])
def test_deepep(gpu_peers, config, mode):
    deep_ep = pytest.importorskip("deep_ep")
    if mode == "elastic" and not {"ElasticBuffer", "EPBuffer"} & set(dir(deep_ep)):
        pytest.skip("DeepEP 1 is installed")
    for description, failed in gpu_peers.run(on_a_gpu, "deepep", config, DEEPEP_MODES.get(mode, {})):
        assert description.startswith("deepep 2" if mode == "elastic" else f"deepep 1, {mode}")
        assert failed == []


class Faulty(SingleRank):
    def __init__(self, spoil):
        self._spoil = spoil

    def dispatch(self, tokens, slots, tokens_per_rank):
        return super().dispatch(RoutedTokens(*self._spoil(*tokens)), slots, tokens_per_rank)


@pytest.mark.parametrize(
    ("spoil", "case"),
    [
        (lambda hidden, ids, weights: (hidden, ids, weights**2), "even routing"),
        (lambda hidden, ids, weights: (hidden, ids, weights**0), "even routing"),
        (lambda hidden, ids, weights: (hidden, ids.clamp(min=0), weights), "ids of -1"),
        (lambda hidden, ids, weights: (hidden, ids.roll(1, 0), weights), "even routing"),
        (lambda *parts: (part[:8] for part in parts), "the largest step"),
    ],
    ids=["weighs-twice", "never-weighs", "takes-minus-one-for-an-expert", "wrong-experts", "drops-tokens"],
)
def test_the_check_finds_a_fault_even_within_fp8s_tolerance(spoil, case):
    config = CONFIG._replace(slots=8, fp8=True)
    assert check_contract(SingleRank(), config, CPU.device) == []
    assert case in check_contract(Faulty(spoil), config, CPU.device)
