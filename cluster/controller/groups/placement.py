"""A group's reservation on Ray's nodes. These calls block while Ray's head is away."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple

import ray
from ray._private import state
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from crossfeed.cluster.planning.devices import RankResources, order_by_node


class Spot(NamedTuple):
    node: str
    options: dict[str, Any]  # that put an actor there


def reserve(name: str, need: RankResources, suspects: Collection[str]) -> PlacementGroup:
    """Returns at once. A reservation that waits is what makes Ray's autoscaler bring nodes."""
    release(name)  # an earlier controller may have died in the middle of this
    selectors = None
    # Where the others have too little room, as many are avoided as can be.
    avoided: list[str] = []
    for node in sorted(suspects):
        avoided += [node] * _fits_without(need, [*avoided, node])
    if avoided:
        selectors = [{"ray.io/node-id": f"!in({','.join(avoided)})"}] * need.bundles
    reservation: PlacementGroup = ray.util.placement_group(
        [{need.resource: need.bundle_size}] * need.bundles,
        strategy="PACK",
        name=name,
        lifetime="detached",
        bundle_label_selector=selectors,
    )
    return reservation


def spots(reservation: PlacementGroup, need: RankResources) -> list[Spot] | None:
    """One for each rank, in order, or None while Ray has not found room."""
    table = ray.util.placement_group_table(reservation)
    if table["state"] != "CREATED":
        return None
    nodes: dict[int, str] = table["bundles_to_node_id"]
    amounts = {"num_cpus": 0, f"num_{need.resource.lower()}s": need.share}
    return [
        Spot(
            nodes[bundle],
            {**amounts, "scheduling_strategy": PlacementGroupSchedulingStrategy(reservation, bundle)},
        )
        for bundle in order_by_node(nodes)
        for _ in range(need.layout.tp_size)
    ]


def explain_shortage(need: RankResources) -> str:
    free = sorted(_free_by_node(need.resource).values(), reverse=True)
    return (
        f"it needs {need.bundles} x {need.bundle_size:g} {need.resource}, each on one node, and Ray's nodes "
        f"have {', '.join(f'{amount:g}' for amount in free[:16] if amount) or 'none'} free"
    )


def release(name: str) -> None:
    """Ray ends the actors in it."""
    with suppress(ValueError):
        ray.util.remove_placement_group(ray.util.get_placement_group(name))


def reserved_names(prefix: str) -> list[str]:
    tables = ray.util.placement_group_table().values()
    return [
        table["name"] for table in tables if table["name"].startswith(prefix) and table["state"] != "REMOVED"
    ]


def draining_nodes() -> set[str]:
    return set(state.state.get_draining_nodes())


def _free_by_node(resource: str) -> dict[str, float]:
    available = state.available_resources_per_node()  # type: ignore[no-untyped-call]
    return {node: resources.get(resource, 0) for node, resources in available.items()}


def _fits_without(need: RankResources, nodes: Collection[str]) -> bool:
    free = _free_by_node(need.resource)
    return (
        sum(int(free[node] / need.bundle_size + 1e-6) for node in free if node not in nodes) >= need.bundles
    )
