"""Reads and writes gRPC messages within the router's budgets."""

import asyncio
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import grpc
import psutil
from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import DecodeError

from crossfeed.cluster.router.frontend import budgets
from crossfeed.cluster.router.frontend.budgets import Reservation
from crossfeed.cluster.router.frontend.threadpool import run_in_thread_if_large
from crossfeed.cluster.tokenizer import limits
from crossfeed.core.errors import ErrorCode, RequestError

_Context = grpc.aio.ServicerContext[Any, Any]

_CONCURRENT_READS = 4
_POLL_SECONDS = 0.01
_SLOW_BYTES = 2**16  # in a poll
_QUICK_SECONDS = 0.02  # what arrives sooner is also quick to copy
_COPIER = ThreadPoolExecutor(1, "grpc-copy")
_REST_SECONDS_PER_BYTE = 1e-9  # about as long as copying takes
_UNCOUNTED_BYTES = 2**14  # too few to hold many values
_VARINT, _FIXED64, _LENGTH_DELIMITED, _FIXED32 = 0, 1, 2, 5
_CONTINUATION_BYTES = bytes(range(0x80, 0x100))


class MessageReader:
    """Bounds arriving messages by the growth of memory, since gRPC tells a message's size only once it has it all.

    Flow control holds back a large message until it is read. A few reads go at a time, but a slow one yields its slot.
    """

    def __init__(self) -> None:
        self._slots = asyncio.Semaphore(_CONCURRENT_READS)
        self._with_slot: set[asyncio.Timeout] = set()
        self._arriving: dict[asyncio.Timeout, int | None] = {}  # the least resident memory that each has seen
        self._watching: asyncio.Task[None] | None = None
        self._process = psutil.Process()
        self._next_copy_at = 0.0

    async def read(self, context: _Context, reservation: Reservation) -> bytes:
        """Reads a call's request, and reserves its size. Raises RequestError."""
        await self._slots.acquire()
        try:
            async with asyncio.timeout(budgets.TRANSFER_SECONDS) as timeout:
                self._with_slot.add(timeout)
                self._arriving[timeout] = None
                self._watching = self._watching or asyncio.create_task(self._watch())
                body = await self._receive(context, timeout)
        except TimeoutError:
            if timeout not in self._arriving:
                message = "this router is receiving too many large requests"
                raise RequestError(message, ErrorCode.RESOURCE_EXHAUSTED) from None
            message = f"the request did not arrive within {budgets.TRANSFER_SECONDS:g} s"
            raise RequestError(message, ErrorCode.DEADLINE_EXCEEDED) from None
        finally:
            self._arriving.pop(timeout, None)
            self._yield_slot(timeout)
        if not isinstance(body, bytes):
            raise RequestError("the call has no request, or one that is compressed or above the size limit")
        reservation.resize(len(body))
        return body

    async def _receive(self, context: _Context, read: asyncio.Timeout) -> object:
        """`await context.read()`, but a message that may be large is copied on a thread.

        gRPC copies a message twice when the read resumes after its only wait, so the read is resumed by hand.
        """
        steps, began = context.read().__await__(), time.monotonic()
        arrival = next(steps)
        arrival._asyncio_future_blocking = False  # as a task does with a yielded future
        with suppress(Exception):  # the read gets it when it resumes
            await arrival
        if arrival.exception() or time.monotonic() - began < _QUICK_SECONDS:
            return _finish(steps)
        self._arriving.pop(read, None)
        # Shielded, since gRPC frees its buffer only when the read resumes.
        return await asyncio.shield(asyncio.wrap_future(_COPIER.submit(self._copy, steps)))

    def _copy(self, steps: Iterator[object]) -> object:
        """Leaves the GIL to the event loop between two large messages."""
        time.sleep(max(self._next_copy_at - time.monotonic(), 0))
        if isinstance(body := _finish(steps), bytes):
            self._next_copy_at = time.monotonic() + _REST_SECONDS_PER_BYTE * len(body)
        return body

    def _yield_slot(self, read: asyncio.Timeout) -> None:
        if read in self._with_slot:
            self._with_slot.remove(read)
            self._slots.release()

    async def _watch(self) -> None:
        resident = 0
        while self._arriving:
            before, resident = resident, self._process.memory_info().rss
            for read, least in list(self._arriving.items()):
                self._arriving[read] = min(least or resident, resident)
                if least and resident - least > budgets.REQUESTS.limit // 4 and not read.expired():
                    del self._arriving[read]
                    read.reschedule(0)
                elif least and resident - before < _SLOW_BYTES:
                    self._yield_slot(read)
            await asyncio.sleep(_POLL_SECONDS)
        self._watching = None


def _finish(steps: Iterator[object]) -> object:
    """Runs a coroutine whose last wait is over, and returns its result."""
    try:
        next(steps)
    except StopIteration as end:
        return end.value
    raise RuntimeError("gRPC's read waited a second time")


async def parse_message(
    body: bytes, descriptor: Descriptor, deserialize: Callable[[bytes], object], reservation: Reservation
) -> object:
    """Counts a request's values, and only then deserializes it: two bytes can become a hundred, under the GIL."""
    try:
        if len(body) > _UNCOUNTED_BYTES:
            counts = _Counts()
            await run_in_thread_if_large(len(body), lambda: counts.add(body, 0, len(body), descriptor))
            reservation.resize(len(body) + budgets.BYTES_PER_VALUE * counts.fields + 8 * counts.token_ids)
            return await run_in_thread_if_large(len(body), lambda: deserialize(body))
        return deserialize(body)
    except (DecodeError, IndexError):  # gRPC itself would fail the call with UNKNOWN
        raise RequestError("the request is not a valid message of its type") from None


async def write_large(context: _Context, message: object) -> None:
    """Writes a call's first message, which holds budget, unless the client does not read it in time."""
    try:
        async with asyncio.timeout(budgets.TRANSFER_SECONDS):
            # After a cancelled write that had the headers, gRPC would repeat them and fail to send a status.
            await context.send_initial_metadata(())
            await context.write(message)
    except (TimeoutError, grpc.aio.InternalError):
        raise ConnectionResetError from None


@dataclass
class _Counts:
    """Walks protobuf's wire format, and raises RequestError at a limit."""

    fields: int = 0
    token_ids: int = 0  # the only packed fields

    def add(self, body: bytes, start: int, end: int, descriptor: Descriptor) -> None:
        while start < end:
            tag, start = _varint(body, start)
            field = descriptor.fields_by_number.get(tag >> 3) if tag < 2**32 else None
            self.fields += 1
            if self.fields > limits.ITEMS:
                message = f"the request has more fields and list items than the limit of {limits.ITEMS}"
                raise RequestError(message, param=field.name if field else None)
            if tag & 7 == _VARINT:
                _, start = _varint(body, start)
            elif tag & 7 in (_FIXED32, _FIXED64):
                start += 4 if tag & 7 == _FIXED32 else 8
            elif tag & 7 == _LENGTH_DELIMITED:
                length, start = _varint(body, start)
                if field and field.message_type:
                    self.add(body, start, start + length, field.message_type)
                elif field and field.type not in (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES):
                    self.token_ids += len(body[start : start + length].translate(None, _CONTINUATION_BYTES))
                    limits.check_count("token ids in the request", self.token_ids, limits.TOKEN_IDS)
                start += length
            else:
                raise DecodeError


def _varint(body: bytes, start: int) -> tuple[int, int]:
    """Returns the value, and where it ends."""
    value = 0
    for index in range(10):
        value |= (body[start + index] & 0x7F) << 7 * index
        if body[start + index] < 0x80:
            return value, start + index + 1
    raise DecodeError
