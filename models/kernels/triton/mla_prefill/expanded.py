"""Attention for chunks, with the latents expanded into each head's keys and values.

The chunks' contexts are laid end to end in one *line*, each padded to whole blocks. The line is taken a
*piece* at a time: its entries are gathered, expanded by cuBLAS, and attended to. Tokens whose context goes
on in the next piece leave their result so far in float32. Memory thus depends on no context's length.
"""

import functools
import math
from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor

from crossfeed.core.errors import SetupError
from crossfeed.models.batch import Batch
from crossfeed.models.kernels.triton.attention.online_softmax import add_keys
from crossfeed.models.kernels.triton.hopper import prefill as hopper
from crossfeed.models.kernels.triton.paged_cache import entry_offset
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.tiles import Tile, ceil_div

_BLOCK = 128  # a multiple of every tile's columns
_LONGEST_PIECE = 16384
_MAX_EXPANDED = 2**27  # values
_GATHERED_ROWS = 8
_WIDTHS = (16, 32, 64, 128)


def mla_prefill_attention(queries: Tensor, up: Tensor, cache: Tensor, batch: Batch, scale: float) -> Tensor:
    (heads, key_and_value, latent), (_, _, page_size, width) = up.shape, cache.shape
    rotary = width - latent
    plain = queries.shape[2] - rotary
    value = key_and_value - plain
    for name, size in {"qk_nope_head_dim": plain, "qk_rope_head_dim": rotary, "v_head_dim": value}.items():
        if size not in _WIDTHS:
            raise SetupError(f"latent attention on a GPU supports a {name} in {_WIDTHS}, not {size}")
    if queries.stride()[1:] != (plain + rotary, 1):
        queries = queries.contiguous()

    # These have their full size even for a short line, so that a warm-up meets the peak of memory.
    piece = max(_BLOCK, min(_LONGEST_PIECE, _MAX_EXPANDED // (heads * key_and_value)) // _BLOCK * _BLOCK)
    entries, expanded = queries.new_empty(piece, width), queries.new_empty(piece, heads * key_and_value)
    output = queries.new_empty(len(queries) - batch.decodes, heads, value)
    means = torch.empty_like(output, dtype=torch.float32)
    log_totals = means.new_empty(len(output), heads)

    tile, together = _tile(plain + rotary, queries.itemsize), math.gcd(heads, 16)
    ends = list(accumulate(ceil_div(batch.context(chunk), _BLOCK) * _BLOCK for chunk in batch.chunks))
    starts = [0, *ends[:-1]]
    for start in range(0, ends[-1], piece):
        stop = min(start + piece, ends[-1])
        inside = [n for n in range(len(ends)) if starts[n] < stop and ends[n] > start]
        place = (batch.chunk_table, inside[0], starts[inside[0]] - start, stop - start)
        longest_share = max(min(ends[n], stop) - max(starts[n], start) for n in inside)
        _gather[longest_share // _GATHERED_ROWS, len(inside)](
            cache,
            entries,
            *place,
            batch.page_table,
            batch.page_table.stride(0),
            PAGE_STRIDE=cache.stride(0),
            PAGE_SIZE=page_size,
            WIDTH=width,
            BLOCK=_BLOCK,
            STRIDE=batch.stride,
            ROWS=_GATHERED_ROWS,
        )
        torch.mm(entries[: stop - start, :latent], up.flatten(0, 1).T, out=expanded[: stop - start])
        if hopper.suits(queries, expanded, plain, value):
            keys = expanded[: stop - start].view(1, -1, heads, key_and_value).transpose(1, 2)
            chunks = range(inside[0], inside[-1] + 1)
            where = hopper.Piece(chunks, place[2], _BLOCK, entries[:, latent:], means, log_totals)
            hopper.attend(queries, keys, batch, scale * math.log2(math.e), output, where)
            continue
        row_tiles = ceil_div(max(batch.chunks[n].length for n in inside), tile.rows)
        _attend_piece[row_tiles * together, heads // together, len(inside)](
            queries,
            entries[:, latent:],
            expanded,
            means,
            log_totals,
            output,
            *place,
            batch.decodes,
            scale * math.log2(math.e),
            QUERY_STRIDE=queries.stride(0),
            WIDTH=width,
            HEADS=heads,
            TOGETHER=together,
            PLAIN=plain,
            ROTARY=rotary,
            VALUE=value,
            BLOCK=_BLOCK,
            STRIDE=batch.stride,
            ROWS=tile.rows,
            KEYS=tile.columns,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
    return output


@functools.cache
def _tile(key_size: int, itemsize: int) -> Tile:
    if itemsize == 4:
        return Tile(32, 32, key_size, warps=4, stages=1)
    return Tile(128, 64, key_size, warps=8, stages=3)


_PLACE = ["chunk_table", "first_chunk", "first_origin", "piece_length"]


@triton.jit
def _context(position: tl.tensor, length: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    return position + (length - 1) * STRIDE + 1


@triton.jit
def _find_chunk(
    chunk_table: tl.tensor,
    first_chunk: tl.tensor,
    first_origin: tl.tensor,
    later: tl.tensor,
    BLOCK: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tl.tuple:
    """The span that comes `later` after the piece's first, and its *origin*: the row of its position 0."""
    spans, origin = chunk_table + 4 * first_chunk, first_origin
    for start in range(0, later, 128):
        earlier = start + tl.arange(0, 128)
        lengths = tl.load(spans + 4 * earlier + 1, earlier < later, 1)
        positions = tl.load(spans + 4 * earlier + 3, earlier < later, -1)
        origin += tl.sum(tl.cdiv(_context(positions, lengths, STRIDE), BLOCK)) * BLOCK
    span = spans + 4 * later
    return tl.load(span), tl.load(span + 1), tl.load(span + 2), tl.load(span + 3), origin


@pdl_kernel
@triton.jit(do_not_specialize=[*_PLACE, "page_table", "table_stride"])
def _gather(
    cache: tl.tensor,
    entries: tl.tensor,
    chunk_table: tl.tensor,
    first_chunk: tl.tensor,
    first_origin: tl.tensor,
    piece_length: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    PAGE_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Padding becomes zeros: what lies past a sequence's end may be NaN."""
    pdl_wait()
    _, length, slot, position, origin = _find_chunk(
        chunk_table, first_chunk, first_origin, tl.program_id(1), BLOCK, STRIDE
    )
    rows = tl.maximum(origin, 0) + tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    positions, context = rows - origin, _context(position, length, STRIDE)
    channels = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
    inside = (rows < piece_length) & (positions < tl.cdiv(context, BLOCK) * BLOCK) & (channels < WIDTH)
    pages = page_table + slot * table_stride
    offsets = entry_offset(pages, tl.minimum(positions, context - 1), PAGE_STRIDE, PAGE_SIZE, WIDTH)
    gathered = tl.load(cache + offsets + channels, inside & (positions < context), 0.0)
    tl.store(entries + rows * WIDTH + channels, gathered, inside)


@pdl_kernel
@triton.jit(do_not_specialize=[*_PLACE, "decodes"])
def _attend_piece(
    queries: tl.tensor,
    rotary_keys: tl.tensor,
    expanded: tl.tensor,
    means: tl.tensor,
    log_totals: tl.tensor,
    output: tl.tensor,
    chunk_table: tl.tensor,
    first_chunk: tl.tensor,
    first_origin: tl.tensor,
    piece_length: tl.tensor,
    decodes: tl.tensor,
    scale: tl.tensor,
    QUERY_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    TOGETHER: tl.constexpr,  # how many heads run at one time: few enough for their keys to stay cached
    PLAIN: tl.constexpr,
    ROTARY: tl.constexpr,
    VALUE: tl.constexpr,
    BLOCK: tl.constexpr,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    pdl_wait()
    offset, length, _, position, origin = _find_chunk(
        chunk_table, first_chunk, first_origin, tl.program_id(2), BLOCK, STRIDE
    )
    head = tl.program_id(1) * TOGETHER + tl.program_id(0) % TOGETHER
    # The last tokens have the most keys, so they start first.
    first_token = (tl.cdiv(length, ROWS) - 1 - tl.program_id(0) // TOGETHER) * ROWS
    # These three are rows of the piece.
    end = origin + _context(position, tl.minimum(first_token + ROWS, length), STRIDE)
    start, stop = tl.maximum(origin, 0), tl.minimum(end, piece_length)
    if (first_token < 0) | (stop <= start):
        return

    tokens = first_token + tl.arange(0, ROWS)
    is_token, in_batch = tokens < length, (offset + tokens).to(tl.int64)
    own = queries + in_batch[:, None] * QUERY_STRIDE + head * (PLAIN + ROTARY)
    plain = tl.load(own + tl.arange(0, PLAIN)[None, :], is_token[:, None], 0.0)
    rotary = tl.load(own + PLAIN + tl.arange(0, ROTARY)[None, :], is_token[:, None], 0.0)

    results = (in_batch - decodes) * HEADS + head
    channels, resumes = results[:, None] * VALUE + tl.arange(0, VALUE)[None, :], is_token & (origin < 0)
    sums = (
        tl.load(log_totals + results, resumes, -float("inf")),
        resumes.to(tl.float32),
        tl.load(means + channels, resumes[:, None], 0.0),
    )
    # Every token sees all the keys before the diagonal.
    diagonal = tl.minimum(tl.maximum(origin + (position + first_token * STRIDE) // KEYS * KEYS, start), stop)
    bounds, last_visible = (start, diagonal, stop), origin + position + tokens[:, None] * STRIDE
    for causal in tl.static_range(2):
        for block in range(bounds[causal], bounds[causal + 1], KEYS):
            rows = block + tl.arange(0, KEYS)
            own_keys = expanded + (rows[:, None] * HEADS + head) * (PLAIN + VALUE)
            shared_keys = tl.load(rotary_keys + rows[:, None] * WIDTH + tl.arange(0, ROTARY)[None, :])
            plain_keys = tl.load(own_keys + tl.arange(0, PLAIN)[None, :])
            scores = tl.dot(plain, tl.trans(plain_keys), input_precision="ieee")
            scores = tl.dot(rotary, tl.trans(shared_keys), scores, input_precision="ieee")
            if causal:
                scores = tl.where(rows[None, :] <= last_visible, scores, -float("inf"))
            sums = add_keys(sums, scores, tl.load(own_keys + PLAIN + tl.arange(0, VALUE)[None, :]), scale)

    peak, total, weighted = sums
    if stop == end:
        tl.store(output + channels, weighted / total[:, None], is_token[:, None])
    else:
        tl.store(means + channels, weighted / total[:, None], is_token[:, None])
        tl.store(log_totals + results, peak + tl.log2(total), is_token)
