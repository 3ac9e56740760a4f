"""The CPU and CUDA platforms: devices, streams and memory. To torch, and so here, an AMD GPU is `cuda` too."""

import ctypes
import functools
import socket
import weakref
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import torch

from crossfeed.core.errors import SetupError, format_bytes
from crossfeed.models.host_memory import free_host_bytes

Vendor = Literal["cpu", "nvidia", "amd"]


@dataclass(frozen=True)
class Platform:
    kind: str
    collective_backend: str
    nixl_memory: str
    asynchronous: bool  # work is queued on a stream, so it can be captured in CUDA graphs and overlapped
    default_max_running: int
    default_max_step_tokens: int

    @property
    def device(self) -> torch.device:
        """The rank's device. Ray shows a rank its own GPU only."""
        return torch.device("cuda:0" if self is CUDA else "cpu")

    @property
    def process_environment(self) -> dict[str, str]:
        """Environment variables for a rank's process. Huge pages speed up both loading and reading the weights."""
        return {} if self is CUDA else {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}

    @property
    def vendor(self) -> Vendor:
        return "cpu" if self is not CUDA else "amd" if torch.version.hip else "nvidia"

    @property
    def nixl_module(self) -> str:
        """NIXL's front package would pick its CUDA build on ROCm too, where both are installed."""
        return "nixl_rocm" if self.vendor == "amd" else "nixl"

    def architecture(self) -> str:
        """Such as sm90 or gfx942."""
        return architecture_of(self.device)

    def device_name(self) -> str:
        return torch.cuda.get_device_name(self.device) if self is CUDA else "CPU"

    def check_available(self) -> None:
        if self is CUDA and not torch.cuda.is_available():
            raise SetupError(f"device is cuda, but torch {torch.__version__} finds no GPU")
        if self.vendor == "amd" and not find_spec(self.nixl_module):
            raise SetupError(
                "an AMD GPU needs NIXL's ROCm build, the package nixl_rocm, which is not installed"
            )

    def attach_thread(self) -> None:
        """Gives this thread a CUDA context, through which UCX uses the GPU."""
        if self is CUDA:
            torch.cuda.set_device(self.device)
            torch.cuda.synchronize()

    def wait_for_steps(self) -> None:
        """Waits for the work queued on the default stream, without the GIL. Safe during a graph's capture."""
        if self is CUDA:
            torch.cuda.default_stream(self.device).synchronize()

    def side_stream(self) -> AbstractContextManager[object]:
        """Puts this thread's work on a new CUDA stream, where it overlaps the steps."""
        if self is not CUDA:
            return nullcontext()
        return torch.cuda.stream(torch.cuda.Stream(self.device))  # type: ignore[no-untyped-call]

    def mark(self) -> torch.cuda.Event | None:
        """Records an event on this thread's stream. None on a CPU, where work is synchronous."""
        if self is not CUDA:
            return None
        # Whoever waits for a blocking event uses no core.
        event = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
        event.record()
        return event

    def pinned_bytes(self, count: int) -> torch.Tensor:
        """Allocates pinned host memory. torch's allocator would round the size up to a power of two."""
        memory = torch.empty(count, dtype=torch.uint8, device="cpu")
        if self is CUDA and count:
            runtime = torch.cuda.cudart()  # type: ignore[no-untyped-call]
            if code := int(runtime.cudaHostRegister(memory.data_ptr(), count, 0)):
                raise SetupError(f"could not pin {format_bytes(count)} of host memory: CUDA error {code}")
            weakref.finalize(memory, runtime.cudaHostUnregister, memory.data_ptr()).atexit = False
        return memory

    @staticmethod
    def return_freed_host_memory() -> None:
        """Trims the heap: loading leaves freed buffers between the weights, which glibc would keep for good."""
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)

    def empty_cache(self) -> None:
        """Waits for the device, and gives back the memory that torch's allocator keeps for reuse."""
        if self is CUDA:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()

    def device_identity(self) -> str:
        """Equal for ranks that draw on the same memory."""
        if self is CUDA:
            return f"GPU {torch.cuda.get_device_properties(self.device).uuid}"
        return f"host {socket.gethostname()}"

    def pci_device(self) -> Path | None:
        """The GPU's folder in /sys, which is named by its PCI bus id."""
        if self is not CUDA:
            return None
        gpu: Any = torch.cuda.get_device_properties(self.device)
        return Path(
            f"/sys/bus/pci/devices/{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
        )

    def free_memory(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0] if self is CUDA else free_host_bytes()


CPU = Platform("cpu", "gloo", "DRAM", False, default_max_running=32, default_max_step_tokens=512)
CUDA = Platform("cuda", "nccl", "VRAM", True, default_max_running=256, default_max_step_tokens=8192)
PLATFORMS = {platform.kind: platform for platform in (CPU, CUDA)}


def built_for_gpu() -> bool:
    return torch.version.cuda is not None or torch.version.hip is not None


def fp8_dtype(device: torch.device) -> torch.dtype:
    """The device's native FP8 format."""
    return torch.float8_e4m3fnuz if architecture_of(device) == "gfx942" else torch.float8_e4m3fn


def require_fp8(device: torch.device, what: str) -> None:
    architecture = architecture_of(device)
    if architecture.startswith("sm") and int(architecture.removeprefix("sm")) < 89:
        raise SetupError(f"{what} needs a GPU of compute capability 8.9 or later, and this is {architecture}")


@functools.cache
def architecture_of(device: torch.device) -> str:
    if device.type != "cuda":
        return device.type
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return str(properties.gcnArchName).partition(":")[0]  # features follow, as in gfx942:sramecc+:xnack-
    return f"sm{properties.major}{properties.minor}"
