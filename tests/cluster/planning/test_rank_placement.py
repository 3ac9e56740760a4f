"""Bundles and rank numbers."""

import pytest

from crossfeed.cluster.planning.rank_placement import RankResources, number_ranks, order_by_node
from crossfeed.core.layout import Layout


@pytest.mark.parametrize(
    ("layout", "node_sizes", "bundles"),
    [
        (Layout(16), [0, 8, 8, 8], (2, 8)),
        (Layout(4), [8], (1, 4)),
        (Layout(12), [8, 8], (2, 6)),
        (Layout(16), [8], (2, 8)),  # Ray's autoscaler adds a node
        (Layout(16), [8, 4, 4], (4, 4)),
        (Layout(2, tp_size=4, pp_size=2), [], (4, 4)),
        (Layout(3, pp_size=4), [4] * 4, (4, 3)),
    ],
)
def test_a_group_fills_the_fewest_nodes_equally(layout, node_sizes, bundles):
    need = RankResources(layout, "GPU", devices_per_rank=1).filling_nodes(node_sizes)
    assert (need.bundles, need.bundle_size) == bundles


def test_partly_used_nodes_give_smaller_bundles_that_keep_tp_groups_whole():
    need = RankResources(Layout(8, tp_size=2), "GPU", devices_per_rank=1)
    assert need.in_largest_bundles([7, 8, 1, 8]).bundle_size == 8
    assert need.in_largest_bundles([8, 7, 5]).bundle_size == 4
    assert need.in_largest_bundles([8, 7, 1]) is None


def test_ranks_that_share_gpus_are_not_rounded_up_to_whole_ones():
    need = RankResources(Layout(3), "GPU", devices_per_rank=0.5).filling_nodes([2])
    assert (need.bundles, need.bundle_size) == (3, 0.5)


def test_bundles_are_ordered_by_node():
    assert order_by_node(dict(enumerate("babcbab"))) == [0, 2, 4, 6, 1, 5, 3]


@pytest.mark.parametrize(
    ("layout", "has_experts", "expected"),
    [
        (Layout(8), True, "b0 b1 b2 b3 a0 a1 a2 a3"),
        (Layout(4, pp_size=2), True, "b0 a0 b1 a1 b2 a2 b3 a3"),
        (Layout(2, tp_size=2, pp_size=2), True, "b0 b1 a0 a1 b2 b3 a2 a3"),
        (Layout(4, pp_size=2), False, "b0 b1 b2 b3 a0 a1 a2 a3"),
    ],
)
def test_gpus_go_in_bus_order_and_a_stage_that_shares_experts_stays_on_a_node(layout, has_experts, expected):
    devices = ["b2", "b0", "b3", "b1", "a1", "a3", "a2", "a0"]
    order = number_ranks(layout, [tuple(device) for device in devices], has_experts)
    assert " ".join(devices[index] for index in order) == expected
