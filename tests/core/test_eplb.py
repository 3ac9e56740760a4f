import numpy as np
import pytest

from crossfeed.core.eplb import (
    LayerLoad,
    RecentLoad,
    balance,
    first_placement,
    imbalance,
    moves_between,
    rank_work,
    slots_per_rank,
)
from crossfeed.core.errors import SetupError


def skewed(experts, seed):
    return np.random.default_rng(seed).permutation(1000 / np.arange(1, experts + 1))


def busiest(placement, load):
    return imbalance(rank_work(placement, load)[None])


def assert_valid(placement, experts):
    assert set(placement.ravel()) == set(range(experts))
    assert all(len(set(row)) == len(row) for row in placement)


@pytest.mark.parametrize(
    ("experts", "redundant", "ranks", "per_node", "groups"),
    [
        (12, 0, 4, 4, 1),
        (12, 4, 4, 2, 4),
        (4, 4, 2, 1, 2),
        (6, 9, 3, 3, 1),
        (32, 4, 6, 3, 8),
        (32, 3, 5, 2, 8),
        (8, 0, 8, 4, 2),
    ],
)
def test_any_load_leaves_every_expert_held_and_the_moves_make_it_so(
    experts, redundant, ranks, per_node, groups
):
    placement, nodes = first_placement(experts, redundant, ranks), [rank // per_node for rank in range(ranks)]
    assert_valid(placement, experts)
    for seed in range(30):
        load = skewed(experts, seed) * (np.random.default_rng(seed).random(experts) < seed / 20)
        new = balance(placement, load, nodes, groups)
        assert_valid(new, experts)
        assert busiest(new, load) <= busiest(placement, load)
        moved = placement.copy()
        for source, target in moves_between(placement, new, nodes):
            assert source.rank != target.rank
            moved[target] = placement[source]
        assert (moved == new).all()
        placement = new


def test_a_skewed_load_is_evened_out_and_then_left_alone():
    load, first = 1000 / np.arange(1, 33), first_placement(32, 4, 4)
    balanced = balance(first, load, [0] * 4)
    assert busiest(first, load) > 1.5
    assert busiest(balanced, load) < 1.03
    assert (balanced != first).mean() < 0.5
    assert balance(balanced, load * np.random.default_rng(0).normal(1, 0.005, 32), [0] * 4) is balanced


def test_an_expert_that_is_above_a_ranks_mean_load_gets_copies():
    load = np.array([300.0, *[10] * 11])
    balanced = balance(first_placement(12, 4, 4), load, [0] * 4)
    assert (balanced == 0).sum() == 4
    assert busiest(balanced, load) < 1.1


def nodes_of_groups(placement, nodes, group_size):
    groups = range(placement.max() // group_size + 1)
    return [
        len({nodes[rank] for rank, _ in np.argwhere(placement // group_size == group)}) for group in groups
    ]


def test_groups_stay_on_one_node_unless_that_costs_too_much():
    nodes, first = [rank // 8 for rank in range(16)], first_placement(256, 32, 16)
    load = np.random.default_rng(0).lognormal(0, 1, 256)
    balanced = balance(first, load, nodes, groups=8)
    assert nodes_of_groups(balanced, nodes, 32) == [1] * 8
    assert busiest(balanced, load) < 1.1 < busiest(first, load)

    load[:32] *= 30
    spread = balance(balanced, load, nodes, groups=8)
    assert nodes_of_groups(spread, nodes, 32)[0] == 2
    assert busiest(spread, load) < 1.1


def test_a_copy_comes_from_the_same_node():
    old, new = np.array([[0, 1], [2, 3], [0, 4], [5, 1]]), np.array([[0, 1], [2, 3], [0, 4], [5, 0]])
    assert moves_between(old, new, [0, 0, 1, 1]) == [((2, 0), (3, 1))]


def test_refusals_say_what_would_fit():
    assert slots_per_rank(256, 32, 144) == 2
    with pytest.raises(
        SetupError, match=r"32 experts and 1 redundant ones do not divide .*redundant can be 4"
    ):
        slots_per_rank(32, 1, 4)
    with pytest.raises(SetupError, match="room for 32 redundant experts"):
        slots_per_rank(32, 34, 2)


def test_recent_load_adds_up_ranks_and_stages_and_decays_only_with_traffic():
    def counts(layer, *tokens):
        return {layer: LayerLoad(np.array(tokens, float), np.array(tokens, float))}

    recent = RecentLoad()
    assert recent.add([None]) is None
    report = recent.add([counts(5, 1, 1), counts(2, 3, 0), counts(2, 3, 2)])
    assert report.tokens == [[6, 2], [1, 1]]
    assert report.imbalance == pytest.approx(7 / 5, rel=1e-4)
    assert recent.add([counts(2, 0, 0)]) == report
    assert recent.add([counts(2, 0, 10**8)]).tokens[0] == [0, 10**8]
