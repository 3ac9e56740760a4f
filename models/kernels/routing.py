"""Choosing each token's experts."""

import torch
import torch.nn.functional as F
from torch import Tensor

from crossfeed.models.kernels.twin import triton_on_gpu


@triton_on_gpu
def route(hidden: Tensor, router: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    """Picks the top logits and takes the softmax of those alone.

    hidden: [tokens, hidden]; router: [experts, hidden]
    Returns int32 expert ids and float32 weights, each [tokens, top_k].
    """
    logits, expert_ids = F.linear(hidden.float(), router.float()).topk(top_k)
    return expert_ids.to(torch.int32), logits.softmax(-1)
