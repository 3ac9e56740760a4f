"""What a rank would refuse on a GPU, whatever its memory. `check`, `simulate` and `plan` refuse it too."""

from collections.abc import Iterable

from crossfeed.cluster.deployment import Deployment
from crossfeed.cluster.planning.gpus import Gpu
from crossfeed.cluster.planning.native_spec import NativeEngineSpec
from crossfeed.core.errors import SetupError
from crossfeed.core.model_options import AllToAllBackend
from crossfeed.core.protocol.roles import Role
from crossfeed.models.kernels.batch_invariance import require_invariant_gpu
from crossfeed.models.parallel.all_to_all import DispatchConfig
from crossfeed.models.parallel.choice import AllToAllChoice, choose
from crossfeed.models.parallel.node_capabilities import NodeCapabilities
from crossfeed.models.quantization.quantized import Encoding

ALL_LIBRARIES = "deepep 1", "deepep 2", "mori"


def check_architecture(spec: NativeEngineSpec, gpu: Gpu) -> None:
    if spec.deployment.deterministic:
        require_invariant_gpu(gpu.architecture)
    stored = spec.checkpoint.config.quantization_config
    needs_fp8 = [
        f"a checkpoint with {each.encoding.name} weights"
        for each in (stored.formats if stored else ())
        if each.encoding in (Encoding.FP8, Encoding.FP4)
    ] + ["cache.dtype: fp8"] * spec.checkpoint.fp8.cache
    if needs_fp8 and gpu.architecture == "sm80":
        raise SetupError(
            f"{needs_fp8[0]} needs a GPU of compute capability 8.9 or later, and the {gpu.name} has 8.0"
        )


def check_group(deployment: Deployment, role: Role, dispatch: DispatchConfig | None, gpu: Gpu) -> None:
    section = deployment.section(role)
    if (tp_size := section.tensor_parallel) > gpu.per_node:
        raise SetupError(f"{role}.tensor_parallel is {tp_size}, but a node has {gpu.per_node} GPUs")
    if dispatch:
        try:
            expected_choice(section.all_to_all, dispatch, section.layout.ep_size, gpu, ALL_LIBRARIES)
        except SetupError as error:
            raise SetupError(f"{role}.{error}") from None


def expected_choice(
    wanted: AllToAllBackend, dispatch: DispatchConfig, ranks: int, gpu: Gpu, installed: Iterable[str]
) -> AllToAllChoice:
    """The backend on full nodes with RDMA and libraries such as "deepep 1". Refuses a `wanted` that cannot run."""
    node = NodeCapabilities(
        host="",
        device="",
        vendor="amd" if gpu.architecture.startswith("gfx") else "nvidia",
        architecture=gpu.architecture,
        device_name=gpu.name,
        rdma_ports=("a port",),
        locks_memory=True,
        has_ibgda=True,
        libraries=frozenset(name for library in installed for name in (library, library.split()[0])),
    )
    nodes = [node._replace(host=f"node {rank // gpu.per_node}", device=str(rank)) for rank in range(ranks)]
    return choose(wanted, dispatch, nodes)
