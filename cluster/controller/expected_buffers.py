"""The memory that a group's all-to-all library would take on machines that are not at hand."""

from crossfeed.cluster.controller.gpus import Gpu
from crossfeed.core.expert_settings import Backend
from crossfeed.models.parallel.all_to_all import Traffic
from crossfeed.models.parallel.choice import choose
from crossfeed.models.parallel.site import Site

_NODE = 8  # GPUs


def expected_buffer_bytes(wanted: Backend, traffic: Traffic, ranks: int, gpu: Gpu) -> int:
    """On full nodes that have RDMA and their vendor's library. Raises SetupError if they would refuse `wanted`."""

    def with_libraries(backend: Backend, *libraries: str) -> int:
        site = Site(
            host="",
            device="",
            vendor="amd" if gpu.architecture.startswith("gfx") else "nvidia",
            architecture=gpu.architecture,
            device_name=gpu.name,
            rdma_ports=("a port",),
            locks_memory=True,
            libraries=frozenset(libraries),
        )
        sites = [site._replace(host=f"node {rank // _NODE}", device=str(rank)) for rank in range(ranks)]
        return choose(backend, traffic, sites).buffer_bytes

    # Either version of DeepEP may be the one that is installed.
    newest = with_libraries(wanted, "deepep", "deepep 2", "mori")
    return newest and max(newest, with_libraries("auto", "deepep"))
