"""Which pods the reaper force-deletes. test_wiring.py runs it."""

import runpy

import pytest

from tests.helm.kubernetes import CHART

PAST, FUTURE = "2020-01-01T00:00:00Z", "2999-01-01T00:00:00Z"


@pytest.mark.parametrize(
    ("deadline", "phase", "ready", "containers_ready", "gates", "stranded"),
    [
        pytest.param(None, "Running", False, True, [], False, id="unreachable, and not yet evicted"),
        pytest.param(None, "Pending", False, False, [], False, id="starting"),
        pytest.param(FUTURE, "Running", True, True, [], False, id="a draining worker"),
        pytest.param(FUTURE, "Running", False, False, [], False, id="a draining router"),
        pytest.param(FUTURE, "Running", False, True, ["gate"], False, id="dropped by a load balancer"),
        pytest.param(FUTURE, "Running", False, True, [], True, id="lost while ready"),
        pytest.param(FUTURE, "Pending", False, False, [], True, id="lost while starting"),
        pytest.param(PAST, "Running", False, False, [], True, id="lost while unready"),
    ],
)
def test_only_a_pod_that_no_kubelet_is_draining_is_stranded(
    monkeypatch, deadline, phase, ready, containers_ready, gates, stranded
):
    monkeypatch.syspath_prepend(CHART / "files")
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    conditions = [
        {"type": "Ready", "status": str(ready)},
        {"type": "ContainersReady", "status": str(containers_ready)},
    ]
    pod = {
        "metadata": {"deletionTimestamp": deadline},
        "spec": {"readinessGates": gates},
        "status": {"phase": phase, "conditions": conditions},
    }
    assert runpy.run_path(str(CHART / "files/pod_reaper.py"))["is_stranded"](pod) is stranded
