from dataclasses import replace
from unittest import mock

import pytest
import torch

from crossfeed.models.kernels.act_quant import QuantizedInput, to_fp8
from crossfeed.models.kernels.dequantize import dense
from crossfeed.models.kernels.fused_moe import batched_experts, fused_experts, stored_tensors
from crossfeed.models.kernels.mxfp4 import MAX_OFFSET, pack_for_w4a8, pack_mxfp4
from crossfeed.models.quantization.quantized import Encoding, Quantized
from tests.models.kernels.formats import random_quantized
from tests.models.kernels.harness import KernelHarness
from tests.models.kernels.test_fp8_gemm import CLAMPED, FP8, POW2, error, uneven
from tests.models.kernels.test_fused_moe import expert_inputs

CPU, GPU = KernelHarness("cpu", torch.float32), KernelHarness("cuda", torch.bfloat16)


def stack(harness, *shape):
    """A row's scales span all that can be folded."""
    torch.manual_seed(sum(shape))
    weight = random_quantized(harness, "mxfp4", *shape)
    lower = torch.randint_like(weight.scales, MAX_OFFSET - 1)
    return replace(weight, scales=weight.scales + 2 - lower, act_quant=POW2)


def packed_experts(experts, hidden, width):
    return pack_for_w4a8(stack(GPU, experts, 2 * width, hidden), stack(GPU, experts, hidden, width))


@pytest.mark.parametrize("harness", [CPU, pytest.param(GPU, marks=pytest.mark.gpu)], ids=["cpu", "gpu"])
def test_packing_is_exact_and_experts_can_be_moved(harness):
    stored = stack(harness, 9, 128, 384)
    packed = pack_mxfp4(stored)
    assert (
        sum(tensor.nbytes for tensor in stored_tensors(packed)) < stored.values.nbytes + stored.scales.nbytes
    )
    for tensor in stored_tensors(packed):
        tensor.view(torch.uint8)[1] = tensor.view(torch.uint8)[8]
    for slot, expert in ((0, 0), (1, 8)):
        assert torch.equal(dense(packed[slot], torch.float32), dense(stored[expert], torch.float32))


def test_tiny_groups_are_rounded_and_zero_groups_set_no_scale():
    values = torch.full((1, 64, 64), 0xF5, dtype=torch.uint8)  # 3 and -6
    values[..., 48:] = 0x80
    scales = torch.tensor([120, 107, 3, 200], dtype=torch.uint8).repeat(1, 64, 1)
    row = dense(
        pack_mxfp4(Quantized(values, scales, (1, 32), Encoding.FP4, act_quant=POW2))[0], torch.float32
    )[5].view(4, 32)
    # At a quarter of the smallest scale that folds, 0.75 lies halfway between two codes.
    assert row[:, :2].tolist() == [[3 * 2**-7, -6 * 2**-7], [0.5 * 2**-18, -1.5 * 2**-18], [0, 0], [0, 0]]


def test_other_devices_keep_w4a16():
    assert pack_for_w4a8(stack(CPU, 1, 1024, 512), stack(CPU, 1, 512, 512)) is None


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "experts"), [(1, 32), (1001, 7)])
def test_experts_at_full_size(tokens, experts):
    weights = packed_experts(experts, 4096, 2048)
    _, ids, topk_weights, _, _ = expert_inputs(GPU, tokens, experts, 6, 1, 1)
    arguments = uneven(GPU, tokens, 4096), ids, topk_weights, *weights, CLAMPED
    assert error(fused_experts(*arguments), fused_experts.__wrapped__(*arguments).float()) < 0.02


@pytest.mark.gpu
def test_every_tile_gives_the_same_bits_for_rows_batched_by_expert():
    """So a row's result does not depend on its batch. DeepEP's scales are column-major within each expert."""
    from crossfeed.models.kernels.triton.hopper import mxfp4_gemm

    counts, capacity = torch.tensor([3, 0, 131, 64, 150], dtype=torch.int32, device="cuda"), 150
    used = torch.arange(capacity, device="cuda") < counts[:, None]
    values, scales = to_fp8(uneven(GPU, 5 * capacity, 1536).masked_fill(~used.view(-1, 1), torch.nan), FP8)
    hidden = QuantizedInput(values, scales.view(5, capacity, -1).mT.contiguous().mT, len(values), GPU.dtype)
    arguments, results = (hidden, counts, *packed_experts(5, 1536, 512), CLAMPED, 300), []
    for tile in mxfp4_gemm.TILES.values():
        with mock.patch.object(mxfp4_gemm, "choose_tile", return_value=tile):
            results.append(batched_experts(*arguments)[used])
    # Rounding moves some of the intermediate activations a whole FP8 step, as in W8A8.
    assert error(results[0], batched_experts.__wrapped__(*arguments)[used].float()) < 0.04
    assert [torch.equal(result, results[0]) for result in results] == [True] * len(results)
