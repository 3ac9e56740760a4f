"""Shared memory: the tiles that teams hand each other, and the signals that say when.

Both come in rings, in which a loop's `step` takes the next place. A *split* tile is a tuple of one or two that
lie side by side, since a tile's sides are powers of two: 576 channels are 512 and 64.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, warpgroup_mma

ROWS = gl.constexpr(64)  # of a team's products
_copy = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared  # by version


@gluon.constexpr_function
def row_layout(warps: int, run: int = 1) -> gl.BlockedLayout:
    """A thread has 16 bytes of each of `run` consecutive rows."""
    return gl.BlockedLayout([run, 8], [4, 8], [warps, 1], [1, 0])


@gluon.constexpr_function
def product_layout(columns: int, warps: int = 4) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, warps // 4], [16, min(128, columns * 4 // warps), 16])


@gluon.jit
def tiles(like: gl.tensor, COUNT: gl.constexpr, HEIGHT: gl.constexpr, WIDTH: gl.constexpr) -> gl.tensor:
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    return gl.allocate_shared_memory(like.dtype.element_ty, [COUNT, HEIGHT, WIDTH], LAYOUT)


@gluon.jit
def split_tiles(
    like: gl.tensor, COUNT: gl.constexpr, HEIGHT: gl.constexpr, WIDTH: gl.constexpr, EXTRA: gl.constexpr
) -> gl.tuple:
    split: gl.tuple = (tiles(like, COUNT, HEIGHT, WIDTH),)
    if EXTRA:
        split += (tiles(like, COUNT, HEIGHT, EXTRA),)
    return split


@gluon.jit
def vectors(COUNT: gl.constexpr, LENGTH: gl.constexpr) -> gl.tensor:
    return gl.allocate_shared_memory(gl.float32, [COUNT, LENGTH], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def signals(COUNT: gl.constexpr, SENDERS: gl.constexpr) -> gl.tensor:
    """A step is signalled once SENDERS have done so."""
    ring = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for place in gl.static_range(COUNT):
        mbarrier.init(ring.index(place), SENDERS)
    return ring


@gluon.jit
def at(ring: gl.tensor, step: gl.tensor) -> gl.tensor:
    return ring.index((gl.to_tensor(step).to(gl.uint32) % ring.shape[0]).to(gl.int32))


@gluon.jit
def wait(ring: gl.tensor, step: gl.tensor) -> None:
    """The steps of the lap before the first, which are negative, count as signalled."""
    later = gl.to_tensor(step + ring.shape[0]).to(gl.uint32)
    mbarrier.wait(at(ring, later), ((later // ring.shape[0] + 1) % 2).to(gl.int32))


@gluon.jit
def signal(ring: gl.tensor, step: gl.tensor) -> None:
    """The team is one sender."""
    tl.debug_barrier()
    mbarrier.arrive(at(ring, step))


@gluon.jit
def signal_when_copied(ring: gl.tensor, step: gl.tensor) -> None:
    """Each thread is a sender."""
    async_copy.mbarrier_arrive(at(ring, step), increment_count=False)


@gluon.jit
def copy_rows(tile: gl.tensor, rows: gl.tensor, exists: gl.tensor) -> None:
    """Starts the copy. Missing rows become zeros: memory that was never written may hold NaN."""
    channels = gl.arange(0, tile.shape[1], gl.SliceLayout(0, rows.type.layout.parent))
    _copy(tile, rows[:, None] + channels[None, :], None if exists is None else exists[:, None])


@gluon.jit
def copy_split_rows(split: gl.tuple, step: gl.tensor, rows: gl.tensor, exists: gl.tensor) -> None:
    for side in gl.static_range(len(split)):
        copy_rows(at(split[side], step), rows + side * split[0].shape[2], exists)


@gluon.jit
def start_scores(queries: gl.tuple, place: gl.tensor, keys: gl.tuple, step: gl.tensor) -> gl.tensor:
    """[ROWS, keys], once waited for. Both are rings of split tiles."""
    KEYS: gl.constexpr = keys[0].shape[1]
    scores = gl.zeros([ROWS, KEYS], gl.float32, product_layout(KEYS))
    for side in gl.static_range(len(keys)):
        own, columns = at(queries[side], place), at(keys[side], step).permute((1, 0))
        scores = warpgroup_mma(own, columns, scores, use_acc=side > 0, is_async=True)
    return scores
