import pytest
import torch

from crossfeed.models.kernels.act_quant import from_fp8, to_fp8

FP8 = torch.float8_e4m3fn


@pytest.mark.parametrize(("tokens", "width"), [(0, 128), (3, 384), (2, 2200)])
@pytest.mark.parametrize("pow2_scales", [False, True])
def test_quantize_and_dequantize(harness, tokens, width, pow2_scales):
    hidden = harness.random(tokens, width, scale=50)
    hidden[:1, :128] = 0
    values, scales = harness.triton(to_fp8)(hidden, FP8, pow2_scales)
    expected_values, expected_scales = to_fp8.__wrapped__(hidden, FP8, pow2_scales)
    torch.testing.assert_close(scales, expected_scales, atol=0, rtol=1e-6)
    assert (values.float() != expected_values.float()).sum() <= values.numel() * 0.01
    expected = from_fp8.__wrapped__(expected_values, scales, torch.float32)
    harness.assert_close(harness.triton(from_fp8)(expected_values, scales, harness.dtype), expected)


def test_rows_by_expert_with_scales_by_column(harness):
    values, scales = to_fp8.__wrapped__(harness.random(3 * 70, 256), FP8)
    values, scales = values.view(3, 70, 256), scales.view(3, 70, 2).mT.contiguous().mT
    counts = torch.tensor([67, 0, 2], dtype=torch.int32, device=harness.device)
    used = torch.arange(70, device=harness.device) < counts[:, None]
    rows = harness.triton(from_fp8)(values, scales, harness.dtype, counts)
    harness.assert_close(rows[used], from_fp8.__wrapped__(values, scales, torch.float32)[used])
