"""Tracks each call from its arrival to its end, on either server: for the log, the trace, and a router's drain."""

import asyncio
import logging
import math
import re
import time
import traceback
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress

from crossfeed.cluster.router.api.tracing import start_tracer
from crossfeed.cluster.router.frontend.parent_request import ParentRequest
from crossfeed.core.errors import ErrorCode, RequestError
from crossfeed.proto import inference_pb2 as pb

_log = logging.getLogger("crossfeed.requests")
_UNSAFE = re.compile(r"[^\w.,:/(){}-]", re.ASCII)  # in a log line


def to_request_error(error: Exception, parent: ParentRequest) -> RequestError:
    """Hides an internal error from the client. It is logged without its message, which may quote a prompt."""
    if isinstance(error, RequestError):
        return error
    stack = "".join(traceback.format_tb(error.__traceback__))
    fields = {"request_id": parent.request_id}
    _log.error("a request failed with %s at\n%s", type(error).__name__, stack, extra={"fields": fields})
    return RequestError(
        f"internal error; the router's log has more under {parent.request_id}", ErrorCode.INTERNAL
    )


def drop_frames(failure: RequestError) -> None:
    """Frees the refused request now. The error's frames hold it, in cycles that only a collection would find."""
    failure.__traceback__ = failure.__context__ = failure.__cause__ = None


def retry_milliseconds(failure: RequestError) -> int | None:
    """The retry hint. An overload always has one, since that tells a client that it will pass."""
    if failure.retry_seconds is None:
        return 1000 if failure.code is ErrorCode.RESOURCE_EXHAUSTED else None
    return math.ceil(failure.retry_seconds * 1000)


class RequestTracker:
    def __init__(self) -> None:
        self._tracer = start_tracer()
        self._open: set[asyncio.Timeout] = set()
        self._busy = 0
        self._idle = asyncio.Event()
        self._idle.set()
        self._aborting = False

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Makes a drain wait, for at most its time."""
        self._busy += 1
        self._idle.clear()
        try:
            yield
        finally:
            self._busy -= 1
            if not self._busy:
                self._idle.set()

    @asynccontextmanager
    async def track(
        self, name: str, parent: ParentRequest, headers: Mapping[str, str]
    ) -> AsyncIterator[None]:
        """Wraps a call. Raises only RequestError or, if the client left, ConnectionError or CancelledError."""
        outcome, timeout = "cancelled", asyncio.timeout(0 if self._aborting else None)
        try:
            async with timeout:
                self._open.add(timeout)
                with self.busy():
                    yield
            outcome = "ok"
        except ConnectionError:
            raise
        except Exception as error:
            shutdown = RequestError("this router is shutting down", ErrorCode.UNAVAILABLE)
            failure = shutdown if timeout.expired() else to_request_error(error, parent)
            self.record_refusal(name, parent, headers, failure)
            raise failure from None
        finally:
            self._open.discard(timeout)
            if not parent.is_recorded:
                self._record(name, parent, headers, {"outcome": outcome})

    def record_refusal(
        self, name: str, parent: ParentRequest, headers: Mapping[str, str], failure: RequestError
    ) -> None:
        """Counts, logs and traces a failed call, once. The message is left out, since it may quote the request."""
        if parent.is_recorded:
            return
        if not parent.is_counted and (failure.is_client_error or "AdminService" not in name):
            parent.metrics.requests.labels("invalid" if failure.is_client_error else "error").inc()
        if failure.code is ErrorCode.RESOURCE_EXHAUSTED and not parent.is_counted:
            parent.metrics.rejections.inc()
        param = {"param": _for_log(failure.param)} if failure.param else {}
        self._record(name, parent, headers, {"outcome": failure.code.lower(), **param})

    def _record(
        self, name: str, parent: ParentRequest, headers: Mapping[str, str], outcome: dict[str, str]
    ) -> None:
        parent.is_recorded = True
        if not (self._tracer or _log.isEnabledFor(logging.INFO)):
            return
        name = name if name == "(no route)" else _for_log(name)
        fields = {"request_id": parent.request_id, "call": name, **outcome, **_log_fields(parent)}
        if self._tracer:
            fields["trace_id"] = self._tracer.record(name, parent, headers, fields)
        _log.info("request", extra={"fields": fields})

    async def wait_until_idle(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._idle.wait()

    def abort_all(self) -> None:
        """Ends the open calls, and all later ones, with UNAVAILABLE."""
        self._aborting = True
        for timeout in self._open:
            if not timeout.expired():
                timeout.reschedule(0)

    async def close(self) -> None:
        if self._tracer:
            await asyncio.to_thread(self._tracer.close)


def _for_log(name: str) -> str:
    """Makes a path or field name that a client chose harmless in a log line."""
    return _UNSAFE.sub("_", name[:128])


def _log_fields(parent: ParentRequest) -> dict[str, str | float]:
    """A call's timings and token counts. Of several choices, the route is the slowest choice's."""
    fields: dict[str, str | float] = {"seconds": round(time.monotonic() - parent.arrived_at, 4)}
    if parent.caller.tenant.name:
        fields["tenant"] = parent.caller.tenant.name
    if parent.model:
        fields["model"] = parent.model.names[0]
    if parent.resume:
        fields["resumed"] = True
    if not parent.summaries:
        return fields
    last = parent.summaries[-1]
    if last.finish_reason:
        fields["finish_reason"] = (
            pb.FinishReason.Name(last.finish_reason).removeprefix("FINISH_REASON_").lower()
        )
    prompts = [parent.prompt_usage(prompt) for prompt in range(len(parent.children) // parent.n)]
    return fields | {
        "prompt_tokens": sum(tokens for tokens, _ in prompts),
        "cached_tokens": sum(cached for _, cached in prompts),
        "completion_tokens": sum(summary.usage.completion_tokens for summary in parent.summaries),
        "first_token_seconds": round(last.first_token_seconds, 4),
        "queue_seconds": round(last.route.queue_seconds, 4),
        "prefill_seconds": round(last.route.prefill_seconds, 4),
        "kv_transfer_seconds": round(last.route.kv_transfer_seconds, 4),
        "prefill_replica": last.route.prefill_replica,
        "decode_replica": last.route.decode_replica,
        "failovers": sum(summary.route.failovers for summary in parent.summaries),
    }
