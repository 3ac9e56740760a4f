import os
import sys

import pytest
import torch

from tests.support.peers import Peers
from tests.support.sharded import Ranks

if not torch.cuda.is_available() and os.environ.get("TRITON_INTERPRET") != "1":
    assert "triton" not in sys.modules, "Triton was imported before its interpreter could be switched on"
    os.environ["TRITON_INTERPRET"] = "1"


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
