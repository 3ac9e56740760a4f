import functools
import os
from pathlib import Path

import pytest

from tests.cluster.conftest import cli  # noqa: F401
from tests.helm.kubernetes import ApiServer, Refused, Release, render, run
from tests.network.machines import bridge
from tests.support.serving import wait_for

_CRDS = {"rayclusters.ray.io", "podmonitors.monitoring.coreos.com", "prometheusrules.monitoring.coreos.com"}


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    folder = os.environ.get("CROSSFEED_TEST_CRDS", "")
    assert folder and Path(folder).is_dir(), (
        f"set CROSSFEED_TEST_CRDS to a folder with the CRDs {sorted(_CRDS)}"
    )
    with bridge(), ApiServer() as server:
        server.start(tmp_path_factory.mktemp("kubernetes"))
        # Only now is there a cluster without KubeRay to try.
        with pytest.raises(Refused) as refusal:
            Release(server, "cpu").install()
        server.refusal_without_kuberay = str(refusal.value)
        run("kubectl", "apply", "--server-side", "-f", folder)
        wait_for(lambda: set(run("kubectl", "api-resources", "-o", "name").split()) >= _CRDS, what=f"{_CRDS}")
        yield server


@pytest.fixture(scope="session")
def rendered():
    """rendered(example) is its objects."""
    return functools.cache(render)
