"""Refuses a quantization that is not implemented, wherever its library declares it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from crossfeed.core.errors import SetupError
from crossfeed.core.files import read_json

# Files beside config.json, and the library that writes each.
QUANTIZATION_FILES = {
    "hf_quant_config.json": "ModelOpt",
    "quantize_config.json": "GPTQ",
    "quant_config.json": "AWQ",
}
_CONFIG_KEYS = {"compression_config": "compressed-tensors", "quantization": "MLX"}
_FORMAT_KEYS = ("quant_algo", "kv_cache_quant_algo", "format")


def refuse_unsupported_quantization(folder: Path, config: dict[str, Any]) -> None:
    """`QuantizationConfig` validates a `quantization_config` that names its `quant_method`."""
    for place, library, settings in _declarations(folder, config):
        if settings and isinstance(settings, dict):
            formats = [f"{key} = {settings[key]!r}" for key in _FORMAT_KEYS if settings.get(key)]
            raise SetupError(
                f"unsupported quantization: {', '.join([library, *formats])}, in {place}; use --engine vllm"
            )


def _declarations(folder: Path, config: dict[str, Any]) -> Iterator[tuple[str, str, object]]:
    for name, library in QUANTIZATION_FILES.items():
        settings = read_json(folder / name, optional=True)
        yield name, library, settings.get("quantization", settings)
    for section in (config, config.get("text_config")):
        if isinstance(section, dict):
            for key, library in _CONFIG_KEYS.items():
                yield f"config.json's {key}", library, section.get(key)
            stated = section.get("quantization_config")
            if isinstance(stated, dict) and "quant_algo" in stated and "quant_method" not in stated:
                yield "config.json's quantization_config", "ModelOpt", stated
