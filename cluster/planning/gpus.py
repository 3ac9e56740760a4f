"""The GPUs that a deployment can be checked against without having one."""

from typing import NamedTuple

from crossfeed.core.errors import SetupError

# As nvidia-smi or rocm-smi reports them.
TOTAL_MIB = {
    "a100": 81920,
    "a100-40gb": 40960,
    "b200": 183359,
    "h100": 81559,
    "h200": 143771,
    "l40s": 46068,
    "mi300x": 196592,
    "mi325x": 262128,
    "mi355x": 294896,
}
_ARCHITECTURES = {
    "a100": "sm80",
    "a100-40gb": "sm80",
    "b200": "sm100",
    "h100": "sm90",
    "h200": "sm90",
    "l40s": "sm89",
    "mi300x": "gfx942",
    "mi325x": "gfx942",
    "mi355x": "gfx950",
}
_RESERVED_MIB = 1280  # about what the driver and a process's context take before a rank looks


class Gpu(NamedTuple):
    name: str
    usable_bytes: int

    @property
    def architecture(self) -> str:
        return _ARCHITECTURES[self.name]


def find_gpu(name: str) -> Gpu:
    if name.lower() not in TOTAL_MIB:
        raise SetupError(f"unknown GPU {name!r}; the known ones are {', '.join(TOTAL_MIB)}")
    return Gpu(name.lower(), (TOTAL_MIB[name.lower()] - _RESERVED_MIB) * 2**20)
