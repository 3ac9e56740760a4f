"""Seeded requests that use every sampler, and a guard against torch operations that are not batch-invariant."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.tiny import random_prompt

# In pages of 128 tokens, the first two each need one more to end, and the last has the second's first page.
_SHARED = random_prompt(128, 1)
PROMPTS = [
    random_prompt(126, 2),
    _SHARED + random_prompt(127, 3),
    random_prompt(3, 4),
    _SHARED + random_prompt(9, 5),
]
OUTPUT_TOKENS = 12
OPTIONS = [
    {"seed": 0, "temperature": 0, "logprobs": 2},
    {"seed": 1, "temperature": 1, "logprobs": 5, "top_p": 0.9, "min_p": 0.01},
    {"seed": 2, "temperature": 0.7, "logprobs": 20, "top_k": 30, "repetition_penalty": 1.3},
    {"seed": 3, "temperature": 1.5, "logprobs": 0, "frequency_penalty": 0.3, "logit_bias": {7: 1.1}},
]

# Each result is a copy, a choice, or one correctly rounded operation. A CPU's `cumsum` runs along the row.
_EXACT = """
    _local_scalar_dense _to_copy _unsafe_view abs add amax cat clamp clone constant_pad_nd copy cumsum detach div
    embedding empty empty_like eq fill full full_like gather ge gt index index_put index_select isfinite item le lt
    masked_fill max mul neg new_empty new_full new_ones new_zeros pad reciprocal relu repeat repeat_interleave roll
    rsub scalar_tensor scatter sort stack sub to where zero zeros zeros_like
"""


class OnlyExactOps(TorchDispatchMode):
    """Notes the other floating-point operations. Whether they show in an output depends on the CPU and on luck."""

    def __init__(self):
        super().__init__()
        self.others, self._exact = set(), set(_EXACT.split())

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__.rstrip("_")
        is_exact = func.is_view or (name in self._exact and (kwargs or {}).get("alpha", 1) == 1)
        if name == "index_add":
            is_exact = len(args[2].unique()) == len(args[2])
        if not is_exact and any(torch.is_tensor(x) and x.is_floating_point() for x in tree_leaves(args)):
            self.others.add(name)
        return result
