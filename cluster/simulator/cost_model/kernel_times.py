"""A kernel's time: its roofline, times the slowdown of the measured kernels that are most like it.

`tables/GPU.csv` has the measurements, and `benchmarks.wide_rank --table` appends to such a file. A GPU without a table
takes the H200's slowdowns.
"""

import csv
import math
from collections import defaultdict
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from crossfeed.cluster.planning.gpus import Gpu
from crossfeed.cluster.simulator.hardware import CostSource

# The vendors' peaks: TB/s of memory, and dense bfloat16 TFLOP/s.
DATA_SHEETS = {
    "a100": (2.04, 312),
    "a100-40gb": (1.56, 312),
    "b200": (8.0, 2250),
    "h100": (3.35, 989),
    "h200": (4.8, 989),
    "l40s": (0.864, 362),
    "mi300x": (5.3, 1307),
    "mi325x": (6.0, 1307),
    "mi355x": (8.0, 2500),
}
_REFERENCE = "h200"
_REFERENCE_BYTES, _REFERENCE_FLOPS, _REFERENCE_FP8_FLOPS = 4.25e12, 693e12, 1258e12  # a second, measured
_FLOAT32_SLOWDOWN = 16  # it does without the tensor cores
_SIZE_WEIGHT = 0.5  # in the distance between kernels, where arithmetic intensity has 1
_STEPS_PER_OCTAVE = 4  # at which slowdowns are computed and kept


class KernelRow(NamedTuple):
    """A measured kernel. The two rooflines are its bytes and its operations over the GPU's measured peaks."""

    kernel: str
    memory_us: float
    compute_us: float
    measured_us: float
    shape: str  # for the reader


@cache
def read_table(gpu: str) -> list[KernelRow]:
    if not (file := files(__package__) / "tables" / f"{gpu}.csv").is_file():
        return []
    _, *rows = csv.reader(file.read_text(encoding="utf-8").splitlines())
    return [KernelRow(row[0], float(row[1]), float(row[2]), float(row[3]), row[4]) for row in rows]


class KernelTimes:
    def __init__(self, gpu: Gpu, is_float32: bool, rows: list[KernelRow] | None = None) -> None:
        memory, compute = (
            own / other for own, other in zip(DATA_SHEETS[gpu.name], DATA_SHEETS[_REFERENCE], strict=True)
        )
        self.byte_seconds = 1 / (memory * _REFERENCE_BYTES)
        self._flop_seconds = (_FLOAT32_SLOWDOWN if is_float32 else 1) / (compute * _REFERENCE_FLOPS)
        self._fp8_flop_seconds = 1 / (compute * _REFERENCE_FP8_FLOPS)
        self._gpu, self._has_table = gpu.name, bool(read_table(gpu.name))
        self._points: dict[str, list[tuple[float, float, float]]] = defaultdict(list)
        for table in (rows or read_table(gpu.name), read_table(_REFERENCE)):
            known = set(self._points)
            for kernel, memory, compute, measured, _ in table:
                if kernel not in known:
                    slowdown = measured / max(memory, compute)
                    self._points[kernel].append((*_coordinates(memory * 1e-6, compute * 1e-6), slowdown))
        self._slowdowns: dict[tuple[str, int, int], float] = {}

    def mac_seconds(self, fp8_share: float = 0.0) -> float:
        """The roofline of a multiply-accumulate, if that share of them runs on the FP8 tensor cores."""
        return 2 * (fp8_share * self._fp8_flop_seconds + (1 - fp8_share) * self._flop_seconds)

    def seconds(self, kernel: str, memory: float, compute: float) -> float:
        """`memory` and `compute` are the kernel's two rooflines, in seconds."""
        if not (memory and compute):
            return 0.0
        intensity, size = _coordinates(memory, compute)
        key = kernel, round(intensity * _STEPS_PER_OCTAVE), round(size * _STEPS_PER_OCTAVE)
        if key not in self._slowdowns:
            self._slowdowns[key] = self._interpolate(
                kernel, key[1] / _STEPS_PER_OCTAVE, key[2] / _STEPS_PER_OCTAVE
            )
        return max(memory, compute) * self._slowdowns[key]

    def sources(self, kernels: list[str]) -> list[CostSource]:
        names = ", ".join(f"{kernel} ({len(self._points[kernel])})" for kernel in dict.fromkeys(kernels))
        peaks = CostSource("GPU peaks", "measured", "memory bandwidth and GEMM rates of one H200")
        if self._gpu != _REFERENCE:
            peaks = CostSource("GPU peaks", "scaled", f"the H200's, by the data sheet of the {self._gpu}")
        where = self._gpu if self._has_table else _REFERENCE
        return [peaks, CostSource("kernels", "scaled", f"from other shapes timed on one {where}: {names}")]

    def _interpolate(self, kernel: str, intensity: float, size: float) -> float:
        """Inverse distance weighting. A kernel beyond the measured ones counts as being at their edge."""
        points = self._points[kernel]
        intensities, sizes, _ = zip(*points, strict=True)
        intensity = min(max(intensity, min(intensities)), max(intensities))
        size = min(max(size, min(sizes)), max(sizes))
        weights = [
            ((x - intensity) ** 2 + (_SIZE_WEIGHT * (y - size)) ** 2 + 1e-3) ** -2 for x, y, _ in points
        ]
        return sum(weight * point[2] for weight, point in zip(weights, points, strict=True)) / sum(weights)


def _coordinates(memory: float, compute: float) -> tuple[float, float]:
    """Arithmetic intensity and size, in octaves."""
    return math.log2(compute / memory), math.log2(max(memory, compute))
