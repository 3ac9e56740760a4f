"""Translates a deployment's settings into vLLM's `EngineArgs`."""

from collections.abc import Mapping

from crossfeed.core.errors import SetupError
from crossfeed.core.layout import Layout
from crossfeed.core.model_options import ExpertOptions
from crossfeed.core.protocol.roles import Role
from crossfeed.core.protocol.sampling import MAX_LOGPROBS

Arguments = dict[str, object]

_NEVER = 10**12  # steps
_MAX_EPLB_WINDOW = 1000  # steps, each of which keeps a count for every expert
_ALL_TO_ALL = {
    "torch": dict.fromkeys(Role, "allgather_reducescatter"),
    "deepep": {Role.PREFILL: "deepep_high_throughput", Role.DECODE: "deepep_low_latency"},
    "mori": {Role.PREFILL: "mori_high_throughput", Role.DECODE: "mori_low_latency"},
}

# What `engine_args` may not set, and the deployment's key for it.
_DEPLOYMENT_KEYS = {
    "model": "model",
    "tokenizer": "model",
    "revision": "revision",
    "served_model_name": "served_names",
    "dtype": "dtype",
    "max_model_len": "limits.max_context",
    "max_num_seqs": "limits.max_running",
    "max_num_batched_tokens": "limits.max_step_tokens",
    "gpu_memory_utilization": "limits.memory_fraction",
    "block_size": "cache.page_size",
    "num_gpu_blocks_override": "cache.max_tokens",
    "enable_prefix_caching": "cache.prefix_caching",
    "tensor_parallel_size": "tensor_parallel",
    "pipeline_parallel_size": "pipeline_parallel",
    "enable_expert_parallel": "ranks",
    "enable_dbo": "two_batch_overlap",
    "enable_eplb": "experts",
    "eplb_config": "experts",
}
# These choose processes, ports or parts of a request that Crossfeed manages. Each is also a prefix.
_RESERVED = (
    *("data_parallel", "nnodes", "node_rank", "master_addr", "master_port", "device_ids"),
    *("distributed_executor_backend", "prefill_context_parallel_size", "disable_custom_all_reduce"),
    *("enable_elastic_ep", "enable_fault_tolerance", "fault_tolerance_config"),
    *("kv_transfer_config", "kv_events_config", "kv_offloading", "ec_transfer_config"),
    *("structured_outputs_config", "reasoning_parser", "skip_tokenizer_init", "scheduling_policy"),
    *("max_logprobs", "generation_config", "override_generation_config", "runner", "convert"),
    "enable_sleep_mode",
)


def base_arguments(layout: Layout, kind: str) -> Arguments:
    arguments: Arguments = {
        "tensor_parallel_size": layout.tp_size,
        "pipeline_parallel_size": layout.pp_size,
        "runner": "generate",
        "language_model_only": True,
        "scheduling_policy": "priority",
        "max_logprobs": MAX_LOGPROBS,
        "kv_events_config": {"enable_kv_cache_events": True, "publisher": "null"},
        "use_tqdm_on_load": False,
    }
    if kind == "cpu":
        arguments["enforce_eager"] = True  # compiling for a CPU takes minutes
    elif layout.tp_size > 1:  # vLLM's own all-reduce kernels must see the other ranks' GPUs, which Ray hides
        arguments["disable_custom_all_reduce"] = True
        arguments["compilation_config"] = {"pass_config": {"fuse_allreduce_rms": False}}
    return arguments


def cache_arguments(dtype: str, engine_args: Mapping[str, object], kind: str) -> Arguments:
    """The KV cache's dtype. vLLM has more than `cache.dtype` names, so `engine_args` may choose one instead."""
    if dtype == "auto":
        return {}
    if "kv_cache_dtype" in user_arguments(engine_args):
        raise SetupError("cache.dtype and engine_args.kv_cache_dtype cannot both be set")
    if kind == "cpu":
        raise SetupError(f"cache.dtype: {dtype} needs GPUs with engine vllm")
    return {"kv_cache_dtype": dtype}


def connector_arguments(kind: str) -> Arguments:
    connector = {
        "kv_connector": "NixlConnector",
        "kv_role": "kv_both",  # so that a group can switch its role
        "kv_buffer_device": kind,
        "kv_load_failure_policy": "fail",  # the router then tries again, and counts the failure
        # A lease that ran out would let decode read another prompt's pages. handoff.py ends leases itself.
        "kv_connector_extra_config": {"kv_lease_duration": 365 * 24 * 3600},
    }
    return {"kv_transfer_config": connector}


def expert_arguments(experts: ExpertOptions, role: Role, kind: str) -> Arguments:
    if experts.fp8_dispatch:
        raise SetupError(
            f"{role}.fp8_dispatch cannot be set with engine vllm, which follows the model's quantisation"
        )
    needs_gpus = {
        f"{role}.all_to_all: {experts.all_to_all}": experts.all_to_all != "auto",
        f"{role}.two_batch_overlap": experts.two_batch_overlap,
        "experts.redundant": experts.redundant,
        "experts.rebalance_every": experts.rebalance_every,
    }
    if kind == "cpu" and (key := next(filter(needs_gpus.get, needs_gpus), None)):
        raise SetupError(f"{key} needs GPUs with engine vllm")

    arguments: Arguments = {}
    if experts.all_to_all != "auto":
        arguments["all2all_backend"] = _ALL_TO_ALL[experts.all_to_all][role]
    if experts.two_batch_overlap:
        arguments["enable_dbo"] = True
    if experts.redundant or experts.rebalance_every:
        interval = experts.rebalance_every or _NEVER
        arguments["enable_eplb"] = True
        arguments["eplb_config"] = {
            "num_redundant_experts": experts.redundant,
            "step_interval": interval,
            "window_size": min(interval, _MAX_EPLB_WINDOW),
        }
    return arguments


def sharing_arguments(layout: Layout, dp_rank: int, host: str) -> Arguments:
    """The arguments for EP, across the group's DP ranks or a replica's TP ranks."""
    arguments: Arguments = {"enable_expert_parallel": layout.ep_size > 1}
    if layout.dp_size > 1:
        arguments["data_parallel_size"] = layout.dp_size
        arguments["data_parallel_rank"] = dp_rank  # tells vLLM that requests are balanced outside it
        arguments["data_parallel_address"] = host
    return arguments


def user_arguments(engine_args: Mapping[str, object]) -> Arguments:
    """Normalises `engine_args`, which may be spelt as flags. Unknown names are found where vLLM is installed."""
    arguments = {name.removeprefix("--").replace("-", "_"): value for name, value in engine_args.items()}
    for name in arguments:
        if name in _DEPLOYMENT_KEYS:
            raise SetupError(f"engine_args.{name} cannot be set; use the key `{_DEPLOYMENT_KEYS[name]}`")
        if "lora" in name.split("_") or name == "max_loras":
            raise SetupError(
                f"engine_args.{name} cannot be set: Crossfeed does not serve LoRA adapters. "
                "Merge the adapter into the checkpoint"
            )
        if any(name == reserved or name.startswith(f"{reserved}_") for reserved in _RESERVED):
            raise SetupError(f"engine_args.{name} cannot be set, since Crossfeed looks after that itself")
    return arguments
