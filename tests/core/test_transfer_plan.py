"""The planner, on made-up models between any two layouts. Every byte of a pool is labelled with what it holds."""

import itertools
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from crossfeed.core.errors import RequestError
from crossfeed.core.kv_cache.state_layout import ITEM_BYTES, PagedState, RingState, StateLayout
from crossfeed.core.kv_cache.transfer_plan import ByteRange, match_state

LAYERS, PAGE_SIZE, PAGES = 4, 2, 4
quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)


@st.composite
def models(draw):
    heads = draw(st.sampled_from([1, 2, 4]))

    def state(name):
        layers = tuple(sorted(draw(st.sets(st.integers(0, LAYERS - 1), min_size=1))))
        width, dtype, size = (
            draw(st.integers(1, 3)),
            draw(st.sampled_from(list(ITEM_BYTES))),
            draw(st.integers(1, 2)),
        )
        paged = [PagedState(name, layers, count, width, dtype, size) for count in (heads, None)]
        return draw(st.sampled_from([*paged, RingState(name, layers, size, width, dtype)]))

    return [state(name) for name in "abcd"[: draw(st.integers(1, 4))]]


def replica(states, tp_size, cuts):
    """Each rank's layout. `cuts` are the layers at which a PP stage begins."""

    def held(state, layers, tp_rank):
        state = replace(state, layers=tuple(layer for layer in state.layers if layer in layers))
        if heads := getattr(state, "heads", None):
            return replace(state, heads=max(1, heads // tp_size), first_head=heads * tp_rank // tp_size)
        return state

    edges = [0, *sorted(cuts), LAYERS]
    ranks = (
        [held(state, range(first, end), tp_rank) for state in states]
        for first, end in itertools.pairwise(edges)
        for tp_rank in range(tp_size)
    )
    return [StateLayout(tuple(state for state in rank if state.layers), PAGE_SIZE) for rank in ranks]


def labelled(layout, pages, ring):
    """{offset in the pool: what the byte is}, for a sequence on these pages and in this ring."""
    labels = {}
    for state in layout.states:
        size = layout.rows(state) * state.width * ITEM_BYTES[state.dtype]
        if isinstance(state, RingState):
            starts = {(): ring_start(layout, ring)}
        else:
            starts = {
                (index, state.first_head + head): page * layout.page_bytes + head * layout.head_bytes
                for index, page in enumerate(pages)
                for head in range(state.heads or 1)
            }
        for where, start in starts.items():
            for byte in range(len(state.layers) * size):
                label = (state.name, where, state.layers[byte // size], byte % size)
                labels[start + layout.offset(state) + byte] = label
    return labels


def ring_start(layout, ring):
    return PAGES * layout.page_bytes + ring * layout.ring_bytes


splits = st.tuples(st.sampled_from([1, 2, 4]), st.sets(st.integers(1, LAYERS - 1)))
some_pages = st.permutations(range(PAGES)).map(lambda pages: pages[:3])


@quick
@given(models(), splits, splits, some_pages, some_pages)
def test_each_byte_arrives_once_and_nothing_else_is_touched(states, prefill, decode, there, here):
    sources = replica(states, *prefill)
    pools = [labelled(source, there, ring=1) for source in sources]
    for reader, target in enumerate(replica(states, *decode)):
        written = {}
        for match in match_state(sources, target, reader):
            ring = match.ring(ring_start(sources[match.source], 1), ring_start(target, 2))
            for source, to, length in match.pages(there, here) + ring:
                for byte in range(length):
                    assert to + byte not in written
                    written[to + byte] = pools[match.source].get(source + byte)  # None for padding
        assert {offset: label for offset, label in written.items() if label} == labelled(target, here, ring=2)
        own_ring = range(ring_start(target, 2), ring_start(target, 3))
        assert all(
            at in own_ring or (at < ring_start(target, 0) and at // target.page_bytes in here)
            for at in written
        )


@quick
@given(models(), splits)
def test_between_equal_layouts_a_rank_reads_a_run_of_pages_from_its_counterpart_in_one_range(states, split):
    ranks = replica(states, *split)
    for reader, target in enumerate(ranks):
        assert StateLayout.from_json(target.to_json()) == target
        matches = match_state(ranks, target, reader)
        assert [ranks[match.source] for match in matches] == [target] * bool(target.states)
        if any(isinstance(state, PagedState) for state in target.states):
            size = target.page_bytes
            assert matches[0].pages([1, 2], [0, 1]) == [ByteRange(size, 0, 2 * size)]
        if target.ring_bytes:
            assert matches[0].ring(7, 9) == [ByteRange(7, 9, target.ring_bytes)]


KV = PagedState("kv", (0, 1, 2, 3), 4, 8, "bfloat16")


def test_a_tp_ranks_heads_are_one_range_of_each_page():
    (match,) = match_state(replica([KV], 1, ()), replica([KV], 2, ())[1])
    assert match.pages([0, 1], [0, 1]) == [ByteRange(256, 0, 256), ByteRange(768, 256, 256)]


def test_readers_spread_over_the_ranks_that_hold_the_same_state():
    latent = [replace(KV, heads=None)]
    sources, (target,) = replica(latent, 4, ()), replica(latent, 1, ())
    read = [[match.source for match in match_state(sources, target, reader)] for reader in range(5)]
    assert read == [[0], [1], [2], [3], [0]]


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (StateLayout((KV,), 2 * PAGE_SIZE), "differ in page_size"),
        (StateLayout((replace(KV, dtype="float32", width=4),), PAGE_SIZE), "kv of layer 0"),
        (StateLayout((replace(KV, layers=(0, 1)),), PAGE_SIZE), "kv of layer 2"),
    ],
)
def test_state_of_another_kind_is_refused(other, cause):
    with pytest.raises(RequestError, match=cause):
        match_state([other], StateLayout((KV,), PAGE_SIZE))
