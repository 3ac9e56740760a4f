"""Follows each call from its arrival to its end, on either server: for the log, the trace, and a router's drain."""

import asyncio
import logging
import math
import time
import traceback
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress

from crossfeed.cluster.router.api.tracing import start_traces
from crossfeed.cluster.router.frontend.job import REQUEST_ID, Visit
from crossfeed.core.errors import ErrorCode, RequestError
from crossfeed.proto import inference_pb2 as pb

_log = logging.getLogger("crossfeed.requests")


def new_visit(headers: Mapping[str, str]) -> Visit:
    given = headers.get("x-request-id", "")
    return Visit(given) if REQUEST_ID.fullmatch(given) else Visit()


def for_client(error: Exception, visit: Visit) -> RequestError:
    """A fault of ours goes to the log, without its message, which may quote a prompt."""
    if isinstance(error, RequestError):
        return error
    stack = "".join(traceback.format_tb(error.__traceback__))
    fields = {"request_id": visit.request_id}
    _log.error("a request failed with %s at\n%s", type(error).__name__, stack, extra={"fields": fields})
    return RequestError(
        f"internal error; the router's log has more under {visit.request_id}", ErrorCode.INTERNAL
    )


def retry_milliseconds(failure: RequestError) -> int | None:
    """Lack of room always passes, which a client can tell only by this hint."""
    if failure.retry_seconds is None:
        return 1000 if failure.code is ErrorCode.RESOURCE_EXHAUSTED else None
    return math.ceil(failure.retry_seconds * 1000)


class RequestTracker:
    def __init__(self) -> None:
        self._traces = start_traces()
        self._open: set[asyncio.Timeout] = set()
        self._idle = asyncio.Event()
        self._idle.set()
        self._cut_off = False

    @asynccontextmanager
    async def follow(self, name: str, visit: Visit, headers: Mapping[str, str]) -> AsyncIterator[None]:
        """Lets only RequestError out, or what says that the client left: ConnectionError and cancellation."""
        outcome, cutter = "cancelled", asyncio.timeout(0 if self._cut_off else None)
        try:
            async with cutter:
                self._open.add(cutter)
                self._idle.clear()
                yield
            outcome = "ok"
        except ConnectionError:
            raise
        except Exception as error:
            shutdown = RequestError("this router is shutting down", ErrorCode.UNAVAILABLE)
            failure = shutdown if cutter.expired() else for_client(error, visit)
            outcome = failure.code.lower()
            raise failure from None
        finally:
            self._open.discard(cutter)
            if not self._open:
                self._idle.set()
            self.record(name, visit, headers, outcome)

    def record(self, name: str, visit: Visit, headers: Mapping[str, str], outcome: str) -> None:
        """Only the outcome's name is kept, since an error's message may quote the request."""
        if not (self._traces or _log.isEnabledFor(logging.INFO)):
            return
        fields = {"request_id": visit.request_id, "call": name, "outcome": outcome, **_figures(visit)}
        if self._traces:
            fields["trace_id"] = self._traces.record(name, visit, headers, fields)
        _log.info("request", extra={"fields": fields})

    async def wait_until_idle(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._idle.wait()

    def cut_off(self) -> None:
        """Ends the open calls, and all later ones, with UNAVAILABLE."""
        self._cut_off = True
        for cutter in self._open:
            if not cutter.expired():
                cutter.reschedule(0)

    async def close(self) -> None:
        if self._traces:
            await asyncio.to_thread(self._traces.close)


def _figures(visit: Visit) -> dict[str, str | float]:
    """Of several choices, the route is the slowest one's."""
    figures: dict[str, str | float] = {"seconds": round(time.monotonic() - visit.arrived, 4)}
    if visit.resumed:
        figures["resumed"] = True
    if not visit.summaries:
        return figures
    last = visit.summaries[-1]
    if last.finish_reason:
        figures["finish_reason"] = (
            pb.FinishReason.Name(last.finish_reason).removeprefix("FINISH_REASON_").lower()
        )
    return figures | {
        "prompt_tokens": last.usage.prompt_tokens,
        "cached_tokens": last.usage.cached_tokens,
        "completion_tokens": sum(summary.usage.completion_tokens for summary in visit.summaries),
        "first_token_seconds": round(last.first_token_seconds, 4),
        "queue_seconds": round(last.route.queue_seconds, 4),
        "prefill_seconds": round(last.route.prefill_seconds, 4),
        "kv_transfer_seconds": round(last.route.kv_transfer_seconds, 4),
        "prefill_replica": last.route.prefill_replica,
        "decode_replica": last.route.decode_replica,
        "failovers": sum(summary.route.failovers for summary in visit.summaries),
    }
