"""Builds vLLM's configuration for one rank, which is where vLLM checks the model and the arguments."""

import dataclasses
import difflib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError
from vllm.config import VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.exceptions import VLLMValidationError
from vllm.model_executor.models import ModelRegistry

from crossfeed.core.errors import SetupError
from crossfeed.core.files import read_json
from crossfeed.models.checkpoint.files import CONFIG
from crossfeed.workers.vllm.arguments import Arguments, sharing_arguments
from crossfeed.workers.vllm.executor import RankExecutor
from crossfeed.workers.vllm.settings import VllmSettings
from crossfeed.workers.worker import RankConfig


def build_config(settings: VllmSettings, folder: Path, seat: RankConfig, pool: Arguments) -> VllmConfig:
    arguments: Arguments = {
        "model": str(folder),
        "distributed_executor_backend": RankExecutor,
        **pool,
        **settings.arguments,
    }
    if arguments.get("trust_remote_code") and settings.location.commit:  # we fetch no code, so vLLM must
        arguments["model"], commit = settings.location
        arguments |= dict.fromkeys(("revision", "code_revision", "tokenizer_revision"), commit)
    with refusals_explained():
        _import_model(folder)
        # On a CPU vLLM has no all-to-all, and its kernel crashes on a rank that lacks some experts.
        if settings.platform != "cpu" and _engine_args(arguments).create_model_config().is_moe:
            host = seat.surveys[0].host
            arguments |= sharing_arguments(seat.layout, seat.layout.coords(seat.rank).dp_rank, host)
            arguments |= settings.expert_arguments
        elif settings.expert_arguments:
            raise SetupError(
                "all_to_all, two_batch_overlap and the `experts` section need a model with experts"
            )
        config = _engine_args(arguments).create_engine_config()
    config.parallel_config.data_parallel_rank_local = 0  # Ray shows a rank its own GPU only
    return config


@contextmanager
def refusals_explained() -> Iterator[None]:
    """vLLM refuses a model, a setting or a size with one of Python's own exceptions."""
    try:
        yield
    except ValidationError as error:
        raise SetupError(f"vLLM cannot start: {_describe(error)}") from None
    except (ValueError, TypeError, NotImplementedError, VLLMValidationError) as error:
        raise SetupError(f"vLLM cannot start: {error}") from error


def _import_model(folder: Path) -> None:
    """Otherwise vLLM inspects the model's class in a child process, which must import all of vLLM again."""
    for name in read_json(folder / CONFIG).get("architectures") or ():
        if name in ModelRegistry.models:
            ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())


def _engine_args(arguments: Arguments) -> EngineArgs:
    types = {field.name: field.type for field in dataclasses.fields(EngineArgs)}
    for name in arguments.keys() - types:
        guess = "".join(f"; did you mean {near}?" for near in difflib.get_close_matches(name, types, 1))
        raise SetupError(f"engine_args.{name} is not an argument of vLLM's engine{guess}")
    return EngineArgs(**{name: _typed(name, types[name], value) for name, value in arguments.items()})


def _typed(name: str, annotation: Any, value: object) -> object:
    """EngineArgs checks no types, and would take the text "false" as true. It wants most sections as objects."""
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
