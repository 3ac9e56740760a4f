"""Test transfers, over real NIXL."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from crossfeed.core.errors import SetupError
from crossfeed.core.protocol.channels import LOOPBACK
from crossfeed.models.platform import CPU
from crossfeed.workers.collectives import select_interface
from crossfeed.workers.transfer.agent import PROBE_BYTES, Agent
from crossfeed.workers.transfer.probe import offer_probe, read_probe
from crossfeed.workers.transfer.reader import Reader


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
