"""On a cluster's PYTHONPATH, it spoils one pull of weights halfway, as the file PULL_FAULT says."""

import os
import signal
import sys
import time
from importlib.machinery import PathFinder
from pathlib import Path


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


class Patcher:
    def find_spec(self, name, path, target=None):
        if name != "crossfeed.workers.transfer.bulk_read":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            read = module.read_buffers
            module.read_buffers = lambda platform, pairs, *rest: read(platform, spoiled(pairs), *rest)

        spec.loader.exec_module = execute_and_patch
        return spec


sys.meta_path.insert(0, Patcher())
