"""Keeps work that grows with a request off the event loop, which every stream shares."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, TypeVar

_Result = TypeVar("_Result")

_INLINE_BYTES = 2048  # under half a millisecond, which is not worth a thread
_SHORT_BYTES = 2**18

CURRENT_TENANT: ContextVar[str] = ContextVar("tenant", default="")  # of the call that the task serves


class _FairExecutor:
    """Serves tenants round-robin, so that one's backlog of long prompts does not delay another's."""

    def __init__(self, threads: int, name: str) -> None:
        self._threads = ThreadPoolExecutor(threads, name)
        self._lock = threading.Lock()
        self._waiting: dict[str, deque[tuple[Callable[[], Any], Future[Any]]]] = {}  # the next tenant first

    def submit(self, tenant: str, work: Callable[[], _Result]) -> Future[_Result]:
        future: Future[_Result] = Future()
        with self._lock:
            self._waiting.setdefault(tenant, deque()).append((work, future))
        self._threads.submit(self._run_next)
        return future

    def _run_next(self) -> None:
        with self._lock:
            tenant = next(iter(self._waiting))
            backlog = self._waiting.pop(tenant)
            work, future = backlog.popleft()
            if backlog:
                self._waiting[tenant] = backlog
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:  # a panic in a Rust library is no Exception
                future.set_exception(error)
                del work, future  # or the error's traceback would keep the request in a cycle


# Huge requests wait only for each other. Few threads, since each takes turns at the GIL with the loop.
_SHORT = _FairExecutor(2, "short-work")
_LONG = _FairExecutor(1, "long-work")


async def run_in_thread_if_large(size: int, work: Callable[[], _Result]) -> _Result:
    """Runs `work`, inline if it is small. `size` is about the bytes that `work` reads or writes."""
    if size <= _INLINE_BYTES:
        return work()
    executor = _SHORT if size <= _SHORT_BYTES else _LONG
    return await asyncio.wrap_future(executor.submit(CURRENT_TENANT.get(), work))
