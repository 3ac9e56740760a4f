"""The JSON files of a checkpoint folder."""

import json
from pathlib import Path
from typing import Any

from crossfeed.core.errors import SetupError

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
SHARD_INDEX = "model.safetensors.index.json"


def read_json(path: Path) -> dict[str, Any]:
    try:
        keys = json.loads(path.read_bytes())
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise SetupError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(keys, dict):
        raise SetupError(f"{path} does not hold a JSON object")
    return keys


def indexed_shards(folder: Path) -> list[str] | None:
    """The names of the shards that the index lists, or None without an index."""
    if not (folder / SHARD_INDEX).exists():
        return None
    shard_of_tensor = read_json(folder / SHARD_INDEX).get("weight_map")
    if not isinstance(shard_of_tensor, dict) or not all(
        isinstance(name, str) for name in shard_of_tensor.values()
    ):
        raise SetupError(f"{folder / SHARD_INDEX} has no weight_map from tensors to file names")
    return sorted(set(shard_of_tensor.values()))
