"""On a cluster's PYTHONPATH, it spoils one pull of weights halfway, as the file PULL_FAULT says."""

import os
import signal
import time
from pathlib import Path

from import_hook import after_import


def take_fault():
    claimed = Path(f"{os.environ['PULL_FAULT']}.{os.getpid()}")
    try:
        return Path(os.environ["PULL_FAULT"]).rename(claimed).read_text()
    except FileNotFoundError:
        return None


def spoiled(pairs):
    pairs, fault = list(pairs), take_fault()
    half = len(pairs) // 2
    yield from pairs[:half]
    source, target = pairs[half - 1]
    if fault == "corrupt":
        target[-1] ^= 0x40
    elif fault == "kill":
        os.kill(source.process.pid, signal.SIGKILL)
        while Path(f"/proc/{source.process.pid}/exe").exists():
            time.sleep(0.01)
    yield from pairs[half:]


def patch(module):
    read = module.read_buffers
    module.read_buffers = lambda platform, pairs, *rest: read(platform, spoiled(pairs), *rest)


after_import("crossfeed.workers.transfer.bulk_read", patch)
