"""How a checkpoint stores a tensor."""

from collections.abc import Mapping
from enum import Enum
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple, Protocol

import torch
from pydantic import AliasChoices, BaseModel, Field, PositiveInt
from torch import Tensor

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


class TensorSource(Protocol):
    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]] | None:
        """Of every stored tensor. None if only the config is at hand."""

    def read(self, name: str, shape: tuple[int, ...], kind: Kind, rows: range | None) -> Tensor:
        """The tensor as stored, or just `rows` of its first dimension."""


class Format(NamedTuple):
    values: Kind
    scales: Kind
    block: tuple[int, int]


class QuantizationConfig(BaseModel, frozen=True):
    quant_method: Literal["fp8", "mxfp8"]
    fmt: Literal["e4m3"] = "e4m3"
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
        """Of the FP8 matrices."""
        return self.weight_block_size or (_MX_BLOCK if self.quant_method == "mxfp8" else (128, 128))

    def format_of(self, layer: str, source: TensorSource, routed_expert: bool) -> Format | None:
        """A matrix is quantised if it has a scale. Without the weights, the config has to say."""
        if self._ignores(layer) if source.shapes is None else f"{layer}.{SCALE}" not in source.shapes:
            return None
        if routed_expert and self.expert_dtype == "fp4":
            return Format(Kind.FP4_PAIRS, Kind.MX_SCALE, _MX_BLOCK)
        return Format(
            Kind.FP8, Kind.MX_SCALE if self.quant_method == "mxfp8" else Kind.BLOCK_SCALE, self.block
        )

    def _ignores(self, layer: str) -> bool:
        dotted = f".{layer}."
        return any(
            f".{name}." in dotted or ("*" in name and fnmatchcase(layer, name))
            for name in self.ignored_layers or ()
        )
