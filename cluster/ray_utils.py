"""Helpers for calling Ray: blocking calls off the event loop, and the causes of its errors."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from ray.exceptions import RayError, RayTaskError

from crossfeed.core.errors import SetupError

T = TypeVar("T")

# An actor uses its first visible GPU, and some images tell Ray to leave all of them visible.
ONE_VISIBLE_GPU = {f"RAY_EXPERIMENTAL_NOSET_{api}_VISIBLE_DEVICES": "0" for api in ("CUDA", "HIP")}


async def in_thread(function: Callable[[], T]) -> T:
    """Runs `function` on a daemon thread, so that a download or a call to a lost Ray head cannot block exit."""
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(function())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(result)


def raised_in_actor(error: BaseException) -> BaseException | None:
    """Returns the exception that an actor's method or constructor raised, or None if its process died."""
    if not isinstance(error, RayError):
        raise error
    cause: BaseException | None = getattr(error, "cause", None)
    return cause if cause is None or isinstance(error, RayTaskError) else raised_in_actor(cause)


def describe_actor_error(error: BaseException) -> str:
    if (cause := raised_in_actor(error)) is None:
        return "its process died"
    return str(cause) if isinstance(cause, SetupError) else f"{type(cause).__name__}: {cause}"
