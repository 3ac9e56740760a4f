"""Finds a checkpoint's `quantization_config`, wherever its library declares it."""

from pathlib import Path
from typing import Any

from crossfeed.core.files import read_json

# Files beside config.json, and the `quant_method` of each.
QUANTIZATION_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
_OTHER_KEYS = {"compression_config": "compressed-tensors", "quantization": "mlx"}
_KEY = "quantization_config"


def with_quantization_config(folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    """Returns config.json's keys, with any declaration as a `quantization_config` that names its method."""
    text = config.get("text_config")
    sections = [text, config] if isinstance(text, dict) else [config]
    stated: Any = next((section[_KEY] for section in sections if section.get(_KEY)), {})
    if not isinstance(stated, dict):
        return config
    if "quant_algo" in stated:
        stated = {"quant_method": "modelopt"} | stated
    others = [(method, section.get(key)) for section in sections for key, method in _OTHER_KEYS.items()]
    for name, method in QUANTIZATION_FILES.items():
        content = read_json(folder / name, optional=True)
        others.append((method, content.get("quantization", content)))
    for method, settings in others:
        if (
            settings
            and isinstance(settings, dict)
            and str(stated.get("quant_method", method)).startswith(method)
        ):
            stated = {"quant_method": method} | settings | stated
    found = {_KEY: stated or None}
    return config | found | ({"text_config": text | found} if isinstance(text, dict) and _KEY in text else {})
