"""The EPLB policy (expert-parallel load balancing): which experts each EP rank holds, with redundant copies.

It is deterministic, so every rank derives the same placement.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from crossfeed.core.errors import SetupError
from crossfeed.core.protocol.heartbeat import ExpertReport

ExpertPlacement = NDArray[np.int64]  # [ranks, slots]: the expert in each slot. No rank holds one twice.
ExpertLoad = NDArray[np.float64]  # [experts]
_Holds = NDArray[np.bool_]  # [ranks, experts]

_MIN_IMPROVEMENT = 0.03  # by how much the busiest rank's load must fall, for experts to move
_MIN_SWAP_IMPROVEMENT = 0.002  # the same for each swap of two experts
_MAX_LOCALITY_COST = 0.1  # how much busier the busiest rank may be, to keep each expert group on a node


class ExpertSlot(NamedTuple):
    rank: int
    number: int


class ExpertMove(NamedTuple):
    source: ExpertSlot
    target: ExpertSlot


def slots_per_rank(experts: int, redundant: int, ranks: int) -> int:
    """How many experts each EP rank holds. An error begins with the key to change in the group's section."""
    if redundant > experts * (ranks - 1):
        raise SetupError(
            f"ranks: {ranks} ranks have room for {experts * (ranks - 1)} redundant experts, "
            f"and experts.redundant is {redundant}"
        )
    total = experts + redundant
    if total % ranks:
        fits = ", ".join(str(count) for count in range(1, total + 1) if total % count == 0)
        held = f"{experts} experts" + (f" and {redundant} redundant ones" if redundant else "")
        raise SetupError(
            f"ranks: {held} do not divide among {ranks} ranks; a group, or a pipeline stage, can have "
            f"{fits} ranks, or experts.redundant can be {redundant + -total % ranks}"
        )
    return total // ranks


def first_experts(experts: int, redundant: int, rank: int, ranks: int) -> range:
    """The experts that a rank loads at start-up. Redundant copies are where neighbours' ranges overlap."""
    slots = slots_per_rank(experts, redundant, ranks)
    first = rank * (experts - slots) // max(1, ranks - 1)
    return range(first, first + slots)


def first_placement(experts: int, redundant: int, ranks: int) -> ExpertPlacement:
    return np.array([first_experts(experts, redundant, rank, ranks) for rank in range(ranks)])


def rank_work(placement: ExpertPlacement, load: ExpertLoad) -> NDArray[np.float64]:
    """Each rank's load, [ranks]. An expert's copies split its tokens evenly."""
    work: NDArray[np.float64] = (load / np.bincount(placement.ravel()))[placement].sum(1)
    return work


def balance(
    placement: ExpertPlacement, load: ExpertLoad, nodes: Sequence[int], groups: int = 1
) -> ExpertPlacement:
    """Returns a better placement that differs in few slots, or else `placement` itself.

    `nodes` numbers each rank's node from 0. Under group-limited routing a token picks its experts from a few of the
    `groups`, so it goes to few nodes if each group is on one.
    """
    held = np.zeros((len(placement), len(load)), bool)
    np.put_along_axis(held, placement, True, axis=1)
    best = _into_slots(_pack(held, load, placement.shape[1]), placement)
    by_node = _pack_hierarchical(held, load, placement.shape[1], np.array(nodes), groups)
    if by_node is not None:
        local = _into_slots(by_node, placement)
        if rank_work(local, load).max() <= rank_work(best, load).max() * (1 + _MAX_LOCALITY_COST):
            best = local
    is_better = rank_work(best, load).max() < rank_work(placement, load).max() * (1 - _MIN_IMPROVEMENT)
    return best if is_better else placement


def moves_between(old: ExpertPlacement, new: ExpertPlacement, nodes: Sequence[int]) -> list[ExpertMove]:
    """The weight copies that turn `old` into `new`, in the order of their targets.

    A copy comes from the same node if it can, and then from the rank with the fewest copies to send.
    """
    moves, asked = [], Counter[int]()
    for rank, number in np.argwhere(old != new).tolist():
        holders = [ExpertSlot(*slot) for slot in np.argwhere(old == new[rank, number]).tolist()]
        source = min((nodes[slot.rank] != nodes[rank], asked[slot.rank], slot) for slot in holders)[-1]
        asked[source.rank] += 1
        moves.append(ExpertMove(source, ExpertSlot(rank, number)))
    return moves


def _pack_hierarchical(
    held: _Holds, load: ExpertLoad, slots: int, nodes: NDArray[np.int64], groups: int
) -> _Holds | None:
    """Packs expert groups onto nodes, then each node's experts onto its ranks. None if they do not divide."""
    sizes = np.bincount(nodes)
    if len(sizes) == 1 or groups % len(sizes) or sizes.min() != sizes.max() or slots * len(sizes) > len(load):
        return None
    on_node = np.stack([held[nodes == node].any(0) for node in range(len(sizes))])
    mostly_on_node = on_node.reshape(len(sizes), groups, -1).mean(2) > 0.5
    node_groups = _pack(mostly_on_node, load.reshape(groups, -1).sum(1), groups // len(sizes))
    holds = np.zeros_like(held)
    for node, own_groups in enumerate(node_groups):
        experts = own_groups.repeat(len(load) // groups)
        block = np.ix_(nodes == node, experts)
        holds[block] = _pack(held[block], load[experts], slots)
    return holds


def _pack(held: _Holds, load: ExpertLoad, slots: int) -> _Holds:
    """Gives every rank `slots` experts of balanced load, starting from the experts that it holds."""
    copies = _count_copies(load, len(held), slots)
    copy_load = load / copies
    holds = held.copy()
    for expert in np.flatnonzero(holds.sum(0) > copies):
        holders = np.flatnonzero(holds[:, expert])
        lightest_first = holders[np.argsort(_rank_loads(holds[holders], copy_load), kind="stable")]
        holds[lightest_first[copies[expert] :], expert] = False
    for row in holds:
        row[np.flatnonzero(row)[slots:]] = False
    missing = np.repeat(np.arange(len(load)), copies - holds.sum(0))
    for expert in missing[np.argsort(-copy_load[missing], kind="stable")]:
        _add_copy(holds, expert, copy_load, slots)
    while _swap_from_busiest(holds, copy_load):
        pass
    return holds


def _count_copies(load: ExpertLoad, ranks: int, slots: int) -> NDArray[np.int64]:
    copies = np.ones(len(load), np.int64)
    for _ in range(ranks * slots - len(load)):
        copies[np.where(copies < ranks, load / copies, -1).argmax()] += 1
    return copies


def _add_copy(holds: _Holds, expert: int, copy_load: ExpertLoad, slots: int) -> None:
    work, has_room, lacks_expert = _rank_loads(holds, copy_load), holds.sum(1) < slots, ~holds[:, expert]
    if (has_room & lacks_expert).any():
        rank = np.where(has_room & lacks_expert, work, np.inf).argmin()
    else:  # a full rank makes room, by passing an expert to one that has some
        rank, with_room = np.where(lacks_expert, work, np.inf).argmin(), has_room.argmax()
        passed = (holds[rank] & ~holds[with_room]).argmax()
        holds[rank, passed], holds[with_room, passed] = False, True
    holds[rank, expert] = True


def _swap_from_busiest(holds: _Holds, copy_load: ExpertLoad) -> bool:
    """Makes the best swap of an expert on the busiest rank with one elsewhere. False if none is worth it."""
    work = _rank_loads(holds, copy_load)
    busiest = work.argmax()
    own = np.flatnonzero(holds[busiest])
    ranks, foreign = np.nonzero(holds & ~holds[busiest])
    shift = copy_load[own, None] - copy_load[foreign]  # [own, foreign]
    peak = np.maximum(work[busiest] - shift, work[ranks] + shift)
    peak[holds[ranks][:, own].T] = np.inf
    if not peak.size or peak.min() >= work[busiest] * (1 - _MIN_SWAP_IMPROVEMENT):
        return False
    mine, other = np.unravel_index(peak.argmin(), peak.shape)
    pair = [own[mine], foreign[other]]
    holds[busiest, pair], holds[ranks[other], pair] = (False, True), (True, False)
    return True


def _rank_loads(holds: _Holds, copy_load: ExpertLoad) -> NDArray[np.float64]:
    """Each rank's load. Not a matmul, whose rounding may differ from one rank's CPU to another's."""
    work: NDArray[np.float64] = (holds * copy_load).sum(1)
    return work


def _into_slots(holds: _Holds, old: ExpertPlacement) -> ExpertPlacement:
    """Assigns slots, so that an expert that stays on its rank stays in its slot."""
    new = old.copy()
    for row, wanted in zip(new, holds, strict=True):
        row[~wanted[row]] = np.setdiff1d(np.flatnonzero(wanted), row)
    return new


_HALF_LIFE = 500_000  # choices of an expert, in one layer


class LayerLoad(NamedTuple):
    tokens: NDArray[np.float64]  # [experts]
    work: NDArray[np.float64]  # [ranks]: the same tokens, by where they went


ExpertLoadCounts = Mapping[int, LayerLoad]  # by the layer's number: the tokens that one rank has routed


class RecentLoad:
    """A group's expert load, for reporting. Counts decay by tokens, not time, so an idle group keeps its last load."""

    def __init__(self) -> None:
        self._layers: dict[int, LayerLoad] = {}

    def add(self, counts_by_rank: Iterable[ExpertLoadCounts | None]) -> ExpertReport | None:
        """Adds what each rank has counted since it was last asked. None if no rank has experts."""
        for counts in counts_by_rank:
            for number, new in (counts or {}).items():
                old, kept = self._layers.get(number), fading(new.tokens)
                self._layers[number] = (
                    LayerLoad(old.tokens * kept + new.tokens, old.work * kept + new.work) if old else new
                )
        if not self._layers:
            return None
        layers = [layer for _, layer in sorted(self._layers.items())]
        return ExpertReport(
            [layer.tokens.round().astype(int).tolist() for layer in layers],
            imbalance(np.stack([layer.work for layer in layers])),
        )


def fading(new_tokens: NDArray[np.float64]) -> float:
    """The factor by which a layer's earlier counts decay when `new_tokens` are added."""
    return float(_HALF_LIFE / (_HALF_LIFE + new_tokens.sum()))


def imbalance(work: NDArray[np.float64]) -> float:
    """Max over mean load, or 0 with no load. work: [layers, ranks]. Every layer waits for its own busiest rank."""
    mean = work.mean(1).sum()
    return float(work.max(1).sum() / mean) if mean else 0.0
