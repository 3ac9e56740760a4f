"""Weight formats: the tensors in which a library stores a quantized matrix, and how they become a `Quantized`.

A format states its `tensors` and how to `unpack` them. Sharding is common to all, and so is all that follows.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from crossfeed.core.errors import SetupError
from crossfeed.models.quantization.quantized import Encoding, Quantized, pack_nibbles, unpack_nibbles
from crossfeed.models.quantization.storage import SCALE, Kind, Shape
from crossfeed.models.split import Size, Split, in_blocks, total
from crossfeed.models.weight_copy import copy_shard, to_device

WHOLE = 0  # as a side of a block: all rows, or all columns
PER_TENSOR, PER_CHANNEL = (WHOLE, WHOLE), (1, WHOLE)
W8A8_BLOCK, MX_BLOCK, NVFP4_BLOCK = (128, 128), (1, 32), (1, 16)
VALUE_NAMES = ("weight", "weight_packed", "qweight")

_E8M0 = (torch.uint8, torch.float8_e8m0fnu)
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where in its word each of eight neighbouring outputs is

TensorSpecs = dict[str, tuple[Shape, Kind]]  # by the name that follows the matrix's


class Unpacked(NamedTuple):
    """A whole matrix in the layout of `Quantized`, except that its scales have any shape and type."""

    values: Tensor
    scales: Tensor
    zero_points: Tensor | None = None
    global_scale: Tensor | None = None


@dataclass(frozen=True)
class WeightFormat:
    """Values, [out, in] or two to a byte, with a scale for each block: FP8, INT8 and MXFP4."""

    encoding: Encoding
    block: tuple[int, int]
    scale_kind: Kind = Kind.FLOAT_SCALE
    values_name: str = "weight"
    scales_name: str = "weight_scale"
    has_zero_points: bool = False

    def tensors(self, outputs: int, inputs: int) -> TensorSpecs:
        kind = {Encoding.FP8: Kind.FP8, Encoding.INT8: Kind.INT8}.get(self.encoding, Kind.NIBBLE_PAIRS)
        return {
            self.values_name: ((outputs, inputs // self.encoding.per_byte), kind),
            self.scales_name: (self._blocks(outputs, inputs), self.scale_kind),
        }

    def unpack(self, stored: Mapping[str, Tensor], device: torch.device) -> Unpacked:
        """Returns views where it can, so that only a rank's shard is read. Other work is done on `device`."""
        values = stored[self.values_name]
        return Unpacked(values.view(self.encoding.dtype), stored[self.scales_name])

    def load(
        self,
        stored: Mapping[str, Tensor],
        outputs: Size,
        inputs: Size,
        dtype: torch.dtype,
        device: torch.device,
    ) -> Quantized:
        """Copies this rank's shard of the `tensors`. `dtype` is the model's."""
        whole = total(outputs), total(inputs)
        # A tensor's one scale is repeated over the blocks that the W8A8 kernels take.
        block = W8A8_BLOCK if self.block == PER_TENSOR else (self.block[0], self.block[1] or whole[1])
        (row_blocks, height), (column_blocks, width) = (
            in_blocks(outputs, block[0]),
            in_blocks(inputs, block[1]),
        )
        scale_dtype = self._scale_dtype(stored[self.scales_name].dtype, dtype)
        if device.type == "meta":  # where views are slow, and `copy_shard` reads nothing
            values = scales = zero_points = global_scale = stored[self.values_name]
        else:
            values, scales, zeros, factor = self.unpack(stored, device)
            scales = scales.view(torch.uint8) if scales.dtype in _E8M0 else scales
            scales = scales.reshape(self._blocks(*whole)).expand(total(row_blocks), total(column_blocks))
            zero_points = scales if zeros is None else zeros
            global_scale = scales if factor is None else factor.reshape(1, 1).expand(whole[0], 1)

        blocks = row_blocks, column_blocks
        return Quantized(
            copy_shard(values, (outputs, self._in_bytes(inputs)), self.encoding.dtype, device),
            copy_shard(scales, blocks, scale_dtype, device),
            (height, width),
            self.encoding,
            copy_shard(zero_points, blocks, torch.uint8, device) if self.has_zero_points else None,
            copy_shard(global_scale, (outputs, 1), torch.float32, device)
            if isinstance(self, Nvfp4)
            else None,
        )

    def _blocks(self, outputs: int, inputs: int) -> tuple[int, int]:
        return -(-outputs // (self.block[0] or outputs)), -(-inputs // (self.block[1] or inputs))

    def _scale_dtype(self, stored: torch.dtype, model: torch.dtype) -> torch.dtype:
        if self.encoding is Encoding.INT4:
            return model
        return torch.uint8 if stored in _E8M0 else stored if self.scale_kind is Kind.FP8 else torch.float32

    def _in_bytes(self, inputs: Size) -> Size:
        if self.encoding.per_byte == 1:
            return inputs
        size, per_byte = in_blocks(inputs, 2)
        if isinstance(inputs, Split) and per_byte == 1:
            raise SetupError(
                f"tensor_parallel: {inputs.total} channels of 4-bit weights would be split inside a byte"
            )
        return size


@dataclass(frozen=True)
class Nvfp4(WeightFormat):
    """FP4 with an E4M3 scale for each 16 values, and a float32 global scale."""

    encoding: Encoding = Encoding.FP4
    block: tuple[int, int] = NVFP4_BLOCK
    scale_kind: Kind = Kind.FP8
    global_scale_name: str = "weight_scale_2"
    global_scale_divides: bool = False

    def tensors(self, outputs: int, inputs: int) -> TensorSpecs:
        return super().tensors(outputs, inputs) | {self.global_scale_name: ((), Kind.FLOAT_SCALE)}

    def unpack(self, stored: Mapping[str, Tensor], device: torch.device) -> Unpacked:
        scale = stored[self.global_scale_name].float()
        unpacked = super().unpack(stored, device)
        return unpacked._replace(global_scale=1 / scale if self.global_scale_divides else scale)


class SignedInt4(WeightFormat):
    """W4AFP8's experts: INT4 in two's complement."""

    def unpack(self, stored: Mapping[str, Tensor], device: torch.device) -> Unpacked:
        unpacked = super().unpack(stored, device)
        return unpacked._replace(values=to_device(unpacked.values, device) ^ 0x88)


class PackedInt4(WeightFormat):
    """compressed-tensors' `pack-quantized`. A word has eight inputs' values, or eight outputs' zero points."""

    def tensors(self, outputs: int, inputs: int) -> TensorSpecs:
        blocks = self._blocks(outputs, inputs)
        tensors: TensorSpecs = {
            self.values_name: ((outputs, -(-inputs // 8)), Kind.NIBBLE_WORDS),
            self.scales_name: (blocks, self.scale_kind),
        }
        if self.has_zero_points:
            tensors["weight_zero_point"] = (-(-outputs // 8), blocks[1]), Kind.NIBBLE_WORDS
        return tensors

    def unpack(self, stored: Mapping[str, Tensor], device: torch.device) -> Unpacked:
        unpacked = super().unpack(stored, device)
        if not self.has_zero_points:
            return unpacked
        zero_points = _nibbles_of(to_device(stored["weight_zero_point"], device).T).T
        return unpacked._replace(zero_points=zero_points[: len(unpacked.values)])


class AwqInt4(WeightFormat):
    """AutoAWQ's GEMM layout: [in, out], with eight outputs interleaved in a word."""

    def tensors(self, outputs: int, inputs: int) -> TensorSpecs:
        _, groups = self._blocks(outputs, inputs)
        return {
            self.values_name: ((inputs, outputs // 8), Kind.NIBBLE_WORDS),
            self.scales_name: ((groups, outputs), self.scale_kind),
            "qzeros": ((groups, outputs // 8), Kind.NIBBLE_WORDS),
        }

    def unpack(self, stored: Mapping[str, Tensor], device: torch.device) -> Unpacked:
        def by_output(words: Tensor) -> Tensor:
            return (
                _nibbles_of(to_device(words, device)).view(len(words), -1, 8)[..., _AWQ_NIBBLES].flatten(1).T
            )

        values = pack_nibbles(by_output(stored[self.values_name]))
        return Unpacked(values, stored[self.scales_name].T, by_output(stored["qzeros"]))


@dataclass(frozen=True)
class GptqInt4(WeightFormat):
    """GPTQ's layout: [in, out]. A word has eight inputs' values, or eight outputs' zero points."""

    zero_point_offset: int = 1  # version 1 stores each zero point less one

    def tensors(self, outputs: int, inputs: int) -> TensorSpecs:
        _, groups = self._blocks(outputs, inputs)
        return {
            self.values_name: ((inputs // 8, outputs), Kind.NIBBLE_WORDS),
            self.scales_name: ((groups, outputs), self.scale_kind),
            "qzeros": ((groups, outputs // 8), Kind.NIBBLE_WORDS),
            "g_idx": ((inputs,), Kind.INDEX),
        }

    def unpack(self, stored: Mapping[str, Tensor], device: torch.device) -> Unpacked:
        groups = stored["g_idx"]
        if (
            groups != torch.arange(len(groups), device=groups.device) // (self.block[1] or len(groups))
        ).any():
            raise SetupError("a GPTQ g_idx is in activation order, which is not supported; use --engine vllm")
        values = to_device(stored[self.values_name], device).T.contiguous().view(torch.uint8)
        zero_points = (_nibbles_of(to_device(stored["qzeros"], device)) + self.zero_point_offset) & 15
        return Unpacked(values, stored[self.scales_name].T, zero_points.T)


def _nibbles_of(words: Tensor) -> Tensor:
    """[rows, words] -> [rows, 8 * words], from each word's lowest bits."""
    return unpack_nibbles(words.flatten().view(torch.uint8).view(len(words), -1))


def either_scale_name(encoding: Encoding, block: tuple[int, int], kind: Kind) -> tuple[WeightFormat, ...]:
    """Libraries that convert a checkpoint may keep its name for the scales, or give theirs."""
    return tuple(WeightFormat(encoding, block, kind, scales_name=name) for name in (SCALE, "weight_scale"))


MXFP8 = either_scale_name(Encoding.FP8, MX_BLOCK, Kind.MX_SCALE)
MXFP4 = either_scale_name(Encoding.FP4, MX_BLOCK, Kind.MX_SCALE)
MODELOPT_NVFP4 = Nvfp4()
PACKED_NVFP4 = Nvfp4(
    values_name="weight_packed", global_scale_name="weight_global_scale", global_scale_divides=True
)
