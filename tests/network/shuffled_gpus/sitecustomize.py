"""On a node's PYTHONPATH, gives each CPU rank a PCI bus id, in the order of $BUS_IDS, as Ray deals out GPUs."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path


@cache
def claim_a_gpu():
    for bus_id in os.environ["BUS_IDS"].split():
        device = Path(os.environ["PCI_DEVICES"], bus_id)
        with suppress(FileExistsError):
            device.mkdir()
            (device / f"pid {os.getpid()}").touch()
            return device


if "hugetlb" in os.environ.get("GLIBC_TUNABLES", ""):  # only a rank starts with this
    from crossfeed.models.platform import Platform

    Platform.pci_device = lambda platform: claim_a_gpu()
