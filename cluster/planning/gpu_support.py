"""What a rank would refuse on a GPU, whatever its memory. `check`, `simulate` and `plan` refuse it too."""

from crossfeed.cluster.deployment import Deployment
from crossfeed.cluster.planning.gpus import Gpu
from crossfeed.cluster.planning.native_spec import NativeEngineSpec
from crossfeed.core.errors import SetupError
from crossfeed.core.protocol.roles import Role
from crossfeed.models.kernels.batch_invariance import require_invariant_gpu
from crossfeed.models.quantization.quantized import Encoding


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


def check_tp_fits_node(deployment: Deployment, role: Role, gpu: Gpu) -> None:
    if (tp_size := deployment.section(role).tensor_parallel) > gpu.per_node:
        raise SetupError(f"{role}.tensor_parallel is {tp_size}, but a node has {gpu.per_node} GPUs")
