"""The time of collectives and KV transfers: as `crossfeed doctor` measured it, as published, or else assumed."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, cast

from pydantic import BaseModel, PositiveFloat, PositiveInt, ValidationError

from crossfeed.cluster.planning.gpu_support import expected_choice
from crossfeed.cluster.planning.gpus import Gpu
from crossfeed.cluster.planning.published_speeds import PUBLISHED_DECODE_BYTES, PUBLISHED_SPEEDS
from crossfeed.cluster.simulator.hardware import ASSUMED_LINK_BYTES_PER_SECOND, Basis, CostSource
from crossfeed.core.errors import SetupError
from crossfeed.core.files import read_json
from crossfeed.core.model_options import AllToAllBackend
from crossfeed.models.parallel.all_to_all import DispatchConfig

# Assumed.
COLLECTIVE_SECONDS = 25e-6  # the latency of one
_COUNT_SECONDS = 300e-6  # for `torch` to exchange counts, and wait for the device
_NVLINK_BYTES_PER_SECOND, _PCIE_BYTES_PER_SECOND = 200e9, 25e9


def node_bytes_per_second(gpu: Gpu) -> float:
    return _PCIE_BYTES_PER_SECOND if gpu.name == "l40s" else _NVLINK_BYTES_PER_SECOND


class MeasuredAllToAll(BaseModel, frozen=True):
    backend: str
    ranks: PositiveInt
    nodes: PositiveInt
    decode_bytes: PositiveFloat
    decode_seconds: PositiveFloat
    prefill_bytes_per_second: PositiveFloat


class _MeasuredLink(BaseModel):
    bytes_per_second: PositiveFloat


class DoctorFigures(NamedTuple):
    all_to_all: MeasuredAllToAll | None = None
    link_bytes_per_second: float | None = None  # the slowest


def read_doctor_report(path: Path) -> DoctorFigures:
    """Reads what `crossfeed doctor --report` or `--json` wrote."""
    try:
        found = [
            (each["check"], each["measured"]) for each in read_json(path)["findings"] if each.get("measured")
        ]
        links = [_MeasuredLink(**each).bytes_per_second for check, each in found if check == "nixl"]
        all_to_all = next(
            (MeasuredAllToAll(**each) for check, each in found if check == "all_to_all_time"), None
        )
    except (KeyError, TypeError, AttributeError, ValidationError):
        raise SetupError(f"{path}: not a report of `crossfeed doctor`") from None
    if not (links or all_to_all):
        raise SetupError(f"{path} has no timings: run this release's `crossfeed doctor` on two ranks or more")
    return DoctorFigures(all_to_all, min(links, default=None))


class AllToAllCost(NamedTuple):
    """Dispatch and combine together. Small steps take low-latency kernels, and the others high-throughput kernels."""

    backend: AllToAllBackend
    max_small_tokens: int
    small_token_seconds: float
    large_seconds: float
    large_token_seconds: float
    max_graph_tokens: int
    source: CostSource

    def seconds(self, tokens: float) -> float:
        """`tokens` are those of the rank that sends most."""
        small = 2 * COLLECTIVE_SECONDS + min(tokens, self.max_small_tokens) * self.small_token_seconds
        if tokens <= self.max_small_tokens:
            return small
        return max(small, self.large_seconds + tokens * self.large_token_seconds)


def all_to_all_cost(
    wanted: AllToAllBackend, dispatch: DispatchConfig, ranks: int, gpu: Gpu, measured: MeasuredAllToAll | None
) -> AllToAllCost:
    """Unless the doctor says which is installed, DeepEP counts as version 1 wherever that can run."""
    installed = [name for name in PUBLISHED_SPEEDS if not measured or measured.backend.startswith(name)]
    choice = expected_choice(
        wanted if wanted == "torch" else "auto", dispatch, ranks, gpu, set(installed) - {"deepep 2"}
    )
    if choice.description.startswith("torch"):
        choice = expected_choice(
            wanted, dispatch, ranks, gpu, installed if wanted == "auto" else PUBLISHED_SPEEDS
        )
    backend = next((name for name in PUBLISHED_SPEEDS if choice.description.startswith(name)), "torch")
    library = cast(AllToAllBackend, backend.split()[0])

    nodes, item = -(-ranks // gpu.per_node), dispatch.dtype.itemsize
    row_bytes = dispatch.hidden * (item + (1 if dispatch.fp8 else item))

    def bytes_to(places: int) -> float:
        """A token goes once to each place that has one of its experts."""
        return float(row_bytes * places * (1 - (1 - 1 / places) ** dispatch.top_k))

    def from_timings(
        decode_bytes: float, decode_seconds: float, speed: float, basis: Basis, detail: str
    ) -> AllToAllCost:
        byte_seconds = max(decode_seconds - 2 * COLLECTIVE_SECONDS, 0) / decode_bytes
        return AllToAllCost(
            library,
            min(dispatch.max_decodes, choice.max_graph_tokens),
            dispatch.top_k * row_bytes * byte_seconds,
            2 * COLLECTIVE_SECONDS,
            bytes_to(nodes if nodes > 1 else ranks) / speed,
            choice.max_graph_tokens,
            CostSource(f"all-to-all of {ranks} ranks", basis, f"{backend}, {detail}"),
        )

    if (
        measured
        and measured.backend.startswith(backend)
        and (measured.nodes > 1) == (nodes > 1)
        and ranks <= measured.ranks
    ):
        timings = measured.decode_bytes, measured.decode_seconds, measured.prefill_bytes_per_second
        basis: Basis = "measured" if ranks == measured.ranks else "scaled"
        return from_timings(
            *timings, basis, f"by `crossfeed doctor` on {measured.ranks} ranks, scaled by bytes"
        )
    if backend != "torch":
        own = PUBLISHED_SPEEDS[backend]
        latencies = own.decode_microseconds or PUBLISHED_SPEEDS["deepep 1"].decode_microseconds
        speeds = (
            {**PUBLISHED_SPEEDS["deepep 1"].prefill_gbs, **own.prefill_gbs}
            if backend == "deepep 2"
            else own.prefill_gbs
        )
        like = 8 * nodes  # the published nodes have eight GPUs
        detail = f"from its README for {own.hardware} with 400 Gb/s NICs, scaled by bytes"
        detail += "; DeepEP 1's figures where it has none" * (backend == "deepep 2")
        seconds, speed = _nearest(latencies, like) * 1e-6, _nearest(speeds, like) * 1e9
        return from_timings(PUBLISHED_DECODE_BYTES, seconds, speed, "published", detail)
    speed = ASSUMED_LINK_BYTES_PER_SECOND if nodes > 1 else node_bytes_per_second(gpu)
    return AllToAllCost(
        library,
        choice.max_graph_tokens,
        (ranks - 1) * row_bytes / speed,
        _COUNT_SECONDS,
        bytes_to(ranks) * (1 - 1 / ranks) / speed,
        choice.max_graph_tokens,
        CostSource(
            f"all-to-all of {ranks} ranks", "assumed", f"torch, at {speed / 1e9:.0f} GB/s for each rank"
        ),
    )


def _nearest(by_ranks: Mapping[int, int], ranks: int) -> int:
    return by_ranks[min(by_ranks, key=lambda known: abs(math.log(known / ranks)))]
