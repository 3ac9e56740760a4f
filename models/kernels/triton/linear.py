"""Products with weights. cuBLAS is the faster, except for a few tokens and a small matrix."""

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.kernels.triton.product import multiply_rows
from crossfeed.models.kernels.triton.tiles import Tile, ceil_div

_TILE = Tile(16, 16, 256, warps=2, stages=5)
_SMALL_MATRIX = 2**22  # values


def linear(x: Tensor, weight: Tensor) -> Tensor:
    tokens, (outputs, width) = x.shape[0], weight.shape
    if tokens > _TILE.rows or outputs * width > _SMALL_MATRIX or x.itemsize == 4:
        return F.linear(x, weight)
    output = x.new_empty(tokens, outputs)
    _few_tokens[(ceil_div(outputs, _TILE.columns),)](
        x.contiguous(),
        weight,
        output,
        tokens,
        IN=width,
        OUT=outputs,
        ROWS=_TILE.rows,
        COLUMNS=_TILE.columns,
        DEPTH=_TILE.depth,
        num_warps=_TILE.warps,
        num_stages=_TILE.stages,
    )
    return output


@triton.jit(do_not_specialize=["tokens"])
def _few_tokens(
    x: tl.tensor,
    weight: tl.tensor,
    output: tl.tensor,
    tokens: tl.tensor,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    rows = tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    sums = multiply_rows(x + rows * IN, rows < tokens, weight + columns * IN, columns < OUT, IN, DEPTH)
    tl.store(output + rows * OUT + columns, sums, (rows < tokens) & (columns < OUT))
