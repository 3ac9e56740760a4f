"""Keeps work that grows with a request off the event loop, which every stream shares."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_Result = TypeVar("_Result")

_INLINE_BYTES = 2048  # under half a millisecond, which is not worth a thread
_SHORT_BYTES = 2**18

# Huge requests wait only for each other. Few threads, since each takes turns at the GIL with the loop.
_SHORT = ThreadPoolExecutor(2, "short-work")
_LONG = ThreadPoolExecutor(1, "long-work")


async def run_in_thread_if_large(size: int, work: Callable[[], _Result]) -> _Result:
    """Runs `work`, inline if it is small. `size` is about the bytes that `work` reads or writes."""
    if size <= _INLINE_BYTES:
        return work()
    return await asyncio.get_running_loop().run_in_executor(_SHORT if size <= _SHORT_BYTES else _LONG, work)
