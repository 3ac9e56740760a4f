"""What differs on an AMD GPU, as far as a CPU can show it."""

from types import SimpleNamespace

import pytest
import torch

from crossfeed.core.errors import SetupError
from crossfeed.models import platform
from crossfeed.models.kernels.act_quant import from_fp8, to_fp8
from crossfeed.models.kernels.dequantize import dense
from crossfeed.models.kernels.triton.tiles import Tile
from crossfeed.models.platform import CPU, CUDA, built_for_gpu, fp8_dtype
from crossfeed.models.quantization.quantized import Encoding, Quantized, in_fp8_format

FNUZ = torch.float8_e4m3fnuz


@pytest.fixture
def rocm(monkeypatch):
    gpu = SimpleNamespace(gcnArchName="gfx942:sramecc+:xnack-")
    monkeypatch.setattr(torch.version, "hip", "6.4")
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    monkeypatch.setattr(platform, "architecture_of", platform.architecture_of.__wrapped__)
    return gpu


def test_the_platform(rocm):
    assert built_for_gpu()
    assert (CUDA.vendor, CUDA.architecture(), CUDA.nixl_module) == ("amd", "gfx942", "nixl_rocm")
    assert (CPU.vendor, CPU.nixl_module) == ("cpu", "nixl")
    with pytest.raises(SetupError, match="nixl_rocm"):
        CUDA.check_available()


def test_only_gfx942_has_its_own_fp8(rocm):
    assert fp8_dtype(CUDA.device) == FNUZ
    rocm.gcnArchName = "gfx950:sramecc+:xnack-"
    assert fp8_dtype(CUDA.device) == fp8_dtype(CPU.device) == torch.float8_e4m3fn


@pytest.mark.parametrize(
    "scale", [torch.tensor([[0.37]]), torch.tensor([[121]], dtype=torch.uint8)], ids=["float", "e8m0"]
)
def test_every_weight_keeps_its_value_in_e4m3fnuz(scale):
    every_number = [bits for bits in range(256) if bits & 0x7F != 0x7F]  # with minus zero, and not NaN
    values = torch.tensor([every_number], dtype=torch.uint8).view(torch.float8_e4m3fn)
    weight = Quantized(values, scale, (1, 256), Encoding.FP8)
    expected = dense(weight, torch.float32)
    converted = in_fp8_format(weight, FNUZ)
    assert converted.values.dtype == FNUZ
    assert torch.equal(dense(converted, torch.float32), expected)


def test_fp4_is_left_alone():
    weight = Quantized(torch.full((1, 16), 0x80, dtype=torch.uint8), torch.ones(1, 1), (1, 32), Encoding.FP4)
    assert in_fp8_format(weight, FNUZ) is weight


@pytest.mark.parametrize("fp8", [torch.float8_e4m3fn, FNUZ], ids=str)
def test_activations_use_the_whole_range_of_either_format(fp8):
    hidden = torch.randn(3, 300, generator=torch.Generator().manual_seed(0)) * torch.tensor(
        [[1e4], [1e-3], [0]]
    )
    values, scales = to_fp8(hidden, fp8)
    assert values[:2, :128].float().abs().amax(1).tolist() == [torch.finfo(fp8).max] * 2
    errors = from_fp8(values, scales, torch.float32) - hidden
    assert (errors.norm(dim=1) <= 0.04 * hidden.norm(dim=1)).all()


def test_kernels_use_no_software_pipelining(rocm):
    assert Tile(128, 256, 64, warps=8, stages=3).stages == 1
