"""The actor of `crossfeed doctor`: a rank without a model, on the links that a real one would use."""

import os
import platform
import time
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import ray
import torch

from crossfeed.core.model_options import AllToAllBackend
from crossfeed.models.parallel.all_to_all import DispatchConfig
from crossfeed.models.parallel.choice import open_all_to_all
from crossfeed.models.parallel.contract import check_contract
from crossfeed.models.parallel.node_capabilities import (
    NodeCapabilities,
    detect_node_capabilities,
    gather_node_capabilities,
)
from crossfeed.models.parallel.timing import time_round_trip
from crossfeed.models.platform import PLATFORMS
from crossfeed.workers.collectives import join_group, open_store, select_interface
from crossfeed.workers.cpu_affinity import bind_to_cores, local_cores
from crossfeed.workers.transfer.agent import Agent
from crossfeed.workers.transfer.probe import offer_probe, read_probe
from crossfeed.workers.transfer.reader import Reader
from crossfeed.workers.worker import DeviceInfo, Probe, RankConfig, Rendezvous

# DeepSeek V3's shapes, which every back end supports, in the steps of the libraries' own benchmarks.
_GPU_DISPATCH = DispatchConfig(
    hidden=7168, top_k=8, slots=32, dtype=torch.bfloat16, max_tokens=4096, max_decodes=128, at_once=2
)
_CPU_DISPATCH = _GPU_DISPATCH._replace(max_tokens=128, max_decodes=16)
_EXPERTS = 256
_GPU_CONTRACT_RUNS = 3  # a race over RDMA need not show each time
_GEMM_SIZE, _GEMMS = 8192, 20
_PACKAGES = ("crossfeed", "torch", "triton", "ray", "nixl", "nccl", "nvshmem", "deep_ep", "deep-ep", "mori")
_SETTINGS = ("NCCL_", "GLOO_", "UCX_", "NVSHMEM_", "MORI_", "EP_", "CUDA_VISIBLE", "HIP_VISIBLE")
_DRIVER_VERSIONS = (Path("/sys/module/nvidia/version"), Path("/sys/module/amdgpu/version"))


class GemmResult(NamedTuple):
    is_right: bool
    tflops: float


class AllToAllResult(NamedTuple):
    backend: str
    failed_cases: list[str]
    warning: str = ""


class AllToAllTimes(NamedTuple):
    config: DispatchConfig
    decode_seconds: float  # for `config.max_decodes` tokens from each rank, there and back
    prefill_seconds: float  # for `config.max_tokens`


class DiagnosticWorker:
    def __init__(self, kind: str, backend: AllToAllBackend) -> None:
        self._address: str = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        self._platform, self._backend = PLATFORMS[kind], backend
        select_interface(self._address)
        torch.set_num_threads(1)

    def device_info(self) -> tuple[DeviceInfo, NodeCapabilities]:
        self._platform.check_available()
        self._capabilities = detect_node_capabilities(self._platform, self._backend)
        if gpu := self._platform.pci_device():
            bind_to_cores(local_cores(gpu, os.sched_getaffinity(0)))
        info = DeviceInfo(
            os.getpid(), self._address, device=self._capabilities.device, bus_id=gpu.name if gpu else ""
        )
        return info, self._capabilities

    def software(self) -> dict[str, dict[str, str]]:
        """The versions that this rank runs, and its communication libraries' environment variables."""
        installed = {(package.name or "").lower(): package.version for package in metadata.distributions()}
        versions = {
            name: version for name, version in installed.items() if any(part in name for part in _PACKAGES)
        }
        versions |= {"python": platform.python_version(), "linux": platform.release()}
        versions |= {
            f"{path.parent.name} driver": path.read_text().strip()
            for path in _DRIVER_VERSIONS
            if path.exists()
        }
        return {
            "versions": dict(sorted(versions.items())),
            "environment": {name: value for name, value in os.environ.items() if name.startswith(_SETTINGS)},
        }

    def check_gemm(self) -> GemmResult:
        """Permutes a matrix by multiplying it, which is exact in bfloat16."""
        device = self._platform.device
        matrix = torch.randn(_GEMM_SIZE, _GEMM_SIZE, dtype=torch.bfloat16, device=device)
        order = torch.randperm(_GEMM_SIZE, device=device)
        permutation, expected = (
            torch.eye(_GEMM_SIZE, dtype=torch.bfloat16, device=device)[order],
            matrix[order],
        )
        is_right, began = torch.equal(permutation @ matrix, expected), time.perf_counter()
        products = [permutation @ matrix for _ in range(_GEMMS)]
        self._platform.attach_thread()  # waits for them
        tflops = 2 * _GEMM_SIZE**3 * _GEMMS / (time.perf_counter() - began) / 1e12
        return GemmResult(is_right and all(torch.equal(product, expected) for product in products), tflops)

    def offer_probe(self) -> bytes:
        self._reader = Reader(Agent(self._platform))
        return offer_probe(self._reader)

    def read_probe(self, offer: bytes, seconds: float) -> Probe:
        return read_probe(self._reader, offer, seconds)

    def open_rendezvous(self) -> Rendezvous:
        self._store = open_store(self._address)
        return Rendezvous(self._address, self._store.port)

    def check_all_to_all(self, config: RankConfig, fp8: bool) -> AllToAllResult:
        """Runs the all-to-all contract on every rank together."""
        device, on_gpus = self._platform.device, self._platform.asynchronous
        dispatch = _GPU_DISPATCH if on_gpus else _CPU_DISPATCH
        self._dispatch = dispatch._replace(
            fp8=fp8, slots=min(dispatch.slots, -(-_EXPERTS // config.layout.ranks))
        )
        group = join_group(config, self._platform, has_experts=True).ep
        assert group is not None
        nodes = gather_node_capabilities(self._capabilities, group, device)
        choice, self._all_to_all = open_all_to_all(self._backend, self._dispatch, nodes, group, device)
        self._graph_tokens = choice.max_graph_tokens if on_gpus else 0
        failed = {
            case
            for _ in range(_GPU_CONTRACT_RUNS if on_gpus else 1)
            for case in check_contract(self._all_to_all, self._dispatch, device, self._graph_tokens)
        }
        return AllToAllResult(choice.description, sorted(failed), choice.warning)

    def time_all_to_all(self) -> AllToAllTimes:
        dispatch = self._dispatch
        arguments = self._all_to_all, dispatch, self._platform.device
        return AllToAllTimes(
            dispatch,
            time_round_trip(
                *arguments, dispatch.max_decodes, in_graph=dispatch.max_decodes <= self._graph_tokens
            ),
            time_round_trip(*arguments, dispatch.max_tokens, in_graph=False),
        )
