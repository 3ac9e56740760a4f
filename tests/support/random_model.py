"""A published model with fewer layers and random weights, built on its device with no file but the config."""

import json
import tempfile
from pathlib import Path

import torch

from crossfeed.core.model_options import NO_FP8
from crossfeed.models.builder import Declarations
from crossfeed.models.checkpoint import Checkpoint
from crossfeed.models.checkpoint.files import Manifest
from crossfeed.models.parallel import SingleRank
from crossfeed.models.quantization.quantized import pack_nibbles
from crossfeed.models.quantization.storage import Kind

_BY_LAYER = ("compress_ratios", "moe_layer_freq", "sparse_attention_freq", "sparse_disable_index_value")
_FIRST_LAYERS = ("first_k_dense_replace", "num_hash_layers")


def layer_count(config):
    return config.get("text_config", config)["num_hidden_layers"]


def last_layers(config, count):
    """The first layers of most models are of a kind of their own, so those go first."""
    dropped = layer_count(config) - count

    def cut(key, value):
        if isinstance(value, dict):
            return {name: cut(name, inner) for name, inner in value.items()}
        if key in _BY_LAYER and isinstance(value, list):
            return value[dropped:]
        if key in _FIRST_LAYERS:
            return max(0, value - dropped)
        return count if key == "num_hidden_layers" else value

    return cut("", config)


class RandomCheckpoint(Checkpoint):
    def __init__(self, config, fp8=NO_FP8, deterministic=False):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(config))
            super().__init__(Path(folder), fp8, deterministic=deterministic)

    def draw(self, dtype, device, all_to_all=None):
        torch.manual_seed(0)
        source = _RandomTensors(self.config, device)
        return self._build(source, dtype, device, all_to_all or SingleRank(), Declarations())

    def tensors(self, device):
        """Yields each tensor of a checkpoint, with its name."""
        torch.manual_seed(0)
        manifest, source = Manifest(None), _RandomTensors(self.config, device)
        self._build(manifest, "float32", torch.device("meta"), SingleRank(), Declarations())
        for name, (shape, kind) in manifest.asked.items():
            yield name, source.read(name, shape, kind, None)


class _RandomTensors:
    """Every projection shrinks its input, so that tokens stay distinct and routing spreads over the experts."""

    shapes = None

    def __init__(self, config, device):
        self._config, self._device = config, device
        self._inputs = 1  # of the last quantised matrix, whose scales are read next

    def read(self, name, shape, kind, rows):
        shape, device = shape if rows is None else (len(rows), *shape[1:]), self._device
        if device.type == "meta":
            return torch.empty(shape, dtype=kind.value[0], device=device)
        if kind is Kind.INDEX:
            return torch.rand(shape[0], self._config.experts, device=device).topk(shape[1]).indices
        if kind is Kind.NIBBLE_PAIRS:
            self._inputs = 2 * shape[1]
            return torch.randint(256, shape, dtype=torch.uint8, device=device)
        if kind is Kind.NIBBLE_WORDS:  # symmetric around INT4's zero point
            self._inputs = 8 * shape[1]
            nibbles = torch.randint(1, 16, (shape[0], self._inputs), dtype=torch.uint8, device=device)
            return pack_nibbles(nibbles).view(torch.int32)
        if kind is Kind.FP8 and name.endswith("scale"):  # NVFP4's, whose global scale is read next
            return torch.ones(shape, device=device).to(torch.float8_e4m3fn)
        if kind is Kind.FP8:
            self._inputs = shape[1]
            return (3 * torch.randn(shape, device=device)).to(torch.float8_e4m3fn)
        if kind is not Kind.FLOAT:
            exponents = torch.full(shape, 0.1 * self._inputs**-0.5, device=device).log2().round()
            return (exponents + 127).to(torch.uint8) if kind is Kind.MX_SCALE else 2**exponents
        if len(shape) == 1:
            return torch.full(shape, float(name.endswith("weight")), dtype=torch.bfloat16, device=device)
        spread = 1 if "embed" in name else 0.3 * shape[-1] ** -0.5
        return torch.randn(shape, dtype=torch.bfloat16, device=device) * spread
