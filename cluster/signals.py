"""Graceful shutdown of a long-running command."""

import asyncio
import signal
from collections.abc import Coroutine
from typing import Any


class StopSignals:
    """SIGTERM requests a graceful stop. Ctrl-C, or a second SIGTERM, forces an immediate one."""

    def __init__(self) -> None:
        self.requested, self.forced = asyncio.Event(), asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._receive, number)

    def _receive(self, number: int) -> None:
        if number == signal.SIGINT or self.requested.is_set():
            self.forced.set()
        self.requested.set()


def run_until_interrupted(job: Coroutine[Any, Any, object]) -> None:
    """Runs the job on uvloop. Ctrl-C cancels it, and then raises KeyboardInterrupt.

    asyncio's own handler raises a second SIGINT inside any callback, which can leave a task waiting for ever.
    """
    import uvloop

    async def run() -> None:
        task = asyncio.create_task(job)
        asyncio.get_running_loop().add_signal_handler(signal.SIGINT, task.cancel)
        await task

    handler = signal.getsignal(signal.SIGINT)
    try:
        uvloop.run(run())
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None
    finally:
        signal.signal(signal.SIGINT, handler)  # a closed uvloop leaves its own, which does nothing


async def run_until_first_completes(*jobs: Coroutine[Any, Any, object]) -> None:
    """Runs the jobs until one ends, cancels the rest, and raises that job's exception, if any."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in ended:
        task.result()
