import platform

import pytest
import torch

from crossfeed.models.kernels import cpu_gemm
from crossfeed.models.kernels.cpu_gemm import PackedBf16Weights
from crossfeed.models.layers.linear import Linear


@pytest.fixture
def compiled_with(monkeypatch):
    def use(command):
        monkeypatch.setattr(cpu_gemm, "_COMPILE", command)
        cpu_gemm._library.cache_clear()

    yield use
    cpu_gemm._library.cache_clear()


@pytest.mark.parametrize("flags", [[], ["-mno-avx512f"]], ids=["native", "narrow vectors"])
def test_each_group_of_rows_uses_its_own_matrix(compiled_with, flags):
    compiled_with(cpu_gemm._COMPILE + flags * (platform.machine() == "x86_64"))
    counts = [1, 0, 2, 3, 4, 9]
    weights, x = torch.randn(7, 37, 96).bfloat16().float(), torch.randn(sum(counts), 96)

    output = PackedBf16Weights.pack_lossless(weights)(x, counts)

    expected = torch.cat(
        [rows.double() @ weights[index].double().T for index, rows in enumerate(x.split(counts))]
    )
    torch.testing.assert_close(output.double(), expected, atol=2e-5, rtol=0)


def test_weights_that_need_float32_are_not_narrowed():
    weights = torch.randn(2, 16, 32).bfloat16().float()
    weights[1, 5, 7] *= 1 + 2**-20
    assert PackedBf16Weights.pack_lossless(weights) is None


def test_without_a_compiler_there_is_a_warning_and_the_same_output(compiled_with, caplog):
    compiled_with(["no-such-compiler"])
    weight = torch.randn(20, 64).bfloat16().float()
    assert torch.equal(Linear(weight)(torch.eye(64)), weight.T)
    assert "could not be built" in caplog.text
