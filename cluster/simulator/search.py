"""Searches for the cheapest fixed layouts that meet the targets: one disaggregated, and one colocated."""

import logging
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import NamedTuple

from crossfeed.cluster.autoscaler.slo import ALLOWED_MISSES
from crossfeed.cluster.deployment import Deployment
from crossfeed.cluster.simulator.hardware import Hardware, roles_in_use
from crossfeed.cluster.simulator.simulation import Outcome, Simulation
from crossfeed.cluster.traces.trace import Trace
from crossfeed.core.errors import SetupError
from crossfeed.core.layout import Layout

log = logging.getLogger(__name__)

_MAX_GPUS = 1024
_EXCERPT_SECONDS, _EXCERPT_REQUESTS = 120.0, 5000  # of each, and of all together


class Pool(NamedTuple):
    groups: int
    layout: Layout

    @property
    def ranks(self) -> int:
        return self.groups * self.layout.ranks


_Pair = tuple[Pool, Pool]  # prefill and decode


class Cheapest(NamedTuple):
    colocated: Outcome | None
    split: Outcome | None
    max_gpus: int

    @property
    def best(self) -> Outcome | None:
        """The cheaper of the two; colocated if they are equal."""
        return min(
            filter(None, (self.colocated, self.split)), key=lambda found: found.peak_gpus, default=None
        )

    @property
    def verdict(self) -> str:
        colocated, split = (found.peak_gpus if found else None for found in (self.colocated, self.split))
        if colocated is None and split is None:
            return f"No fixed layout of up to {self.max_gpus} GPUs meets the targets."
        if colocated is None:
            return f"Splitting pays: it meets the targets on {split} GPUs, and no colocated layout does."
        if split is None:
            return f"Splitting does not pay: colocated groups meet the targets on {colocated} GPUs, and no split does."
        pays = "pays" if split < colocated else "does not pay"
        return f"Splitting {pays}: it needs {split} GPUs, and colocated groups need {colocated}."


class Search:
    """Assumes that one more group never hurts. A run stops as soon as it has missed too many requests."""

    def __init__(self, deployment: Deployment, trace: Trace, hardware: Hardware) -> None:
        self._deployment, self._trace, self._hardware = deployment, trace, hardware
        self._max_gpus = deployment.autoscaling.max_gpus or _MAX_GPUS
        own = list(dict.fromkeys(deployment.section(role).layout for role in roles_in_use(deployment)))
        self._layouts = [*own, *hardware.alternatives(own)]
        self._decode_layouts = [layout for layout in self._layouts if layout.cp_size == 1]
        self._runs: dict[_Pair, Outcome] = {}

    def cheapest(self) -> Cheapest:
        colocated, split = (pair and self._run(*pair) for pair in self._cheapest_pairs())
        return Cheapest(colocated, split, self._max_gpus)

    def _cheapest_pairs(self) -> list[_Pair | None]:
        """A long trace is searched in excerpts, and only the neighbours of what they give are run on all of it."""
        excerpts = self._trace.excerpts(
            _EXCERPT_SECONDS, every=len(self._trace.requests) // _EXCERPT_REQUESTS
        )
        if _EXCERPT_REQUESTS / 2 < len(excerpts.requests) < len(self._trace.requests) / 2:
            estimates = Search(self._deployment, excerpts, self._hardware)._cheapest_pairs()
            return [estimate and self._settle(estimate) for estimate in estimates]
        none = Pool(0, self._layouts[0])
        colocated = self._smallest(self._decode_layouts, partial(self._meets, none), 1, self._max_gpus)
        return [colocated and (none, colocated), self._cheapest_split(colocated)]

    def _settle(self, pair: _Pair) -> _Pair | None:
        while not self._meets(*pair):
            if pair[0].ranks + pair[1].ranks > self._max_gpus:
                return None
            larger = _neighbours(pair, +1)
            pair = next((other for other in larger if self._meets(*other)), (larger[0][0], larger[-1][1]))
        while smaller := next((other for other in _neighbours(pair, -1) if self._meets(*other)), None):
            pair = smaller
        return pair

    def _cheapest_split(self, colocated: Pool | None) -> _Pair | None:
        """Sizes decode beside an ample prefill. Then adds decode groups for as long as that saves GPUs in all."""
        if (best := self._ample_split(colocated)) is None:
            return None
        prefill, decode = best
        beside_ample = partial(self._meets, prefill)
        decode = (
            self._smallest(self._decode_layouts, beside_ample, decode.groups // 2, decode.ranks) or decode
        )
        while True:
            room = best[0].ranks + best[1].ranks - decode.ranks - 1
            smaller = self._smallest(self._layouts, partial(self._meets, decode=decode), prefill.groups, room)
            if smaller is None:
                return best
            best, prefill = (smaller, decode), smaller
            decode = decode._replace(groups=decode.groups + 1)

    def _ample_split(self, colocated: Pool | None) -> _Pair | None:
        """Any split that meets the targets: in equal halves, or else in some division of all the GPUs."""
        if colocated and self._meets(colocated, colocated):
            return colocated, colocated
        half = self._smallest(
            self._layouts, lambda pool: self._meets(pool, self._to_decode(pool)), 1, self._max_gpus // 2
        )
        if half:
            return half, self._to_decode(half)
        for prefill, decode in product(self._layouts, self._decode_layouts):
            most = (self._max_gpus - prefill.ranks) // decode.ranks
            for groups in (
                sorted({-(-most * eighths // 8) for eighths in range(1, 9)} | {1}) if most > 0 else ()
            ):
                pair = (
                    Pool((self._max_gpus - groups * decode.ranks) // prefill.ranks, prefill),
                    Pool(groups, decode),
                )
                if self._meets(*pair):
                    return pair
        return None

    def _to_decode(self, pool: Pool) -> Pool:
        """As many ranks, in a layout that decode can have."""
        layout = pool.layout if pool.layout in self._decode_layouts else self._decode_layouts[0]
        return Pool(-(-pool.ranks // layout.ranks), layout)

    def _smallest(
        self, layouts: list[Layout], suffices: Callable[[Pool], bool], estimate: int, max_ranks: int
    ) -> Pool | None:
        best: Pool | None = None
        for layout in layouts:
            max_groups = (best.ranks - 1 if best else max(max_ranks, 0)) // layout.ranks
            low, high = 0, max_groups if best else min(max(estimate, 1), max_groups)
            while low < max_groups and not suffices(Pool(high, layout)):
                low, high = high, min(2 * high, max_groups)
            if low == max_groups:
                continue
            while high - low > 1:
                middle = (low + high) // 2
                low, high = (low, middle) if suffices(Pool(middle, layout)) else (middle, high)
            best = Pool(high, layout)
        return best

    def _meets(self, prefill: Pool, decode: Pool) -> bool:
        within = prefill.ranks + decode.ranks <= self._max_gpus
        return within and (outcome := self._run(prefill, decode)) is not None and outcome.meets_targets

    def _fixed(self, prefill: Pool, decode: Pool) -> Deployment:
        fixed = with_policy(self._deployment, "fixed")
        asked = fixed.router.remote_prefill
        routing = "never" if not prefill.groups else "auto" if asked == "never" else asked
        return fixed.model_copy(
            update={
                "prefill": fixed.prefill.with_layout(prefill.layout, prefill.groups),
                "decode": fixed.decode.with_layout(decode.layout, decode.groups),
                "router": fixed.router.model_copy(update={"remote_prefill": routing}),
            }
        )

    def _run(self, prefill: Pool, decode: Pool) -> Outcome | None:
        """None if a layout does not fit its role."""
        if (prefill, decode) not in self._runs:
            fixed = self._fixed(prefill, decode)
            try:
                simulation = Simulation(fixed, self._trace, self._hardware)
            except SetupError:
                return None
            outcome = self._runs[prefill, decode] = simulation.run(ALLOWED_MISSES * len(self._trace.requests))
            verdict = "meets" if outcome.meets_targets else "misses"
            log.info("%s %s the targets on %d requests", flags(fixed), verdict, len(outcome.arrivals))
        return self._runs[prefill, decode]


def with_policy(deployment: Deployment, policy: str) -> Deployment:
    return deployment.model_copy(
        update={"autoscaling": deployment.autoscaling.model_copy(update={"policy": policy})}
    )


def flags(deployment: Deployment) -> str:
    """As `serve` takes them."""
    sections = {"prefill": deployment.prefill, "decode": deployment.decode}
    words = [f"--{role} {f'{s.groups}x{s.ranks}' if s.groups else 0}" for role, s in sections.items()]
    for role, section in sections.items():
        for key in ("tensor_parallel", "pipeline_parallel", "context_parallel"):
            words += [f"--set {role}.{key}={getattr(section, key)}"] * (
                section.groups and getattr(section, key) > 1
            )
    return " ".join(words)


def _neighbours(pair: _Pair, change: int) -> list[_Pair]:
    """The pairs with one role's groups changed. No role appears or disappears."""
    prefill, decode = (pool._replace(groups=pool.groups + change) for pool in pair)
    changed = [(prefill, pair[1])] * (min(prefill.groups, pair[0].groups) > 0)
    return changed + [(pair[0], decode)] * (decode.groups > 0)
