"""Matrix products with weights."""

import torch.nn.functional as F
from torch import Tensor


def prepare_matrix(weight: Tensor) -> Tensor:
    """Takes [out, in] as stored. Returns it in the form that `linear` reads fastest."""
    return weight


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """[tokens, in] -> [tokens, out]"""
    return F.linear(x, weight)
