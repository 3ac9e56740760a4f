"""The MoE backend over DeepGEMM. Experts with few rows stay with our kernel, which is as fast and fuses more."""

import importlib

import torch
from torch import Tensor

from crossfeed.models.kernels.act_quant import QUANT_GROUP, ExpertRows, QuantizedInput
from crossfeed.models.kernels.activation import GatedActivation
from crossfeed.models.kernels.triton import fp8_gemm
from crossfeed.models.kernels.triton.activation import swiglu_quantized
from crossfeed.models.kernels.triton.tiles import next_power_of_2
from crossfeed.models.quantization.quantized import Quantized

_MIN_ROWS_PER_EXPERT = 128  # measured on an H200
_deep_gemm = importlib.import_module("deep_gemm")


def row_alignment(w13: Quantized, expected: int) -> int:
    return int(_deep_gemm.get_mk_alignment_for_contiguous_layout()) if _is_faster(w13, expected) else 1


def fp8_expert_mlp(
    x: QuantizedInput, rows: ExpertRows, w13: Quantized, w2: Quantized, activation: GatedActivation
) -> Tensor:
    if not _is_faster(w13, rows.expected):
        return fp8_gemm.fp8_expert_mlp(x, rows, w13, w2, activation)
    assert w2.act_quant
    ends = None if rows.capacity else rows.counts.cumsum(0, dtype=torch.int32)
    gated = swiglu_quantized(_gemm(x, rows, ends, w13), activation, w2.act_quant, rows)
    return _gemm(gated, rows, ends, w2)


def _is_faster(w13: Quantized, expected: int) -> bool:
    experts, n, k = w13.values.shape
    return (
        next_power_of_2(expected) >= _MIN_ROWS_PER_EXPERT * experts
        and n % QUANT_GROUP == k % QUANT_GROUP == 0
    )


def _gemm(x: QuantizedInput, rows: ExpertRows, ends: Tensor | None, weight: Quantized) -> Tensor:
    (experts, n, k), expected = weight.values.shape, next_power_of_2(rows.expected)
    output, b = x.values.new_empty(len(x.values), n, dtype=x.dtype), (weight.values, weight.scales)
    if ends is None:
        batched = experts, rows.capacity
        scales = x.scales if x.scales.dim() == 3 else x.scales[: len(x)].view(*batched, -1)
        a, d = (x.values[: len(x)].view(*batched, k), scales), output[: len(x)].view(*batched, n)
        _deep_gemm.fp8_m_grouped_gemm_nt_masked(a, b, d, rows.counts, expected // experts)
    else:
        _deep_gemm.m_grouped_fp8_gemm_nt_contiguous(
            (x.values, x.scales),
            b,
            output,
            ends,
            use_psum_layout=True,
            expected_m_for_psum_layout=expected // experts,
        )
    return output[: len(x)]
