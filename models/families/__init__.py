"""The model families, and which of them a `config.json` describes."""

from collections.abc import Callable
from typing import Any, NamedTuple

from pydantic import ValidationError

from crossfeed.core.errors import SetupError
from crossfeed.models.builder import Builder
from crossfeed.models.config import ModelConfig
from crossfeed.models.families.granite_moe import GraniteMoeConfig, granite_moe
from crossfeed.models.families.llama import LlamaConfig, llama
from crossfeed.models.model import Network


class Family(NamedTuple):
    model_type: str
    architecture: str
    config: type[ModelConfig]
    build: Callable[[Builder, Any], Network]


FAMILIES = (
    Family("granitemoe", "GraniteMoeForCausalLM", GraniteMoeConfig, granite_moe),
    Family("llama", "LlamaForCausalLM", LlamaConfig, llama),
)


def recognise(keys: dict[str, Any]) -> tuple[Family, ModelConfig]:
    family = _find_family(keys.get("model_type"), keys.get("architectures") or [])
    try:
        return family, family.config.model_validate(keys)
    except ValidationError as error:
        problems = "; ".join(_describe(problem) for problem in error.errors())
        raise SetupError(f"config.json cannot be served as {family.model_type}: {problems}") from None


def _find_family(model_type: object, architectures: list[str]) -> Family:
    """`model_type` decides, because re-saving a checkpoint can change its `architectures`."""
    matches = [family for family in FAMILIES if family.model_type == model_type]
    matches += [family for family in FAMILIES if family.architecture in architectures]
    if not matches:
        supported = ", ".join(family.model_type for family in FAMILIES)
        raise SetupError(
            f"unsupported model: model_type is {model_type!r}, and the supported types are {supported}"
        )
    return matches[0]


def _describe(problem: Any) -> str:
    key = ".".join(str(part) for part in problem["loc"])
    if not key:
        return str(problem["msg"]).removeprefix("Value error, ")
    if problem["type"] == "missing":
        return f"{key} is missing"
    return f"{key} = {problem['input']!r} is not supported ({problem['msg'].lower()})"
