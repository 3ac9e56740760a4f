"""The full-size models, built from their configs alone on the meta device."""

import math

import pytest
import torch

from crossfeed.core.kv_cache.state_layout import StateLayout
from crossfeed.core.layout import Layout
from crossfeed.models.checkpoint import Checkpoint
from tests.support.oracle import auto_class
from tests.support.published import PUBLISHED
from tests.support.tiny import write_config

# Billions of parameters, as the makers round them, and bytes of bfloat16 cache for each token.
SIZES = {
    "granite-1b": (1.3, 49_152),
    "deepseek-v2": (236, 69_120),
    "deepseek-v2-lite": (15.7, 31_104),
    "deepseek-v3": (671, 70_272),
    "deepseek-v3.2": (671, 85_888),
    "deepseek-v4-flash": (284, 6_880),
    "deepseek-v4-pro": (1600, 9_848),
    "sarvam-105b": (105, 36_864),
    "sarvam-30b": (32, 19_456),
    "minimax-m3": (427, 137_472),
}


def unquantised(name, folder):
    return write_config(folder, PUBLISHED[name] | {"quantization_config": None})


def parameters_in_transformers(folder):
    """Of the language model, with the gates' biases and tables, and a tied matrix once."""
    from transformers import AutoConfig

    with torch.device("meta"):
        model = auto_class(folder).from_config(AutoConfig.from_pretrained(folder))
    tensors = model.state_dict(keep_vars=True)
    language = {tensors[name] for name in tensors if "vision" not in name and "projector" not in name}
    return sum(tensor.numel() for tensor in language)


def layout_of(folder, page_size=128):
    return StateLayout(Checkpoint(folder).outline("bfloat16", Layout(8)).states, page_size)


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_parameter_count(tmp_path, name):
    folder = unquantised(name, tmp_path)
    count = sum(map(math.prod, Checkpoint(folder).tensor_shapes().values()))
    assert count == parameters_in_transformers(folder)
    assert count / 1e9 == pytest.approx(SIZES[name][0], rel=0.03)


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_cache_bytes_for_each_token(tmp_path, name):
    assert layout_of(write_config(tmp_path, PUBLISHED[name])).page_bytes == 128 * SIZES[name][1]


@pytest.mark.parametrize(
    ("name", "bytes_per_parameter"),
    [("deepseek-v2", 2), ("deepseek-v3", 1), ("deepseek-v4-flash", 0.5 + 1 / 32)],
)
def test_weights_take_the_room_of_their_published_format(tmp_path, name, bytes_per_parameter):
    """Nearly all are experts. What is kept in a wider format adds a few percent."""
    model = Checkpoint(write_config(tmp_path, PUBLISHED[name])).outline("bfloat16", Layout(1))
    assert 0.99 < model.weight_bytes / (SIZES[name][0] * 1e9 * bytes_per_parameter) < 1.05


def test_v4s_windows_and_tails_do_not_grow_with_the_context(tmp_path):
    def ring_bytes(context, page_size):
        config = PUBLISHED["deepseek-v4-flash"] | {"max_position_embeddings": context}
        return layout_of(write_config(tmp_path, config), page_size).ring_bytes

    assert ring_bytes(2**10, page_size=128) == ring_bytes(2**20, page_size=128) == ring_bytes(2**20, 512)
    windows, compressor_tails = 43 * 128 * 512 * 2, 11.7 * 2**20
    assert windows < ring_bytes(2**20, page_size=128) < 1.25 * (windows + compressor_tails)
