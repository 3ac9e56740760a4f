"""The GPUs that a deployment can be checked against without having one."""

from typing import NamedTuple

from crossfeed.core.errors import SetupError

# The memory in MiB, as nvidia-smi or rocm-smi reports it, and the architecture.
_GPUS = {
    "a100": (81920, "sm80"),
    "a100-40gb": (40960, "sm80"),
    "b200": (183359, "sm100"),
    "h100": (81559, "sm90"),
    "h200": (143771, "sm90"),
    "l40s": (46068, "sm89"),
    "mi300x": (196592, "gfx942"),
    "mi325x": (262128, "gfx942"),
    "mi355x": (294896, "gfx950"),
}
TOTAL_MIB = {name: mib for name, (mib, _) in _GPUS.items()}
_RESERVED_MIB = 1280  # about what the driver and the CUDA context take


class Gpu(NamedTuple):
    name: str
    usable_bytes: int
    per_node: int

    @property
    def architecture(self) -> str:
        return _GPUS[self.name][1]


def find_gpu(name: str, per_node: int = 8) -> Gpu:
    if name.lower() not in TOTAL_MIB:
        raise SetupError(f"unknown GPU {name!r}; the known ones are {', '.join(TOTAL_MIB)}")
    return Gpu(name.lower(), (TOTAL_MIB[name.lower()] - _RESERVED_MIB) * 2**20, per_node)
