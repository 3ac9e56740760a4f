"""The JSON files of a checkpoint folder."""

from pathlib import Path

from crossfeed.core.errors import SetupError
from crossfeed.core.files import read_json

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
SHARD_INDEX = "model.safetensors.index.json"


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
