"""How a checkpoint stores a tensor: `quantization_config`, and the layout of values and scales that it implies."""

from collections.abc import Callable, Mapping
from enum import Enum
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple, Protocol

import torch
from pydantic import AliasChoices, BaseModel, Field, PositiveInt
from torch import Tensor

from crossfeed.models.quantization.quantized import Quantized
from crossfeed.models.split import Size, in_blocks, total

SCALE = "weight_scale_inv"  # despite the name, it multiplies
_MX_BLOCK = (1, 32)


class Kind(Enum):
    """The types that a tensor of each kind may be stored in. The first is the usual one."""

    FLOAT = (torch.bfloat16, torch.float32, torch.float16, torch.float64)
    INDEX = (torch.int64, torch.int32)
    FP8 = (torch.float8_e4m3fn,)
    FP4_PAIRS = (torch.int8, torch.uint8)
    BLOCK_SCALE = (torch.float32, torch.float8_e8m0fnu, torch.uint8, torch.bfloat16)
    MX_SCALE = (torch.uint8, torch.float8_e8m0fnu, torch.float32)

    def is_raw_bytes(self, stored: torch.dtype) -> bool:
        """FP4 pairs and E8M0 scales are kept as uint8: a numeric cast would ruin them."""
        return self is not Kind.FLOAT and stored in (torch.int8, torch.uint8, torch.float8_e8m0fnu)


class TensorSource(Protocol):
    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]] | None:
        """The shape of every stored tensor. None if only the config is at hand."""

    def read(self, name: str, shape: tuple[int, ...], kind: Kind, rows: range | None) -> Tensor:
        """The tensor as stored, or just `rows` of its first dimension."""


ReadTensor = Callable[[str, tuple[Size, ...], Kind, torch.dtype], Tensor]


class QuantFormat(NamedTuple):
    values: Kind
    scales: Kind
    block: tuple[int, int]

    def load(self, name: str, outputs: Size, inputs: Size, read: ReadTensor) -> Quantized:
        """Reads this rank's shard of a matrix's values and scales."""
        # FP4 is for routed experts, whose matrices are not sharded.
        shape = (outputs, total(inputs) // 2 if self.values is Kind.FP4_PAIRS else inputs)
        row_blocks, height = in_blocks(outputs, self.block[0])
        column_blocks, width = in_blocks(inputs, self.block[1])
        return Quantized(
            read(f"{name}.weight", shape, self.values, torch.float8_e4m3fn),
            read(f"{name}.{SCALE}", (row_blocks, column_blocks), self.scales, torch.float32),
            (height, width),
        )


class QuantizationConfig(BaseModel, frozen=True):
    quant_method: Literal["fp8", "mxfp8"]
    fmt: Literal["e4m3", "float8_e4m3fn"] = "e4m3"
    scale_fmt: Literal["ue8m0", "float"] | None = None  # a weight's scales are read as their own type says
    activation_scheme: Literal["dynamic"] = "dynamic"
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None
    expert_dtype: Literal["fp4", "fp8"] | None = None
    moe_quant_algo: None = None  # names a second format, for the experts
    ignored_layers: list[str] | None = Field(
        None, validation_alias=AliasChoices("ignored_layers", "modules_to_not_convert")
    )

    @property
    def has_power_of_two_scales(self) -> bool:
        return self.quant_method == "mxfp8" or self.scale_fmt == "ue8m0"

    @property
    def block(self) -> tuple[int, int]:
        """The weight block size of the FP8 matrices."""
        return self.weight_block_size or (_MX_BLOCK if self.quant_method == "mxfp8" else (128, 128))

    def format_of(self, layer: str, source: TensorSource, routed_expert: bool) -> QuantFormat | None:
        """A matrix's format, or None if it has no scale. Without the weights, `ignored_layers` decides."""
        if self._ignores(layer) if source.shapes is None else f"{layer}.{SCALE}" not in source.shapes:
            return None
        if routed_expert and self.expert_dtype == "fp4":
            return QuantFormat(Kind.FP4_PAIRS, Kind.MX_SCALE, _MX_BLOCK)
        return QuantFormat(
            Kind.FP8, Kind.MX_SCALE if self.quant_method == "mxfp8" else Kind.BLOCK_SCALE, self.block
        )

    def _ignores(self, layer: str) -> bool:
        dotted = f".{layer}."
        return any(
            f".{name}." in dotted or ("*" in name and fnmatchcase(layer, name))
            for name in self.ignored_layers or ()
        )
