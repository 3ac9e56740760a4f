"""The one module that knows how a CPU differs from a GPU."""

import ctypes
import socket
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from crossfeed.core.errors import SetupError


@dataclass(frozen=True)
class Platform:
    kind: str
    collective_backend: str
    nixl_memory: str
    asynchronous: bool  # work is queued on a stream, so it can be captured in graphs and overlapped
    default_max_running: int
    default_max_step_tokens: int

    @property
    def device(self) -> torch.device:
        """Ray shows a rank its own GPU only."""
        return torch.device("cuda:0" if self is CUDA else "cpu")

    @property
    def process_environment(self) -> dict[str, str]:
        """What a rank's process must start with. Huge pages speed up both loading and reading the weights."""
        return {} if self is CUDA else {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}

    def check_available(self) -> None:
        if self is CUDA and not torch.cuda.is_available():
            raise SetupError(f"device is cuda, but torch {torch.__version__} finds no GPU")

    def attach_thread(self) -> None:
        """UCX uses the GPU through the calling thread's context."""
        if self is CUDA:
            torch.cuda.set_device(self.device)
            torch.cuda.synchronize()

    @staticmethod
    def return_freed_host_memory() -> None:
        """Loading leaves freed buffers between the weights, which glibc would keep for good."""
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)

    def device_identity(self) -> str:
        """Equal for ranks that draw on the same memory."""
        if self is CUDA:
            return f"GPU {torch.cuda.get_device_properties(self.device).uuid}"
        return f"host {socket.gethostname()}"

    def free_memory(self) -> int:
        if self is CUDA:
            return torch.cuda.mem_get_info(self.device)[0]
        available: int = psutil.virtual_memory().available
        return min(available, _free_in_container() or available)


CPU = Platform("cpu", "gloo", "DRAM", False, default_max_running=32, default_max_step_tokens=512)
CUDA = Platform("cuda", "nccl", "VRAM", True, default_max_running=256, default_max_step_tokens=8192)
PLATFORMS = {platform.kind: platform for platform in (CPU, CUDA)}


def built_for_gpu() -> bool:
    return torch.version.cuda is not None


def _free_in_container(cgroup: Path = Path("/sys/fs/cgroup")) -> int | None:
    """The host's figures ignore a container's limit. Only anonymous memory cannot be reclaimed."""
    try:
        limit = int((cgroup / "memory.max").read_text())
        usage = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())
    except (OSError, ValueError):  # no cgroup v2, or a limit of "max"
        return None
    return max(1, limit - int(usage["anon"]))
