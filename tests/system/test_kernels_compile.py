"""The kernels compile for a Hopper GPU at published widths, and a warm-up meets every one that a request can."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def compile_kernels(*arguments):
    """Each kernel's matrix instructions. It needs its own process, since the other tests interpret kernels."""
    command = [sys.executable, "-m", "benchmarks.compiled", *arguments]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    rows = [line.split(" | ") for line in result.stdout.splitlines()[2:]]
    return {row[1]: row[5] for row in rows}


def test_every_kernel_of_one_rank_compiles():
    shapes = "granite-1b", "deepseek-v2-lite", "deepseek-v3.2", "deepseek-v4-flash", "minimax-m3"
    products = compile_kernels("--one-each", "--fp8", *shapes)
    # An FP8 cache does not take this one.
    products |= compile_kernels("--one-each", "--kernels", "hopper.entries", "sarvam-105b")
    sources = (file.read_text() for file in (ROOT / "models/kernels/triton").rglob("*.py"))
    launched = {
        name for source in sources for name in re.findall(r"^ +(_[a-z0-9_]+)\[", source, re.MULTILINE)
    }
    # These are for the all-to-all, for other GPUs, and for speculation.
    others = {"_from_fp8", "_attend_piece", "_judge"}
    assert launched - {name.rpartition(".")[2] for name in products} == others
    assert (
        products["hopper.chunks._attend_chunks"]
        == products["hopper.entries._attend_to_entries"]
        == "wgmma.bf16"
    )
    assert products["fp8_products._fp8_product"] == "wgmma.e4m3"


def test_the_largest_tiles_of_experts_fit_an_amd_gpu():
    products = compile_kernels("--card", "gfx942", "--kernels", "^experts", "deepseek-v3.2")
    assert "experts._grouped_product" in products
