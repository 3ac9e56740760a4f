"""The interface of the kernels that run block-FP8 experts on a GPU, and the choice among them."""

import functools
import importlib
import inspect
import os
import shutil
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple, Protocol, cast

import torch
from torch import Tensor

from crossfeed.core.errors import SetupError
from crossfeed.core.model_options import MoeBackendName
from crossfeed.models.kernels.act_quant import ExpertRows, QuantizedInput
from crossfeed.models.kernels.activation import GatedActivation
from crossfeed.models.quantization.quantized import Quantized

_MODULES = {"crossfeed": "triton.fp8_gemm", "deepgemm": "deepgemm"}


class MoeBackend(Protocol):
    """A module with these functions. What it compiles may depend on `expected` only by its power of two."""

    def row_alignment(self, w13: Quantized, expected: int) -> int:
        """What each expert's count of packed rows must be rounded up to, with about `expected` rows in all."""

    def fp8_expert_mlp(
        self, x: QuantizedInput, rows: ExpertRows, w13: Quantized, w2: Quantized, activation: GatedActivation
    ) -> Tensor:
        """The experts' MLPs, [rows, hidden] -> [rows, hidden]. Other rows may hold NaN, and their results anything."""


class MoeBackendChoice(NamedTuple):
    name: MoeBackendName
    description: str  # which backend, and why


@functools.cache
def moe_backend(name: str) -> MoeBackend:
    return cast(MoeBackend, importlib.import_module(f"{__package__}.{_MODULES[name]}"))


def choose_moe_backend(
    wanted: MoeBackendName, device: torch.device, dtype: str, w8a8: bool, deterministic: bool = False
) -> MoeBackendChoice:
    """Raises SetupError if the `wanted` backend cannot run. `w8a8`: whether the model has W8A8 experts."""
    if wanted == "crossfeed":
        return MoeBackendChoice(wanted, "crossfeed (as configured)")
    obstacle: str | None = "the experts are not block FP8 with FP8 products"
    if w8a8:
        obstacle = (
            "deterministic needs one kernel for any batch"
            if deterministic
            else _why_not_deepgemm(device, dtype)
        )
    if not obstacle:
        reason = "installed" if wanted == "auto" else "as configured"
        return MoeBackendChoice(
            "deepgemm", f"DeepGEMM for busy experts, and crossfeed for the others ({reason})"
        )
    if wanted == "deepgemm":
        raise SetupError(f"moe_backend: deepgemm cannot be used: {obstacle}. Use auto or crossfeed")
    return MoeBackendChoice("crossfeed", f"crossfeed (DeepGEMM cannot be used: {obstacle})" if w8a8 else "")


def _why_not_deepgemm(device: torch.device, dtype: str) -> str | None:
    # On Blackwell it takes only scales that are powers of two, packed in a layout of its own.
    if device.type != "cuda" or torch.version.hip or torch.cuda.get_device_capability(device) != (9, 0):
        return "the device is not a Hopper GPU"
    if dtype != "bfloat16":
        return f"it has no {dtype} output"
    if find_spec("deep_gemm") is None:
        return "it is not installed"
    if (
        not shutil.which("nvcc")
        and not Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin/nvcc").exists()
    ):
        return "it compiles with nvcc, which is not installed"
    try:
        contiguous = importlib.import_module("deep_gemm").m_grouped_fp8_gemm_nt_contiguous
    except (ImportError, OSError, RuntimeError) as error:  # its builds are tied to a version of torch
        return f"importing it failed: {error}"
    parameters = contiguous.__doc__ if inspect.isbuiltin(contiguous) else inspect.signature(contiguous)
    return None if "use_psum_layout" in str(parameters) else "it is too old to have use_psum_layout"
