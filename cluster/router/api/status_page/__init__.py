"""The status page: static files, and the JSON that they poll. The JSON's shape is private to the page."""

import asyncio
import json
import secrets
import time
from functools import partial
from importlib import resources
from pathlib import PurePath
from typing import Any

from aiohttp import web
from prometheus_client import CollectorRegistry

from crossfeed import Status
from crossfeed._results import read
from crossfeed.cluster.router.frontend.deployments import Deployments
from crossfeed.proto.admin_pb2 import GetStatusResponse

_ROUTER = secrets.token_hex(8)  # tells this process's counters from another's
_CONTENT_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    # With trusted types required and none defined, the browser refuses to turn any string into markup.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


def routes(deployments: Deployments) -> list[web.RouteDef]:
    """Only `/status` says anything about the cluster, so only it needs a key."""
    found = [web.get("/status", partial(_snapshot, deployments))]
    for file in resources.files(__name__).iterdir():
        if content_type := _CONTENT_TYPES.get(PurePath(file.name).suffix):
            path = "/" if file.name == "index.html" else f"/static/{file.name}"
            found.append(web.get(path, partial(_file, file.read_bytes(), content_type)))
    return found


async def _file(body: bytes, content_type: str, request: web.Request) -> web.Response:
    return web.Response(body=body, content_type=content_type, charset="utf-8", headers=_HEADERS)


async def _snapshot(deployments: Deployments, request: web.Request) -> web.Response:
    named = deployments.by_name()
    deployment = named.get(request.query.get("model", "")) or next(iter(deployments))
    status = deployments.status(deployment.address)
    measured = {
        "router": _ROUTER + deployment.address,
        "time": time.monotonic(),
        "ready": [each.backend.ready for each in deployments],
        **_totals(deployment.metrics.registry),
    }
    # A large cluster's status takes longer to write than streams should wait.
    text = await asyncio.to_thread(_as_json, status, request.query.get("experts"), measured)
    return web.Response(text=text, content_type="application/json", headers=_HEADERS)


def _totals(registry: CollectorRegistry) -> dict[str, Any]:
    """A deployment's counters and histograms, summed over their labels. The page takes the differences."""
    totals: dict[str, float] = {}
    buckets: dict[str, dict[str, float]] = {}
    for family in registry.collect():
        for sample in family.samples if family.type in ("counter", "histogram") else ():
            name = sample.name.removeprefix("crossfeed_")
            sums, key = (
                (buckets.setdefault(name, {}), sample.labels["le"])
                if "le" in sample.labels
                else (totals, name)
            )
            sums[key] = sums.get(key, 0) + sample.value
    return {"totals": totals, "buckets": buckets}


def _as_json(message: GetStatusResponse, wanted_group: str | None, measured: dict[str, Any]) -> str:
    """Expert loads are most of a status, and the page shows one group's at a time."""
    status = read(Status, message)
    loads = {group.name: group.expert_load for group in status.groups if group.expert_load}
    shown = wanted_group if wanted_group in loads else next(iter(loads), None)
    experts = {
        "groups": list(loads),
        "group": shown,
        "layers": [each.tokens for each in loads.get(shown or "", [])],
    }
    for load in loads.values():
        load.clear()
    document = {"status": status, "experts": experts, **measured}
    return json.dumps(document, default=lambda part: {name: getattr(part, name) for name in part.__slots__})
