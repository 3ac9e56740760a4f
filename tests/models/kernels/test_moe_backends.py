"""The contract that every MoE backend keeps, and the choice among them."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from crossfeed.core.errors import SetupError
from crossfeed.models.kernels import moe_backend
from crossfeed.models.kernels.act_quant import QuantizedInput, to_fp8
from crossfeed.models.kernels.fused_moe import batched_experts, fused_experts
from crossfeed.models.kernels.moe_backend import choose_moe_backend
from tests.models.kernels.harness import KernelHarness
from tests.models.kernels.test_fp8_gemm import CLAMPED, FP8, error, expert_weights, uneven
from tests.models.kernels.test_fused_moe import expert_inputs

GPU = KernelHarness("cuda", torch.bfloat16)
EXPERTS, HIDDEN = 3, 512


@pytest.fixture(params=["crossfeed", "deepgemm"])
def weights(request):
    if request.param == "deepgemm":
        pytest.importorskip("deep_gemm")
        assert choose_moe_backend("auto", torch.device("cuda"), "bfloat16", True).name == "deepgemm"
    torch.manual_seed(0)
    return [replace(m, moe_backend=request.param) for m in expert_weights(GPU, "float", EXPERTS, HIDDEN, 256)]


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [5, 777, 1001])
def test_packed_rows_with_an_idle_expert(weights, tokens):
    _, ids, topk_weights, _, _ = expert_inputs(GPU, tokens, EXPERTS, 2, 1, 1)
    arguments = uneven(GPU, tokens, HIDDEN), ids.masked_fill(ids == 1, -1), topk_weights, *weights, CLAMPED
    assert error(fused_experts(*arguments), fused_experts.__wrapped__(*arguments).float()) < 0.04


@pytest.mark.gpu
@pytest.mark.parametrize("fp8_dispatch", [True, False])
def test_batched_rows_with_an_idle_expert(weights, fp8_dispatch):
    counts, capacity = torch.tensor([131, 0, 768], dtype=torch.int32, device="cuda"), 768
    used = torch.arange(capacity, device="cuda") < counts[:, None]
    hidden = uneven(GPU, EXPERTS * capacity, HIDDEN).masked_fill(~used.view(-1, 1), torch.nan)
    values, scales = to_fp8(hidden, FP8)
    quantized = QuantizedInput(
        values, scales.view(*used.shape, -1).mT.contiguous().mT, len(values), GPU.dtype
    )
    arguments = quantized if fp8_dispatch else hidden.view(*used.shape, -1), counts, *weights, CLAMPED, 2048
    assert (
        error(batched_experts(*arguments)[used], batched_experts.__wrapped__(*arguments)[used].float()) < 0.04
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_backend_gets_the_alignment_that_it_asks_for(harness, monkeypatch):
    from crossfeed.models.kernels.triton import fp8_gemm

    def expert_mlp(x, rows, *rest):
        assert rows.counts.tolist() == [16, 0, 16]
        return unaligned(x, rows, *rest)

    unaligned = fp8_gemm.fp8_expert_mlp
    monkeypatch.setattr(fp8_gemm, "row_alignment", lambda *_: 16)
    monkeypatch.setattr(fp8_gemm, "fp8_expert_mlp", expert_mlp)
    ids = torch.tensor([[2, 0], [0, -1], [-1, 2]], dtype=torch.int32, device=harness.device)
    arguments = uneven(harness, 3, 128), ids, ids + 2.0, *expert_weights(harness, "float", 3, 128, 128)
    assert (
        error(harness.triton(fused_experts)(*arguments), fused_experts.__wrapped__(*arguments).float()) < 0.04
    )


@pytest.fixture
def on_hopper(monkeypatch):
    """A machine with a Hopper GPU and nvcc. Call it with DeepGEMM's contiguous GEMM, or None if it is missing."""
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(moe_backend.shutil, "which", lambda name: name)

    def choose(wanted, gemm, dtype="bfloat16", w8a8=True, deterministic=False):
        monkeypatch.setattr(moe_backend, "find_spec", lambda name: gemm)
        monkeypatch.setitem(sys.modules, "deep_gemm", SimpleNamespace(m_grouped_fp8_gemm_nt_contiguous=gemm))
        return choose_moe_backend(wanted, torch.device("cuda"), dtype, w8a8, deterministic)

    return choose


def recent(a, b, d, grouped_layout, use_psum_layout=False): ...


def test_deepgemm_is_chosen_where_it_can_run(on_hopper):
    assert on_hopper("auto", recent).name == on_hopper("deepgemm", recent).name == "deepgemm"
    assert on_hopper("crossfeed", recent) == ("crossfeed", "crossfeed (as configured)")
    assert on_hopper("auto", recent, w8a8=False) == ("crossfeed", "")


@pytest.mark.parametrize(
    ("machine", "reason"),
    [
        ((None,), "not installed"),
        ((lambda a, b, d: None,), "too old"),
        ((recent, "float32"), "no float32 output"),
        ((recent, "bfloat16", True, True), "deterministic needs"),
    ],
)
def test_the_reason_against_deepgemm_is_given(on_hopper, machine, reason):
    choice = on_hopper("auto", *machine)
    assert choice.name == "crossfeed" and reason in choice.description
    with pytest.raises(SetupError, match=f"moe_backend: deepgemm cannot be used: .*{reason}"):
        on_hopper("deepgemm", *machine)
