"""Reserves groups on two Ray nodes of three CPUs, and prints how many ranks in a row each node got.

A program of its own, since Ray must be joined before it is imported.
"""

import json
import sys
from itertools import groupby

from crossfeed.cluster.launch.ray_runtime import joined_ray
from crossfeed.cluster.planning.rank_placement import RankResources
from crossfeed.core.layout import Layout
from tests.support.serving import wait_for


def main():
    from crossfeed.cluster.controller.groups import placement

    def runs(layout):
        """Each reservation replaces the one before."""
        need = RankResources(layout, "CPU", devices_per_rank=1).filling_nodes(placement.node_sizes("CPU"))
        reservation = placement.reserve("group", need, ())
        ranks = wait_for(lambda: placement.rank_placements(reservation, need))
        return [len(list(run)) for _, run in groupby(rank.node for rank in ranks)]

    def shortage():
        text = placement.explain_shortage(RankResources(Layout(tp_size=2), "CPU", devices_per_rank=1))
        return "1, 1" in text and text  # the nodes' reports lag

    return {
        "data 3": runs(Layout(3)),
        "data 4": runs(Layout(4)),
        "data 5": runs(Layout(5)),
        "tensor 2 x data 2": runs(Layout(2, tp_size=2)),
        "then tensor 2": wait_for(shortage),
    }


if __name__ == "__main__":
    with joined_ray(sys.argv[1], "reservations"):
        print(json.dumps(main()))
