"""Shows how far a download is: as a bar on a terminal, and otherwise as a log line for each tenth."""

import logging
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console

from crossfeed.core.errors import format_bytes

log = logging.getLogger(__name__)

# Any thread may call it, with a file's name and how many of its bytes are now there.
ProgressCallback = Callable[[str, int], None]


@contextmanager
def show_progress(total_bytes: int) -> Iterator[ProgressCallback]:
    columns = (
        bars.BarColumn(),
        bars.DownloadColumn(True),
        bars.TransferSpeedColumn(),
        bars.TimeRemainingColumn(),
    )
    bar = bars.Progress(*columns, console=Console(stderr=True), disable=not sys.stderr.isatty())
    task = bar.add_task("", total=total_bytes)
    lock = threading.Lock()
    held: dict[str, int] = {}
    logged_tenths = 0

    def report(name: str, byte_count: int) -> None:
        nonlocal logged_tenths
        with lock:
            held[name] = byte_count
            done = sum(held.values())
            bar.update(task, completed=done)
            if bar.disable and (tenths := done * 10 // max(total_bytes, 1)) > logged_tenths:
                logged_tenths = tenths
                log.info("%d%% of %s", tenths * 10, format_bytes(total_bytes))

    with bar:
        yield report
