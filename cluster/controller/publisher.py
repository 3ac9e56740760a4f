"""Tells routers what the cluster looks like, and hears what they have to report."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from typing import Any

import grpc

from crossfeed.core.protocol.heartbeat import TrafficReport
from crossfeed.proto import control_pb2 as pb
from crossfeed.proto.control_pb2_grpc import ControllerServiceServicer

_PIECE_BYTES = 2**20
_SILENCE_SECONDS = 10.0  # a router that has not reported for this long is not waited for


class _Watcher:
    def __init__(self) -> None:
        self.report = pb.RouterReport()
        self.heard_at = time.monotonic()
        self.news = asyncio.Event()
        self.has_left = False


class Publisher(ControllerServiceServicer):
    def __init__(self, on_report: Callable[[str, TrafficReport | None], None]) -> None:
        self.view = pb.ClusterView()
        self._on_report = on_report
        self._watchers: set[_Watcher] = set()

    def publish(self, view: pb.ClusterView) -> None:
        view.version = self.view.version
        if view != self.view:
            view.version = max(self.view.version + 1, time.time_ns() // 1000)  # above an earlier controller's
            self.view = view
            for watcher in self._watchers:
                watcher.news.set()

    def all_have_seen(self, version: int) -> bool:
        return all(watcher.report.version >= version or watcher.has_left for watcher in self._heard())

    def is_in_use(self, model: str) -> bool:
        return any(watcher.report.requests.get(model) for watcher in self._heard())

    async def Watch(
        self, reports: AsyncIterator[pb.RouterReport], context: object
    ) -> AsyncIterator[pb.ClusterView]:
        watcher = _Watcher()
        self._watchers.add(watcher)
        listener = asyncio.create_task(self._listen(reports, watcher))
        listener.add_done_callback(lambda _: watcher.news.set())
        try:
            while not listener.done():
                watcher.news.clear()
                yield self.view
                await watcher.news.wait()
        finally:
            listener.cancel()
            # Its streams may go on, there or on another router, before any report shows them again.
            watcher.has_left = True
            asyncio.get_running_loop().call_later(_SILENCE_SECONDS, self._watchers.discard, watcher)

    async def FetchFiles(
        self, request: pb.FetchFilesRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> AsyncIterator[pb.FilePiece]:
        folders = {model.id: Path(model.folder) for model in self.view.models}
        if request.model not in folders:
            await context.abort(grpc.StatusCode.NOT_FOUND, "that model is no longer served")
        for piece in _pieces(folders[request.model]):
            yield piece

    async def _listen(self, reports: AsyncIterator[pb.RouterReport], watcher: _Watcher) -> None:
        async for report in reports:
            watcher.report, watcher.heard_at = report, time.monotonic()
            values: list[Any] = [getattr(report.traffic, name) for name in TrafficReport._fields]
            self._on_report(str(id(watcher)), TrafficReport(*values) if report.HasField("traffic") else None)

    def _heard(self) -> list[_Watcher]:
        now = time.monotonic()
        return [watcher for watcher in self._watchers if now - watcher.heard_at < _SILENCE_SECONDS]


def _pieces(folder: Path) -> Iterator[pb.FilePiece]:
    for path in (*folder.glob("*.json"), *folder.glob("*.jinja")):
        if not path.name.endswith(".index.json"):
            content = path.read_bytes()
            for start in range(0, len(content) or 1, _PIECE_BYTES):
                yield pb.FilePiece(name=path.name, content=content[start : start + _PIECE_BYTES])
