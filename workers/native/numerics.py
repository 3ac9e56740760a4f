"""What decides how a deterministic group rounds, besides its model."""

import importlib
import platform
import zlib

import torch

from crossfeed.core.errors import SetupError
from crossfeed.core.layout import Layout
from crossfeed.core.model_options import Fp8Options
from crossfeed.models.kernels.batch_invariance import require_invariant_kernels
from crossfeed.models.kernels.cpu.library import instruction_set
from crossfeed.models.platform import CUDA, Platform
from crossfeed.workers.collectives import ProcessGroups
from crossfeed.workers.worker import NUMERICS


def agree_on_numerics(
    groups: ProcessGroups, device: Platform, layout: Layout, fp8: Fp8Options
) -> dict[str, str]:
    """Returns the group's part of the transfer format. All its ranks call this together, and must round alike."""
    require_invariant_kernels(device.device)
    kind, own = ("GPU", _gpu_numerics(device)) if device is CUDA else ("CPU", _host_numerics())
    checksums = groups.all_gather(checksum := zlib.crc32(own.encode()))
    if others := [rank for rank, other in enumerate(checksums) if other != checksum]:
        raise SetupError(
            f"deterministic: a group's ranks need one kind of {kind} and the same libraries. "
            f"This rank has {own}, and rank {others[0]} does not"
        )
    return {
        "deterministic": "true",
        "tensor_parallel": str(layout.tp_size),
        "fp8_products": str(fp8.products).lower(),
        NUMERICS: own,
    }


def _gpu_numerics(device: Platform) -> str:
    """Triton orders the kernels' sums, and torch computes RoPE's frequencies on the host."""
    return (
        f"{device.device_name()} ({device.architecture()}), "
        f"Triton {importlib.import_module('triton').__version__}, "
        f"torch {torch.__version__} for {torch.backends.cpu.get_cpu_capability()}"
    )


def _host_numerics() -> str:
    """The C library supplies functions such as the cosine, and torch computes RoPE's frequencies."""
    return (
        f"{platform.machine()} with {instruction_set()}, {' '.join(platform.libc_ver())}, "
        f"torch {torch.__version__} for {torch.backends.cpu.get_cpu_capability()}"
    )
