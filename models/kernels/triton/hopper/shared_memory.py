"""Shared memory for warp specialization: multi-stage tile buffers, their mbarriers, cp.async copies and wgmma.

Buffers and mbarriers are rings of pipeline stages, indexed by a loop's `step`. A tile pair is a tuple of one or
two tiles side by side, since a tile's sides are powers of two: MLA's 576 channels are 512 and 64.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, warpgroup_mma

WGMMA_M = gl.constexpr(64)  # the rows of a warp group's wgmma
_copy = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared  # by version
reinterpret = (
    getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret
)


@gluon.constexpr_function
def copy_layout(warps: int, rows_per_thread: int = 1) -> gl.BlockedLayout:
    """The layout for cp.async: a thread has 16 bytes of each of `rows_per_thread` consecutive rows."""
    return gl.BlockedLayout([rows_per_thread, 8], [4, 8], [warps, 1], [1, 0])


@gluon.constexpr_function
def wgmma_layout(n: int, warps: int = 4) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, warps // 4], [16, min(128, n * 4 // warps), 16])


@gluon.jit
def alloc_tiles(like: gl.tensor, STAGES: gl.constexpr, ROWS: gl.constexpr, WIDTH: gl.constexpr) -> gl.tensor:
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    return gl.allocate_shared_memory(like.dtype.element_ty, [STAGES, ROWS, WIDTH], LAYOUT)


@gluon.jit
def alloc_tile_pairs(
    like: gl.tensor, STAGES: gl.constexpr, ROWS: gl.constexpr, WIDTH: gl.constexpr, ROPE_DIM: gl.constexpr
) -> gl.tuple:
    pair = (alloc_tiles(like, STAGES, ROWS, WIDTH),)
    if ROPE_DIM:
        pair += (alloc_tiles(like, STAGES, ROWS, ROPE_DIM),)  # type: ignore[assignment]
    return pair


@gluon.jit
def alloc_vectors(STAGES: gl.constexpr, LENGTH: gl.constexpr) -> gl.tensor:
    return gl.allocate_shared_memory(gl.float32, [STAGES, LENGTH], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def mbarriers(STAGES: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.tensor:
    """Allocates a ring of mbarriers. A step completes after ARRIVALS arrivals."""
    ring = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(ring.index(stage), ARRIVALS)
    return ring


@gluon.jit
def stage_index(step: gl.tensor, STAGES: gl.constexpr) -> gl.tensor:
    return (gl.to_tensor(step).to(gl.uint32) % STAGES).to(gl.int32)


@gluon.jit
def stage_of(ring: gl.tensor, step: gl.tensor) -> gl.tensor:
    return ring.index(stage_index(step, ring.shape[0]))


@gluon.jit
def wait(ring: gl.tensor, step: gl.tensor) -> None:
    """Waits for a step's mbarrier. Negative steps, of the phase before the first, count as complete."""
    shifted = gl.to_tensor(step + ring.shape[0]).to(gl.uint32)
    mbarrier.wait(stage_of(ring, shifted), ((shifted // ring.shape[0] + 1) % 2).to(gl.int32))


@gluon.jit
def arrive(ring: gl.tensor, step: gl.tensor) -> None:
    """Arrives once for the whole warp group."""
    tl.debug_barrier()
    mbarrier.arrive(stage_of(ring, step))


@gluon.jit
def arrive_after_copy(ring: gl.tensor, step: gl.tensor) -> None:
    """Arrives once for each thread, when its cp.async copies have landed."""
    async_copy.mbarrier_arrive(stage_of(ring, step), increment_count=False)


@gluon.jit
def copy_rows(tile: gl.tensor, rows: gl.tensor, mask: gl.tensor) -> None:
    """Starts a cp.async copy. Masked rows become zeros: memory that was never written may hold NaN."""
    offs_d = gl.arange(0, tile.shape[1], gl.SliceLayout(0, rows.type.layout.parent))
    _copy(tile, rows[:, None] + offs_d[None, :], None if mask is None else mask[:, None])


@gluon.jit
def copy_vector(vector: gl.tensor, sources: gl.tensor, mask: gl.tensor) -> None:
    """Starts a cp.async copy of single values. Masked ones become zeros."""
    _copy(vector, sources, mask)


@gluon.jit
def copy_pair_rows(pair: gl.tuple, step: gl.tensor, rows: gl.tensor, mask: gl.tensor) -> None:
    for side in gl.static_range(len(pair)):
        copy_rows(stage_of(pair[side], step), rows + side * pair[0].shape[2], mask)


@gluon.jit
def issue_qk(queries: gl.tuple, stage: gl.tensor, keys: gl.tuple, step: gl.tensor) -> gl.tensor:
    """Issues the asynchronous QK wgmma, [WGMMA_M, BLOCK_N]. Both operands are rings of tile pairs."""
    BLOCK_N: gl.constexpr = keys[0].shape[1]
    scores = gl.zeros([WGMMA_M, BLOCK_N], gl.float32, wgmma_layout(BLOCK_N))
    for side in gl.static_range(len(keys)):
        q, k_t = stage_of(queries[side], stage), stage_of(keys[side], step).permute((1, 0))
        scores = warpgroup_mma(q, k_t, scores, use_acc=side > 0, is_async=True)
    return scores
