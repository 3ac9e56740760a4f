"""Attention's inner loop: the online softmax of FlashAttention, one block of keys at a time."""

import math

import triton
import triton.language as tl

from crossfeed.models.kernels.triton.paged_cache import kv_width, load_kv

LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def init_softmax(BLOCK_M: tl.constexpr, HEAD_SIZE: tl.constexpr) -> tl.tuple:
    """The empty state: each row's maximum score m_i, and relative to it, the softmax sum l_i and accumulator."""
    m_i = tl.full((BLOCK_M,), -1e38, tl.float32)  # finite, since a block may have no visible key
    return m_i, tl.zeros((BLOCK_M,), tl.float32), tl.zeros((BLOCK_M, HEAD_SIZE), tl.float32)


@triton.constexpr_function
def qk_dtype(dtype: tl.dtype, cache_type: tl.pointer_type) -> tl.dtype:
    """The dtype of the QK GEMM, given the queries'. One instruction widens two FP8 values, but only to float16."""
    return tl.float16 if cache_type.element_ty == tl.uint8 and dtype == tl.bfloat16 else dtype


@triton.jit
def cast_q(queries: tl.tensor, cache: tl.tensor) -> tl.tensor:
    if qk_dtype(queries.dtype, cache.dtype) != queries.dtype:
        queries = queries.to(tl.float32).to(tl.float16)
    return queries


@triton.jit
def update_softmax(state: tl.tuple, scores: tl.tensor, values: tl.tensor, scale: tl.tensor) -> tl.tuple:
    """Adds a block of keys. scores: [rows, keys], -inf where masked; values: [keys, head size]. Uses exp2."""
    m_i, l_i, acc = state
    m_new = tl.maximum(m_i, tl.max(scores, 1) * scale)
    p = tl.exp2(scores * scale - m_new[:, None])
    alpha = tl.exp2(m_i - m_new)
    l_i = l_i * alpha + tl.sum(p, 1)
    acc = tl.dot(p.to(values.dtype), values, acc * alpha[:, None], input_precision="ieee")
    return m_new, l_i, acc


@triton.jit
def mask_scores(scores: tl.tensor, kv_mask: tl.tensor, opaque_true: tl.tensor) -> tl.tensor:
    """Sets masked keys' scores to -inf. `opaque_true` is true, but the compiler must not know.

    If Triton sees one dot feed another, it splits the first by rows only, and with 64 rows and 8 warps
    computes it twice. It does not see through a branch.
    """
    if opaque_true:
        scores = tl.where(kv_mask[None, :], scores, -float("inf"))
    return scores


@triton.jit
def store_partial(
    state: tl.tuple, output: tl.tensor, lse: tl.tensor, rows: tl.tensor, row_mask: tl.tensor
) -> None:
    """Writes `rows` of a contiguous `PartialAttention`."""
    m_i, l_i, acc = state
    WIDTH: tl.constexpr = acc.shape[1]
    divisor = tl.where(l_i == 0, 1.0, l_i)
    offs_d = rows.to(tl.int64)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    tl.store(output + offs_d, acc * (1 / divisor)[:, None], row_mask[:, None])
    tl.store(lse + rows, tl.where(l_i == 0, -float("inf"), (m_i + tl.log2(divisor)) / LOG2_E), row_mask)


@triton.jit
def attend_paged(
    state: tl.tuple,
    queries: tl.tensor,
    head_cache: tl.tensor,
    pages: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    last_visible: tl.tensor,  # or None
    scale: tl.tensor,
    PAGE_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tuple:
    """Adds the keys at positions `start` to `stop` of the sequence whose page table row is `pages`.

    queries: [rows, head size]
    last_visible: [rows, 1] or a scalar. None promises whole blocks of BLOCK_N that every row may see.
    """
    HEAD_SIZE: tl.constexpr = queries.shape[1]
    queries = cast_q(queries, head_cache)
    # Pages are looked up one block ahead, so that loading keys never waits for the table.
    next_pos = start + tl.arange(0, BLOCK_N)
    page = tl.load(pages + next_pos // PAGE_SIZE, next_pos < stop, 0)
    for n_start in range(start, stop, BLOCK_N):
        offs_n = tl.multiple_of(n_start, BLOCK_N) + tl.arange(0, BLOCK_N)
        offsets = page.to(tl.int64) * PAGE_STRIDE + offs_n % PAGE_SIZE * kv_width(head_cache.dtype, HEAD_SIZE)
        page = tl.load(pages + (offs_n + BLOCK_N) // PAGE_SIZE, offs_n + BLOCK_N < stop, 0)
        # What lies past a sequence's end may be NaN, which even a weight of 0 would spread.
        kv_mask = True if last_visible is None else offs_n[:, None] < stop
        keys, values = load_kv(head_cache + offsets[:, None], kv_mask, queries.dtype, HEAD_SIZE)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        if last_visible is not None:
            scores = tl.where(offs_n[None, :] <= last_visible, scores, -float("inf"))
        state = update_softmax(state, scores, values, scale)
    return state
