"""Test transfers, over real NIXL."""

import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from crossfeed.core.errors import SetupError
from crossfeed.core.protocol.channels import LOOPBACK
from crossfeed.models.platform import CPU, Platform
from crossfeed.proto.handoff_pb2 import Source
from crossfeed.workers.collectives import select_interface
from crossfeed.workers.transfer import cuda_ipc, peer
from crossfeed.workers.transfer.agent import PROBE_BYTES, Agent
from crossfeed.workers.transfer.probe import offer_probe, read_probe
from crossfeed.workers.transfer.reader import Reader
from crossfeed.workers.vllm.nixl_agent import ConnectorAgent
from tests.support.serving import wait_for


@pytest.fixture
def readers():
    select_interface(LOOPBACK)
    readers = [Reader(Agent(CPU)) for _ in range(2)]
    yield readers
    for reader in readers:
        reader.stop()


def test_any_pair_can_be_probed_at_once(readers):
    pairs = [(reader, offer_probe(source), 60) for reader in readers for source in readers] * 2
    with ThreadPoolExecutor(len(pairs)) as threads:
        probes = list(threads.map(lambda pair: read_probe(*pair), pairs))
    assert all(probe.byte_count == PROBE_BYTES and probe.seconds > 0 for probe in probes)


def test_one_wrong_byte_is_found(readers):
    readers[0].agent.probe_bytes[-1] ^= 1
    with pytest.raises(SetupError, match="changed 1 of its"):
        read_probe(readers[1], offer_probe(readers[0]), 60)


def test_a_probe_that_stalls_ends_at_its_deadline(readers, monkeypatch):
    monkeypatch.setattr(Agent, "has_ended", lambda agent, handle: False)
    with pytest.raises(SetupError, match=r"did not end within 0\.1 s"):
        read_probe(readers[1], offer_probe(readers[0]), 0.1)


@pytest.fixture
def mappings(monkeypatch):
    """The addresses that a stand-in for the CUDA driver has mapped."""
    mapped = []
    monkeypatch.setattr(cuda_ipc, "open_handle", lambda handle: mapped.append(4096) or 4096)
    monkeypatch.setattr(cuda_ipc, "close_handle", mapped.remove)
    return mapped


def offer_from_a_gpu(reader, **process):
    source = Source.FromString(offer_probe(reader))
    source.ipc_handle = b"handle"
    source.process.MergeFrom(type(source.process)(**process))
    return source.SerializeToString()


def test_a_peers_memory_is_mapped_once_and_until_it_exits(readers, mappings):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as owner:
        for _ in range(2):
            read_probe(readers[1], offer_from_a_gpu(readers[0], pid=owner.pid), 60)
        assert len(mappings) == 1
        owner.kill()  # and not reaped yet
        wait_for(lambda: not mappings, 10, "the memory to be unmapped")
    assert not readers[1].agent.peers


def test_a_dead_peer_is_removed_only_after_the_steps_that_wait_for_it(readers, mappings, monkeypatch):
    is_waiting, aborted = threading.Event(), threading.Event()
    monkeypatch.setattr(Platform, "wait_for_steps", lambda platform: (is_waiting.set(), aborted.wait(30)))
    monkeypatch.setattr(readers[1].agent._nixl, "remove_remote_agent", remove := Mock())
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as owner:
        read_probe(readers[1], offer_from_a_gpu(readers[0], pid=owner.pid), 60)
    assert is_waiting.wait(10) and mappings and not remove.called
    aborted.set()
    wait_for(lambda: remove.called and not mappings, 10, "the peer to be removed")


def test_a_peer_in_another_container_is_unmapped_when_idle(readers, mappings, monkeypatch):
    read_probe(readers[1], offer_from_a_gpu(readers[0], pid_namespace=1), 60)
    assert len(mappings) == 1
    monkeypatch.setattr(peer, "_UNSEEN_IDLE_SECONDS", 0)
    wait_for(lambda: not mappings, 10, "the memory to be unmapped")


def test_a_peer_on_another_node_is_not_mapped(readers, mappings):
    read_probe(readers[1], offer_from_a_gpu(readers[0], boot_id="another"), 60)
    assert not mappings and readers[1].agent.peers


@pytest.mark.parametrize("is_visible", [True, False])
def test_vllms_connector_holds_a_peers_pools_only_until_it_exits(mappings, monkeypatch, is_visible):
    select_interface(LOOPBACK)
    prefill, decode = (ConnectorAgent(name, CPU) for name in ("prefill", "decode"))
    monkeypatch.setattr(Platform, "vendor", "nvidia")
    monkeypatch.setattr(cuda_ipc, "export_handle", lambda address: bytes([address // 100]) * 64)
    prefill.get_reg_descs([(address, 10, 0, "") for address in (100, 110, 200)], "VRAM")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as owner:
        source = Source.FromString(prefill.get_agent_metadata())
        source.process.pid = owner.pid
        source.process.pid_namespace += not is_visible
        assert decode.add_remote_agent(source.SerializeToString()) in ("prefill", b"prefill")
        assert len(mappings) == 2 * is_visible
    wait_for(lambda: not mappings, 10, "the memory to be unmapped")
