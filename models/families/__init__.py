"""The model families. Each module in this folder defines a `FAMILY`."""

import importlib
import pkgutil
from typing import Any

from pydantic import ValidationError

from crossfeed.core.errors import SetupError
from crossfeed.models.config import ModelConfig, describe_problems
from crossfeed.models.family import Family

FAMILIES: list[Family] = [
    importlib.import_module(f"{__name__}.{module.name}").FAMILY for module in pkgutil.iter_modules(__path__)
]


def recognise(keys: dict[str, Any]) -> tuple[Family, ModelConfig]:
    try:
        family = _find_family(keys.get("model_type"), keys.get("architectures") or [])
        return family, family.config.model_validate(keys, context=family.renames)
    except ValidationError as error:
        problems = describe_problems(error)
        raise SetupError(
            f"config.json cannot be served as {family.model_types[0]}: {problems}. "
            "For what the native engine lacks, use --engine vllm"
        ) from None
    except (TypeError, AttributeError) as error:  # from `normalize_keys`, which comes before validation
        raise SetupError(f"config.json has a value of the wrong type: {error}") from None


def _find_family(model_type: object, architectures: list[str]) -> Family:
    """`model_type` decides, because re-saving a checkpoint can change its `architectures`."""
    matches = [family for family in FAMILIES if model_type in family.model_types]
    matches += [family for family in FAMILIES if any(name in architectures for name in family.architectures)]
    if not matches:
        supported = ", ".join(family.model_types[0] for family in FAMILIES)
        raise SetupError(
            f"unsupported model: model_type is {model_type!r}, and the supported types are {supported}; "
            "for any other model, use --engine vllm"
        )
    return matches[0]
