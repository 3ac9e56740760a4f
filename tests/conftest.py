import functools
import gc
import os
import secrets

import pytest
import torch

from tests.support.oracle import Oracle
from tests.support.tiny import write_checkpoint

os.environ.setdefault("CROSSFEED_CLUSTER_TOKEN", secrets.token_hex())
os.environ["USE_HUB_KERNELS"] = "0"  # or transformers, the reference, may download and run other kernels
gc.set_threshold(50_000)  # or the objects of torch and transformers are searched for garbage over and over
torch.set_num_threads(1)  # on tiny tensors, a second thread costs more to wake than it saves


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Tests that shared a GPU would take each other's memory. More than four workers would mostly repeat fixtures."""
    return 0 if torch.cuda.is_available() else min(4, len(os.sched_getaffinity(0)))


def pytest_collection_modifyitems(config, items):
    """GPU tests run where there is a GPU. `-m gpu` asks for them, and then they fail without one."""
    asked = config.getoption("markexpr")
    for marker in ["exhaustive"] * (not asked) + ["gpu"] * (
        "gpu" not in asked and not torch.cuda.is_available()
    ):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker(marker)])
        items[:] = [item for item in items if not item.get_closest_marker(marker)]


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny(name) is the folder of that checkpoint."""
    root = tmp_path_factory.mktemp("checkpoints")
    return functools.cache(lambda name: write_checkpoint(name, root / name))


@pytest.fixture(scope="session")
def oracle(tiny):
    return functools.cache(lambda name: Oracle(tiny(name)))
