"""Quantized weights stay small, and mean what their format says."""

import re

import pytest
import torch

from crossfeed.core.errors import SetupError
from crossfeed.core.layout import Layout
from crossfeed.models.checkpoint import Checkpoint
from crossfeed.models.kernels.dequantize import dequantize
from crossfeed.models.quantization.quantized import Encoding, Quantized
from tests.support.cases import clear_case
from tests.support.one_process import OneProcess
from tests.support.oracle import Oracle
from tests.support.quantised import FORMATS, write_quantised
from tests.support.tiny import CONFIGS, random_prompt, read_checkpoint, write_config, write_tensors


def as_bytes(*rows):
    return torch.tensor(rows, dtype=torch.uint8)


def numbers(values, scales, block):
    encoding = Encoding.FP4 if values.dtype == torch.uint8 else Encoding.FP8
    return dequantize(Quantized(values, scales, block, encoding), torch.float32).tolist()


def test_e4m3_bytes():
    """A sign, four exponent bits biased by 7, and three of mantissa. There is no infinity."""
    values = as_bytes([0x00, 0x38, 0xB8, 0x3C, 0x45, 0x7E, 0x08, 0x01]).view(torch.float8_e4m3fn)
    expected = [0, 1, -1, 1.5, 3.25, 448, 2**-6, 2**-9]
    assert numbers(values, torch.tensor([[3.0]]), (128, 128)) == [[3 * value for value in expected]]


def test_each_block_has_its_own_scale_and_edge_blocks_are_partial():
    ones = torch.full((130, 257), 0x38, dtype=torch.uint8).view(torch.float8_e4m3fn)
    weight = numbers(ones, torch.tensor([[1.0, 2, 3], [4, 5, 6]]), (128, 128))
    assert weight == [[1] * 128 + [2] * 128 + [3]] * 128 + [[4] * 128 + [5] * 128 + [6]] * 2


def test_an_e8m0_byte_is_a_power_of_two_biased_by_127():
    ones = torch.full((2, 96), 0x38, dtype=torch.uint8).view(torch.float8_e4m3fn)
    weight = numbers(ones, as_bytes([127, 128, 120], [1, 254, 0]), (1, 32))
    assert weight == [
        [2.0**power for power in row for _ in range(32)] for row in ([0, 1, -7], [-126, 127, -127])
    ]


def test_the_low_nibble_of_an_fp4_byte_is_the_even_column():
    every_code = [0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE]
    magnitudes = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    weight = numbers(as_bytes(every_code * 2 + [0x2F] * 16), as_bytes([127, 129]), (1, 32))
    assert weight == [(magnitudes + [-value for value in magnitudes]) * 2 + [-24, 4] * 16]


@pytest.fixture(scope="module", params=FORMATS)
def form(request):
    return FORMATS[request.param]


@pytest.fixture(scope="module")
def checkpoints(form, tiny, tmp_path_factory):
    return write_quantised(form, tiny(form.family), tmp_path_factory.mktemp("checkpoints"))


@pytest.fixture(scope="module")
def case(checkpoints):
    return clear_case(Oracle(checkpoints.plain), length=126, new_tokens=5)


def test_a_format_gives_transformers_output_on_its_dequantized_weights(checkpoints, case):
    OneProcess(checkpoints.quantised, max_step_tokens=70).check(case)


@pytest.mark.parametrize("layout", [Layout(2, tp_size=2), Layout(pp_size=2)], ids=str)
def test_a_format_gives_the_same_output_under_tp_and_pp(ranks, checkpoints, case, layout):
    """Most of the shards' edges fall inside a block."""
    ranks.check(checkpoints.quantised, layout, *[case] * layout.dp_size)


def test_weights_stay_as_small_as_they_are_stored(checkpoints):
    engine, (_, stored) = OneProcess(checkpoints.quantised), read_checkpoint(checkpoints.quantised)
    engine.generate((random_prompt(5), 2))

    held = tensors_held_by(engine.model.network, seen=set())
    quantized = {name: t for name, t in stored.items() if t.itemsize == 1 and "scale" not in name}
    absorbed = sum(t.nbytes for name, t in quantized.items() if "kv_b_proj" in name)  # are held in float32
    stored_values = sum(t.nbytes for t in quantized.values()) - absorbed
    assert sum(tensor.nbytes for tensor in held if tensor.itemsize == 1) >= stored_values > 0
    assert (
        sum(tensor.nbytes for tensor in held)
        <= engine.model.weight_bytes
        <= sum(t.nbytes for t in stored.values()) + 3 * absorbed
    )
    outline = Checkpoint(checkpoints.quantised).outline("float32", Layout(1))
    assert outline.weight_bytes == pytest.approx(engine.model.weight_bytes, rel=0.001)


def tensors_held_by(thing, seen):
    if id(thing) in seen or isinstance(thing, type):
        return []
    seen.add(id(thing))
    if isinstance(thing, torch.Tensor):
        return [thing]
    parts = thing if isinstance(thing, tuple | list) else getattr(thing, "__dict__", {}).values()
    return [tensor for part in parts for tensor in tensors_held_by(part, seen)]


@pytest.mark.parametrize(
    ("stated", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method = 'bitsandbytes'"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt = 'e5m2'"),
        ({"quant_method": "fp8", "expert_dtype": "int4"}, "expert_dtype = 'int4'"),
        ({"quant_method": "mxfp8", "moe_quant_algo": "INT4"}, "moe_quant_algo = 'INT4'"),
    ],
)
@pytest.mark.parametrize("family", ["deepseek_v4", "minimax_m3"])
def test_another_quantization_is_refused_by_name(tmp_path, family, stated, cause):
    with pytest.raises(SetupError, match=f"{cause} is not supported"):
        Checkpoint(write_config(tmp_path, CONFIGS[family] | {"quantization_config": stated}))


def test_a_missing_or_misshapen_scale_is_refused_by_name(form, checkpoints, tmp_path):
    config, stored = read_checkpoint(checkpoints.quantised)
    scale = next(name for name in stored if re.search(rf"(attn|attention)\..*\.{form.scale_name}$", name))
    matrix = scale.removesuffix(form.scale_name)

    without = {name: stored[name] for name in stored if name != scale}
    with pytest.raises(SetupError, match=matrix):
        Checkpoint(write_tensors(tmp_path / "missing", config, without)).verify()

    taller = torch.cat([stored[scale].view(torch.uint8)] * 2).view(form.scale_dtype)
    with pytest.raises(SetupError, match=f"{scale} has shape"):
        Checkpoint(write_tensors(tmp_path / "misshapen", config, stored | {scale: taller})).verify()
