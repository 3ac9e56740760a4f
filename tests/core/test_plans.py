"""Step shapes across DP ranks, a transfer's ranges, a page's layout and a device's memory budget."""

import pytest

from crossfeed.cluster.planning.memory_budget import DeviceBudget
from crossfeed.core.errors import SetupError
from crossfeed.core.kv_cache.state_layout import PagedState, StateLayout
from crossfeed.core.kv_cache.transfer_plan import ByteRange, Match
from crossfeed.core.scheduler.limits import SchedulerLimits
from crossfeed.core.scheduler.step_shape import (
    DPMetadata,
    StepShape,
    chunk_padding,
    chunks_fit_graph,
    graph_buckets,
    shape_step,
)


@pytest.mark.parametrize(
    ("metadata", "expected"),
    [
        ([DPMetadata(0), DPMetadata(0)], None),
        ([DPMetadata(3), DPMetadata(0)], StepShape((4, 4), 4)),
        ([DPMetadata(16), DPMetadata(17)], StepShape((20, 20), 20)),
        ([DPMetadata(3), DPMetadata(21)], StepShape((64, 64), 64)),
        ([DPMetadata(3), DPMetadata(129)], StepShape((3, 129), None)),
        ([DPMetadata(3), DPMetadata(1, drafting=130, drafts=5)], StepShape((4, 4), 4, 5, (0, 130), None)),
        ([DPMetadata(3), DPMetadata(9, needs_eager=True)], StepShape((3, 9), None)),
        ([DPMetadata(3), DPMetadata(9, chunk_padding=18)], StepShape((64, 64), 64)),
        ([DPMetadata(129), DPMetadata(9, chunk_padding=18)], StepShape((129, 9), None)),
    ],
)
def test_a_group_replays_one_cuda_graph_if_every_rank_fits_it(metadata, expected):
    assert shape_step(metadata, graph_buckets(20, 150)) == expected


@pytest.mark.parametrize(
    ("chunks", "spare_decode_rows", "fits"),
    [
        ([(100_000, 20)], 20, True),  # all through the decode kernels, which take any context
        ([(100_000, 20)], 19, False),
        ([(100_000, 200)], 200, False),  # too slow there
        ([(12_000, 200)], 0, True),
        ([(6_000, 200)] * 2, 0, False),
        ([(0, 2)] * 63, 0, True),
        ([(0, 2)] * 64, 1, False),
        ([(0, 2)] * 64, 2, True),
    ],
)
def test_which_chunks_fit_a_graph(chunks, spare_decode_rows, fits):
    assert chunks_fit_graph(chunks, spare_decode_rows) == fits


@pytest.mark.parametrize(
    ("attention_type", "chunks", "padding"),
    [
        ("sparse", [(100_000, 300)] * 2, 0),
        ("sparse", [(0, 300)] * 64, None),
        ("gqa", [(500, 300)], 0),
        ("gqa", [(4_000, 300)], 200),
        ("gqa", [(100_000, 300)] * 2, 200),
        ("gqa", [(4_000, 800)], 0),  # no bucket has room for the padding
        ("gqa", [(100_000, 800)], None),
        ("other", [(4_000, 300)], 0),
        ("other", [(11_000, 300)], 200),
        ("other", [(100_000, 300)], None),
    ],
)
def test_chunks_after_a_long_prefix_skip_a_graphs_decode_rows(attention_type, chunks, padding):
    limits = SchedulerLimits(32, 2**17, 256, 8192, attention_type=attention_type, max_graph_tokens=1024)
    assert chunk_padding(56, chunks, limits) == padding


def test_without_graphs_nothing_is_padded():
    assert shape_step([DPMetadata(3, 0), DPMetadata(0, 0)], ()) == StepShape((3, 0), None)


def test_only_pages_that_are_neighbours_on_both_sides_share_a_range():
    whole_pages = Match(0, 10, 10, in_page=(ByteRange(0, 0, 10),), in_ring=())
    assert whole_pages.pages([3, 4, 5, 6, 9], [0, 1, 2, 7, 8]) == [
        ByteRange(30, 0, 30),
        ByteRange(60, 70, 10),
        ByteRange(90, 80, 10),
    ]


def test_a_page_is_ordered_by_head_and_then_has_the_shared_state():
    keys, index, values = (
        PagedState("keys", (0, 1, 2), 2, 8, "bfloat16"),
        PagedState("index", (1,), None, 4, "float32"),
        PagedState("values", (0, 1, 2), 2, 4, "bfloat16"),
    )
    layout = StateLayout((keys, index, values), page_size=4)
    assert [layout.offset(state) for state in (keys, values, index)] == [0, 192, 576]
    assert (layout.head_bytes, layout.page_bytes) == (288, 640)


def test_ranks_on_one_device_split_what_loading_left():
    budget = DeviceBudget("GPU", free_at_start=10_000, memory_fraction=0.9, weight_bytes=(2000, 1000))
    assert budget.pages_per_rank(free_when_loaded=6000, page_bytes=100, page_size=32, context=None) == 24
    with pytest.raises(SetupError, match=r"768 tokens, less than limits.max_context \(769"):
        budget.pages_per_rank(free_when_loaded=6000, page_bytes=100, page_size=32, context=769)
