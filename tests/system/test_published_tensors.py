"""Published checkpoints' tensors pass the header check, and are as large as the config implies.

The lists were retyped from third parties' dumps of the shards' headers. The first five lines of M3's MXFP8 list are
inferred. A line has a name, a shape and a type, and then those of its scale. `{a,b}`, `{0-9}` and `{2-42/2}` expand.
"""

import math
import re
from pathlib import Path

import pytest

from crossfeed.core.layout import Layout
from crossfeed.models.checkpoint import Checkpoint
from tests.support.published import PUBLISHED, VARIANTS
from tests.support.tiny import changed, write_config

LISTS = Path(__file__).with_name("published_tensors")
BYTES = {"F8_E4M3": 1, "F8_E8M0": 1, "I8": 1, "U8": 1, "BF16": 2, "F32": 4, "I64": 8}
NOT_LOADED = re.compile(r"mtp\.|model\.layers\.61\.|vision_tower|multi_modal_projector|patch_merge_mlp")


def expand(pattern):
    braces = re.search(r"\{(.*?)\}", pattern)
    if not braces:
        return [pattern]
    span = re.fullmatch(r"(\d+)-(\d+)(?:/(\d+))?", braces[1])
    choices = range(int(span[1]), int(span[2]) + 1, int(span[3] or 1)) if span else braces[1].split(",")
    endings = expand(pattern[braces.end() :])
    return [f"{pattern[: braces.start()]}{choice}{ending}" for choice in choices for ending in endings]


def read_list(name):
    header = {}
    for line in (LISTS / f"{name}.txt").read_text().splitlines():
        pattern, shape, dtype, *scale = line.split()
        for tensor in expand(pattern):
            header[tensor] = dtype, tuple(map(int, shape.split("x")))
            if scale:
                header[tensor.removesuffix("weight") + scale[0]] = (
                    scale[2],
                    tuple(map(int, scale[1].split("x"))),
                )
    return header


def bytes_of(entries):
    return sum(BYTES[dtype] * math.prod(shape) for dtype, shape in entries)


def check_size(checkpoint, header):
    stored = bytes_of(entry for tensor, entry in header.items() if not NOT_LOADED.match(tensor))
    assert checkpoint.outline("bfloat16", Layout(1)).weight_bytes == pytest.approx(stored, rel=0.002)


@pytest.mark.parametrize("name", sorted(path.stem for path in LISTS.iterdir()))
def test_a_published_list_is_accepted_and_sized(tmp_path, name):
    checkpoint, header = Checkpoint(write_config(tmp_path, (PUBLISHED | VARIANTS)[name])), read_list(name)
    checkpoint.verify_headers({tmp_path: header})
    check_size(checkpoint, header)


def test_minimax_m31_as_m3_with_nvfp4_experts_and_an_indexer_in_every_layer(tmp_path):
    header = read_list("minimax-m3-mxfp8")
    for name in [name for name in header if ".layers.3.self_attn.index_" in name]:
        header |= {name.replace(".3.", f".{layer}."): header[name] for layer in range(3)}
    for name in [name for name in header if ".experts." in name and name.endswith(".weight")]:
        (_, (outputs, inputs)), _ = header.pop(name), header.pop(f"{name}_scale_inv")
        header[f"{name}_packed"] = "U8", (outputs, inputs // 2)
        header[f"{name}_scale"] = "F8_E4M3", (outputs, inputs // 16)
        header[f"{name}_global_scale"] = header[name.replace(".weight", ".input_global_scale")] = "F32", ()
    assert bytes_of(header.values()) == 250_103_411_200  # its index's total, as a third party reports it

    every_layer = {"sparse_attention_freq": [1] * 60, "sparse_disable_index_value": [1] * 60}
    config = changed(VARIANTS["minimax-m3-mxfp8"], every_layer)
    experts = {"moe_quant_algo": "NVFP4", "moe_quant_format": "nvfp4-pack-quantized"}
    config["quantization_config"] = config["quantization_config"] | experts
    checkpoint = Checkpoint(write_config(tmp_path, config))
    checkpoint.verify_headers({tmp_path: header})
    check_size(checkpoint, header)
