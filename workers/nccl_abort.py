"""Aborts NCCL's communicators, so that a rank outlives a peer on which its GPU is waiting."""

import os
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor

import torch.distributed as dist

_WATCHDOG_SETTINGS = {
    # It would end the process at a peer's death, or abort while the engine still reports tokens.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    # After an error, the flight recorder's stack traces and dump would hold up the group's end, for up to minutes.
    "TORCH_FR_BUFFER_SIZE": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",
}


def disarm_watchdog() -> None:
    """Leaves failures to the controller. torch reads these settings as it creates a process group."""
    for name, value in _WATCHDOG_SETTINGS.items():
        os.environ.setdefault(name, value)


def abort_communicators(groups: Collection[dist.ProcessGroup], release_graphs: Callable[[], None]) -> None:
    """Ends the groups' kernels, whose outputs are then undefined, and has later collectives raise.

    `ncclCommAbort` first tells the kernels to quit, and then waits until every CUDA graph that captured the
    communicator is destroyed. Meanwhile torch blocks the group's next collective, so the engine's thread cannot be
    the one to release the graphs.
    """
    # All at once: one communicator's kernels may be queued behind another's.
    threads = ThreadPoolExecutor(max(len(groups), 1), "nccl-abort")
    aborts = [threads.submit(group.abort) for group in groups]
    threads.shutdown(wait=False)
    release_graphs()
    for abort in aborts:
        abort.result()
