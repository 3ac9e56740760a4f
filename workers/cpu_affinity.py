"""Binds a rank to the cores of its GPU's NUMA node, where kernel launches and pinned memory are fastest."""

import os
from contextlib import suppress
from pathlib import Path

import psutil

_MIN_CORES = 8  # a container's cpuset may leave fewer there than the node's ranks and their threads need


def local_cores(pci_device: Path, allowed: set[int]) -> set[int]:
    """The `allowed` cores next to a device, given by its folder in /sys. All of them, if those are few or unknown."""
    try:
        mask = int((pci_device / "local_cpus").read_text().replace(",", ""), 16)
    except OSError:
        return allowed
    local = {core for core in allowed if mask >> core & 1}
    return local if len(local) >= _MIN_CORES else allowed


def bind_to_cores(cores: set[int]) -> None:
    """Sets the affinity of every thread of this process."""
    for thread in psutil.Process().threads():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cores)
