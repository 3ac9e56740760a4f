"""The kernels compile for a Hopper GPU at published widths, and a warm-up launches every variant that a request can."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.timeout(900)  # a cold compile takes minutes on a shared core


def compile_kernels(*arguments):
    """Each kernel's MMA instructions. Compiling needs its own process, since the other tests interpret kernels."""
    command = [sys.executable, "-m", "benchmarks.compiled", *arguments]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    rows = [line.split(" | ") for line in result.stdout.splitlines()[2:]]
    return {row[1]: row[5] for row in rows}


def test_every_kernel_of_one_rank_compiles():
    shapes = "granite-1b", "deepseek-v2-lite", "deepseek-v3.2", "deepseek-v4-flash", "minimax-m3"
    mma = compile_kernels("--one-each", "--fp8", *shapes)
    # An FP8 cache does not take the Hopper MLA decode kernel.
    mma |= compile_kernels("--one-each", "--kernels", "hopper.mla_decode", "sarvam-105b")
    # Without FP8 GEMMs, quantized weights take other kernels.
    weight_only = "dequantize|mx_reorder|split_k_reduce|w4a16"
    mma |= compile_kernels("--one-each", "--kernels", weight_only, "deepseek-v4-flash")
    sources = (file.read_text() for file in (ROOT / "models/kernels/triton").rglob("*.py"))
    launched = {
        name for source in sources for name in re.findall(r"^ +(_[a-z0-9_]+)\[", source, re.MULTILINE)
    }
    # These are for the all-to-all, for speculation, for prompts in CUDA graphs, and for other GPUs.
    others = {"_act_dequant_kernel", "_rejection_sample_kernel", "_up_project_kernel"}
    others |= {"_mla_prefill_kernel", "_fp8_gemm_kernel", "_sliding_window_kernel"}
    others |= {"_merge_interleaved_splits_kernel", "_log_softmax_kernel"}  # for batch-invariant mode
    assert launched - {name.rpartition(".")[2] for name in mma} == others
    assert (
        mma["hopper.prefill._hopper_prefill_kernel"]
        == mma["hopper.mla_decode._hopper_mla_decode_kernel"]
        == "wgmma.bf16"
    )
    assert mma["hopper.fp8_gemm._hopper_fp8_gemm_kernel"] == "wgmma.e4m3"


@pytest.mark.exhaustive
@pytest.mark.parametrize("card", ["blackwell", "gfx950"])
@pytest.mark.parametrize("formats", [["--fp8"], []], ids=["fp8", "16-bit"])
def test_every_portable_kernel_compiles_for_other_gpus(card, formats):
    shapes = "granite-1b", "deepseek-v3.2", "deepseek-v4-flash", "minimax-m3-mxfp8", "deepseek-v3-nvfp4"
    kernels = compile_kernels("--one-each", "--card", card, *formats, *shapes)
    assert "fused_moe._fused_moe_kernel" in kernels and not any("hopper" in name for name in kernels)


def test_batch_invariant_kernels_compile_and_attention_has_one_for_prefill_and_decode():
    shapes, kernels = ("granite-1b", "deepseek-v2-lite"), "attention|mla_|^ops|^linear"
    assert set(compile_kernels("--deterministic", "--one-each", "--kernels", kernels, *shapes)) == {
        "attention.interleaved_split_kv._merge_interleaved_splits_kernel",
        "attention.sparse_decode._sparse_decode_kernel",
        "hopper.mla_decode._hopper_mla_decode_kernel",
        "linear._gemm_kernel",
        "mla_prefill._store_mla_kv_kernel",
        "ops._log_softmax_kernel",
    }


def test_the_largest_tiles_of_experts_fit_an_amd_gpu():
    mma = compile_kernels("--card", "gfx942", "--kernels", "^fused_moe", "deepseek-v3.2")
    assert "fused_moe._fused_moe_kernel" in mma


@pytest.mark.parametrize("shape", ["deepseek-v3-nvfp4", "deepseek-v3-int4"])
def test_4_bit_experts_compile(shape):
    mma = compile_kernels("--one-each", "--kernels", "^fused_moe|w4a16", shape)
    kernels = "fused_moe._fused_moe_kernel", "hopper.w4a16_gemm._hopper_w4a16_gemm_kernel"
    assert mma == dict.fromkeys(kernels, "wgmma.bf16")
