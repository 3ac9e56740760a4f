"""Ray placement groups, one for each group. These calls block while Ray's head is unreachable."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple

import ray
from ray._private import state
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from crossfeed.cluster.planning.rank_placement import RankResources, order_by_node


class RankPlacement(NamedTuple):
    node: str
    bundle: int
    options: dict[str, Any]  # Ray actor options that schedule a rank there


def reserve(
    name: str, need: RankResources, failing_nodes: Collection[str], excluded: Collection[str] = ()
) -> PlacementGroup:
    """Creates the placement group without waiting. A pending one makes Ray's autoscaler add nodes."""
    release(name)  # an earlier controller may have died in the middle of this
    selectors = None
    # Avoids as many of the failing nodes as the other nodes have room for.
    avoided = sorted(excluded)
    for node in sorted(failing_nodes):
        avoided += [node] * has_room(need, [*avoided, node])
    if avoided:
        selectors = [{"ray.io/node-id": f"!in({','.join(avoided)})"}] * need.bundles
    pg: PlacementGroup = ray.util.placement_group(
        [{need.resource: need.bundle_size}] * need.bundles,
        strategy="PACK",
        name=name,
        lifetime="detached",
        bundle_label_selector=selectors,
    )
    return pg


def rank_placements(pg: PlacementGroup, need: RankResources) -> list[RankPlacement] | None:
    """Returns a placement for each rank, by node, or None while the placement group is pending."""
    table = ray.util.placement_group_table(pg)
    if table["state"] != "CREATED":
        return None
    nodes: dict[int, str] = table["bundles_to_node_id"]
    bundles = order_by_node(nodes)
    return [
        _in_bundle(pg, bundle, nodes[bundle], need) for bundle in bundles for _ in range(need.bundle_ranks)
    ]


def same_place(name: str, bundle: int, node: str, need: RankResources) -> RankPlacement:
    """The placement of a rank's successor, in a placement group that exists."""
    return _in_bundle(ray.util.get_placement_group(name), bundle, node, need)


def _in_bundle(pg: PlacementGroup, bundle: int, node: str, need: RankResources) -> RankPlacement:
    amounts = {"num_cpus": 0, f"num_{need.resource.lower()}s": need.devices_per_rank}
    strategy = PlacementGroupSchedulingStrategy(pg, bundle)
    return RankPlacement(node, bundle, amounts | {"scheduling_strategy": strategy})


def raylet_addresses() -> dict[str, tuple[str, int]]:
    """Of the nodes that Ray takes to be alive."""
    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    return {
        node["NodeID"]: (node["NodeManagerAddress"], node["NodeManagerPort"])
        for node in nodes
        if node["Alive"]
    }


def has_room(need: RankResources, excluded: Collection[str]) -> bool:
    return need.fits(free_devices(need.resource, excluded))


def explain_shortage(need: RankResources, excluded: Collection[str] = ()) -> str:
    free, need = sorted(free_devices(need.resource, excluded), reverse=True), need._replace(tp_groups=1)
    amounts = ", ".join(f"{amount:g}" for amount in free[:16] if amount) or "none"
    return (
        f"it needs {need.bundles} x {need.bundle_size:g} {need.resource}, each on one node, "
        f"and Ray's {'other nodes' if excluded else 'nodes'} have {amounts} free"
    )


def node_sizes(resource: str) -> list[float]:
    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    return [node["Resources"].get(resource, 0) for node in nodes if node["Alive"]]


def free_devices(resource: str, excluded: Collection[str] = ()) -> list[float]:
    available = state.available_resources_per_node()  # type: ignore[no-untyped-call]
    return [amounts.get(resource, 0) for node, amounts in available.items() if node not in excluded]


def release(name: str) -> None:
    """Removes the placement group, which kills its actors."""
    with suppress(ValueError):
        ray.util.remove_placement_group(ray.util.get_placement_group(name))


def reserved_names(prefix: str) -> list[str]:
    tables = ray.util.placement_group_table().values()
    return [
        table["name"] for table in tables if table["name"].startswith(prefix) and table["state"] != "REMOVED"
    ]


def draining_nodes() -> set[str]:
    return set(state.state.get_draining_nodes())
