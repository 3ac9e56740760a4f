"""Writes the Python stacks of a rank's threads to its log, even while one of them holds the GIL."""

import faulthandler
import signal
from collections.abc import Iterator
from contextlib import contextmanager

_STDERR = 2  # Ray replaces `sys.stderr`
_SLOW_SECONDS = 10


def dump_stacks_on_signal() -> None:
    faulthandler.register(signal.SIGUSR1, _STDERR)


@contextmanager
def dump_stacks_if_slow() -> Iterator[None]:
    """For a call that the controller ends by killing the rank, if it hangs."""
    faulthandler.dump_traceback_later(_SLOW_SECONDS, file=_STDERR)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()
