"""The interface and the cores that a rank takes."""

import os
from types import SimpleNamespace

import psutil

from crossfeed.workers.collectives import select_interface
from crossfeed.workers.cpu_affinity import local_cores


def test_every_library_meets_on_the_nodes_interface_unless_told_otherwise(monkeypatch):
    addresses = {"ib0": "192.0.2.9", "eth1": "192.0.2.1"}
    interfaces = {name: [SimpleNamespace(address=address)] for name, address in addresses.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: interfaces)
    monkeypatch.setattr(os, "environ", {"MORI_SOCKET_IFNAME": "ib0"})
    select_interface("192.0.2.1")
    assert os.environ == {
        "GLOO_SOCKET_IFNAME": "eth1",
        "NCCL_SOCKET_IFNAME": "=eth1",
        "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME": "eth1",
        "MORI_SOCKET_IFNAME": "ib0",
    }


def test_a_rank_takes_its_gpus_cores_unless_its_container_has_few_of_them(tmp_path):
    everything, container = set(range(64)), set(range(12, 32))
    assert local_cores(tmp_path, everything) == everything
    (tmp_path / "local_cpus").write_text("0000ffff,0000ffff\n")
    assert local_cores(tmp_path, everything) == {*range(16), *range(32, 48)}
    assert local_cores(tmp_path, container) == container
