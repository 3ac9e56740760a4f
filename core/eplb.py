"""Which experts each rank holds, and how to even out their load. Every rank derives the same plan."""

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

_WORTH_MOVING = 0.03  # by how much the busiest rank's work must fall
_WORTH_A_SWAP = 0.002
_PRICE_OF_LOCALITY = 0.1  # how much busier the busiest rank may be, for groups to stay on their nodes


class ExpertSlot(NamedTuple):
    rank: int
    number: int


class ExpertMove(NamedTuple):
    source: ExpertSlot
    target: ExpertSlot


def slots_per_rank(experts: int, redundant: int, ranks: int) -> int:
    """A refusal begins with the key of the group's section to change."""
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
    """What a rank loads. Redundant copies are where the ranges of neighbours overlap."""
    slots = slots_per_rank(experts, redundant, ranks)
    first = rank * (experts - slots) // max(1, ranks - 1)
    return range(first, first + slots)


def first_placement(experts: int, redundant: int, ranks: int) -> ExpertPlacement:
    return np.array([first_experts(experts, redundant, rank, ranks) for rank in range(ranks)])


def rank_work(placement: ExpertPlacement, load: ExpertLoad) -> NDArray[np.float64]:
    """[ranks]. An expert's copies share its tokens evenly."""
    work: NDArray[np.float64] = (load / np.bincount(placement.ravel()))[placement].sum(1)
    return work


def balance(
    placement: ExpertPlacement, load: ExpertLoad, nodes: Sequence[int], groups: int = 1
) -> ExpertPlacement:
    """A better placement that differs in few slots, or the same one.

    `nodes` numbers each rank's node from 0. A token picks its experts from a few of the `groups`, so
    it goes to few nodes if each group is on one.
    """
    held = np.zeros((len(placement), len(load)), bool)
    np.put_along_axis(held, placement, True, axis=1)
    best = _into_slots(_spread(held, load, placement.shape[1]), placement)
    by_node = _spread_within_nodes(held, load, placement.shape[1], np.array(nodes), groups)
    if by_node is not None:
        local = _into_slots(by_node, placement)
        if rank_work(local, load).max() <= rank_work(best, load).max() * (1 + _PRICE_OF_LOCALITY):
            best = local
    is_better = rank_work(best, load).max() < rank_work(placement, load).max() * (1 - _WORTH_MOVING)
    return best if is_better else placement


def moves_between(old: ExpertPlacement, new: ExpertPlacement, nodes: Sequence[int]) -> list[ExpertMove]:
    """In the order of their targets. A copy comes from the same node if it can, then from the least asked rank."""
    moves, asked = [], Counter[int]()
    for rank, number in np.argwhere(old != new).tolist():
        holders = [ExpertSlot(*slot) for slot in np.argwhere(old == new[rank, number]).tolist()]
        source = min((nodes[slot.rank] != nodes[rank], asked[slot.rank], slot) for slot in holders)[-1]
        asked[source.rank] += 1
        moves.append(ExpertMove(source, ExpertSlot(rank, number)))
    return moves


def _spread_within_nodes(
    held: _Holds, load: ExpertLoad, slots: int, nodes: NDArray[np.int64], groups: int
) -> _Holds | None:
    """Spreads the groups over the nodes, then each node's experts over its ranks. None if they do not divide."""
    sizes = np.bincount(nodes)
    if len(sizes) == 1 or groups % len(sizes) or sizes.min() != sizes.max() or slots * len(sizes) > len(load):
        return None
    on_node = np.stack([held[nodes == node].any(0) for node in range(len(sizes))])
    mostly_on_node = on_node.reshape(len(sizes), groups, -1).mean(2) > 0.5
    node_groups = _spread(mostly_on_node, load.reshape(groups, -1).sum(1), groups // len(sizes))
    holds = np.zeros_like(held)
    for node, own_groups in enumerate(node_groups):
        experts = own_groups.repeat(len(load) // groups)
        block = np.ix_(nodes == node, experts)
        holds[block] = _spread(held[block], load[experts], slots)
    return holds


def _spread(held: _Holds, load: ExpertLoad, slots: int) -> _Holds:
    """Gives every rank `slots` experts, starting from those that it has."""
    copies = _count_copies(load, len(held), slots)
    share = load / copies
    holds = held.copy()
    for expert in np.flatnonzero(holds.sum(0) > copies):
        holders = np.flatnonzero(holds[:, expert])
        lightest_first = holders[np.argsort(_work(holds[holders], share), kind="stable")]
        holds[lightest_first[copies[expert] :], expert] = False
    for row in holds:
        row[np.flatnonzero(row)[slots:]] = False
    missing = np.repeat(np.arange(len(load)), copies - holds.sum(0))
    for expert in missing[np.argsort(-share[missing], kind="stable")]:
        _add_copy(holds, expert, share, slots)
    while _relieve_busiest(holds, share):
        pass
    return holds


def _count_copies(load: ExpertLoad, ranks: int, slots: int) -> NDArray[np.int64]:
    copies = np.ones(len(load), np.int64)
    for _ in range(ranks * slots - len(load)):
        copies[np.where(copies < ranks, load / copies, -1).argmax()] += 1
    return copies


def _add_copy(holds: _Holds, expert: int, share: ExpertLoad, slots: int) -> None:
    work, has_room, lacks_it = _work(holds, share), holds.sum(1) < slots, ~holds[:, expert]
    if (has_room & lacks_it).any():
        rank = np.where(has_room & lacks_it, work, np.inf).argmin()
    else:  # a full rank makes room, by passing an expert to one that has some
        rank, roomy = np.where(lacks_it, work, np.inf).argmin(), has_room.argmax()
        passed = (holds[rank] & ~holds[roomy]).argmax()
        holds[rank, passed], holds[roomy, passed] = False, True
    holds[rank, expert] = True


def _relieve_busiest(holds: _Holds, share: ExpertLoad) -> bool:
    """Makes the best swap of an expert on the busiest rank with one elsewhere, if any is worth it."""
    work = _work(holds, share)
    busiest = work.argmax()
    own = np.flatnonzero(holds[busiest])
    ranks, theirs = np.nonzero(holds & ~holds[busiest])
    shift = share[own, None] - share[theirs]  # [own, theirs]
    peak = np.maximum(work[busiest] - shift, work[ranks] + shift)
    peak[holds[ranks][:, own].T] = np.inf
    if not peak.size or peak.min() >= work[busiest] * (1 - _WORTH_A_SWAP):
        return False
    mine, other = np.unravel_index(peak.argmin(), peak.shape)
    pair = [own[mine], theirs[other]]
    holds[busiest, pair], holds[ranks[other], pair] = (False, True), (True, False)
    return True


def _work(holds: _Holds, share: ExpertLoad) -> NDArray[np.float64]:
    """Not a matrix product, whose rounding may differ from one rank's CPU to another's."""
    work: NDArray[np.float64] = (holds * share).sum(1)
    return work


def _into_slots(holds: _Holds, old: ExpertPlacement) -> ExpertPlacement:
    """An expert that stays on its rank stays in its slot."""
    new = old.copy()
    for row, wanted in zip(new, holds, strict=True):
        row[~wanted[row]] = np.setdiff1d(np.flatnonzero(wanted), row)
    return new


_HALVED_BY = 500_000  # choices of an expert, in one layer


class LayerLoad(NamedTuple):
    tokens: NDArray[np.float64]  # [experts]
    work: NDArray[np.float64]  # [ranks]: the same tokens, by where they went


ExpertTally = Mapping[int, LayerLoad]  # by the layer's number: the tokens that one rank has routed


class RecentLoad:
    """Old tokens fade as new ones come, so an idle group keeps its last picture."""

    def __init__(self) -> None:
        self._layers: dict[int, LayerLoad] = {}

    def add(self, tallies: Iterable[ExpertTally | None]) -> ExpertReport | None:
        """Takes what each rank has counted since it was last asked. None if no rank has experts."""
        for tally in tallies:
            for number, new in (tally or {}).items():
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
    """What is kept of a layer's earlier counts when these are added."""
    return float(_HALVED_BY / (_HALVED_BY + new_tokens.sum()))


def imbalance(work: NDArray[np.float64]) -> float:
    """work: [layers, ranks]. Every layer waits for its own busiest rank. 0 if there was no work."""
    mean = work.mean(1).sum()
    return float(work.max(1).sum() / mean) if mean else 0.0
