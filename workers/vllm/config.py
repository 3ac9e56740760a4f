"""Builds vLLM's configuration for one rank, which is where vLLM checks the model and the arguments."""

import dataclasses
import difflib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import torch
from pydantic import TypeAdapter, ValidationError
from vllm.config import CacheConfig, VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.exceptions import VLLMValidationError
from vllm.model_executor.models import ModelRegistry

from crossfeed.core.errors import SetupError, format_bytes
from crossfeed.core.files import read_json
from crossfeed.models.checkpoint.files import CONFIG
from crossfeed.workers.vllm.arguments import Arguments, sharing_arguments
from crossfeed.workers.vllm.executor import RankExecutor
from crossfeed.workers.vllm.settings import VllmSettings
from crossfeed.workers.worker import RankConfig

_KV_CACHE_FRACTION = 0.75  # of what the weights leave; the rest is for activations
_CPU_KV_CACHE_BYTES = 2 * 2**30  # unless asked for more: vLLM writes to all of its cache at the start


class KVCacheBudget:
    """Sizes vLLM's KV cache. vLLM's own memory profiling holds only on a GPU that no other rank is using."""

    def __init__(self, settings: VllmSettings, rank_config: RankConfig) -> None:
        self._tokens, self._on_cpu = settings.cache_tokens, settings.platform == "cpu"
        self._bytes = int(
            rank_config.devices[rank_config.rank].free_bytes * settings.memory_fraction / rank_config.sharers
        )
        self._sets_bytes = (
            self._on_cpu or rank_config.sharers > 1
        ) and "kv_cache_memory_bytes" not in settings.arguments

    def arguments(self) -> Arguments:
        """vLLM must know early that the size will be given. Until `apply`, it is given as 1."""
        total = psutil.virtual_memory().total if self._on_cpu else torch.cuda.mem_get_info()[1]
        return (
            {"gpu_memory_utilization": self._bytes / total}
            | ({"kv_cache_memory_bytes": 1} if self._sets_bytes else {})
            | ({"num_gpu_blocks_override": 1} if self._tokens else {})
        )

    def used_bytes(self) -> int:
        """The memory that this process holds."""
        return int(psutil.Process().memory_info().rss if self._on_cpu else torch.cuda.memory_reserved())

    def apply(self, cache: CacheConfig, weight_bytes: int) -> None:
        """Sets the size, once loading the model has fixed the page size."""
        if self._tokens:
            if self._tokens < cache.block_size:
                raise SetupError(
                    f"cache.max_tokens ({self._tokens}) is less than one page ({cache.block_size})"
                )
            cache.num_gpu_blocks_override = self._tokens // cache.block_size + 1  # vLLM keeps one for itself
        if self._sets_bytes:
            if weight_bytes >= self._bytes:
                raise SetupError(
                    f"the weights take {format_bytes(weight_bytes)}, "
                    f"but this rank's memory budget is {format_bytes(self._bytes)}"
                )
            size = int((self._bytes - weight_bytes) * _KV_CACHE_FRACTION)
            cache.kv_cache_memory_bytes = (
                min(size, _CPU_KV_CACHE_BYTES) if self._on_cpu and not self._tokens else size
            )


def build_config(
    settings: VllmSettings, folder: Path, rank_config: RankConfig, kv_cache: Arguments
) -> VllmConfig:
    arguments: Arguments = {
        "model": str(folder),
        "distributed_executor_backend": RankExecutor,
        **kv_cache,
        **settings.arguments,
    }
    if arguments.get("trust_remote_code") and settings.location.commit:  # we fetch no code, so vLLM must
        arguments["model"], commit = settings.location
        arguments |= dict.fromkeys(("revision", "code_revision", "tokenizer_revision"), commit)
    with as_setup_errors():
        _import_model(folder)
        # On a CPU vLLM has no all-to-all, and its kernel crashes on a rank that lacks some experts.
        if settings.platform != "cpu" and _engine_args(arguments).create_model_config().is_moe:
            host = rank_config.devices[0].host
            arguments |= sharing_arguments(
                rank_config.layout, rank_config.layout.coords(rank_config.rank).dp_rank, host
            )
            arguments |= settings.expert_arguments
        elif settings.expert_arguments:
            raise SetupError(
                "all_to_all, two_batch_overlap and the `experts` section need a model with experts"
            )
        config = _engine_args(arguments).create_engine_config()
    config.parallel_config.data_parallel_rank_local = 0  # Ray shows a rank its own GPU only
    return config


@contextmanager
def as_setup_errors() -> Iterator[None]:
    """Raises SetupError for the built-in exceptions with which vLLM refuses a model, a setting or a size."""
    try:
        yield
    except ValidationError as error:
        raise SetupError(f"vLLM cannot start: {_describe(error)}") from None
    except (ValueError, TypeError, NotImplementedError, VLLMValidationError) as error:
        raise SetupError(f"vLLM cannot start: {error}") from error


def _import_model(folder: Path) -> None:
    """Imports the model's class, or vLLM would inspect it in a child process that imports all of vLLM again."""
    for name in read_json(folder / CONFIG).get("architectures") or ():
        if name in ModelRegistry.models:
            ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())


def _engine_args(arguments: Arguments) -> EngineArgs:
    types = {field.name: field.type for field in dataclasses.fields(EngineArgs)}
    for name in arguments.keys() - types:
        hint = "".join(f"; did you mean {near}?" for near in difflib.get_close_matches(name, types, 1))
        raise SetupError(f"engine_args.{name} is not an argument of vLLM's engine{hint}")
    return EngineArgs(**{name: _typed(name, types[name], value) for name, value in arguments.items()})


def _typed(name: str, annotation: Any, value: object) -> object:
    """Converts a value to its field's type. EngineArgs would take "false" as true, and wants sections as objects."""
    options = getattr(annotation, "__args__", (annotation,))
    if isinstance(value, dict):
        section = next((option for option in options if dataclasses.is_dataclass(option)), None)
        return section(**value) if callable(section) else value
    if not set(options) <= {bool, int, float, type(None)}:
        return value
    try:
        return TypeAdapter(annotation).validate_python(value)
    except ValidationError as error:
        raise SetupError(f"engine_args.{name}: {_describe(error)}") from None


def _describe(error: ValidationError) -> str:
    return "; ".join(
        ": ".join([*map(str, problem["loc"][:1]), problem["msg"].removeprefix("Value error, ")])
        for problem in error.errors()
    )
