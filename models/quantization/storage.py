"""The tensors of a checkpoint, as a layer asks for them."""

from collections.abc import Mapping
from enum import Enum
from typing import Protocol

import torch
from torch import Tensor

SCALE = "weight_scale_inv"  # despite the name, it multiplies

Shape = tuple[int, ...]


class Kind(Enum):
    """The types that a tensor of each kind may be stored in. The first is the usual one."""

    FLOAT = (torch.bfloat16, torch.float32, torch.float16, torch.float64)
    INDEX = (torch.int64, torch.int32)
    FP8 = (torch.float8_e4m3fn,)
    INT8 = (torch.int8,)
    NIBBLE_PAIRS = (torch.int8, torch.uint8)
    NIBBLE_WORDS = (torch.int32,)
    FLOAT_SCALE = (torch.float32, torch.bfloat16, torch.float16)
    BLOCK_SCALE = (torch.float32, torch.float8_e8m0fnu, torch.uint8, torch.bfloat16, torch.float16)
    MX_SCALE = (torch.uint8, torch.float8_e8m0fnu, torch.float32)


class TensorSource(Protocol):
    @property
    def shapes(self) -> Mapping[str, Shape] | None:
        """The shape of every stored tensor. None if only the config is at hand."""

    def read(self, name: str, shape: Shape, kind: Kind, rows: range | None) -> Tensor:
        """The tensor as stored, or just `rows` of its first dimension."""
