import pytest

from tests.support.peers import Peers
from tests.support.sharded import Ranks


@pytest.fixture(scope="package")
def peers(tmp_path_factory):
    peers = Peers(tmp_path_factory.mktemp("peers"), 4)
    yield peers
    peers.stop()


@pytest.fixture
def ranks(peers):
    return Ranks(peers)


@pytest.fixture
def gpu_peers(tmp_path):
    """Two ranks on one GPU. New for each test, since a library sets itself up once in a process."""
    peers = Peers(tmp_path, 2, "nccl")
    yield peers
    peers.stop()
