"""Force-deletes a release's Terminating pods on lost nodes, so that KubeRay and the StatefulSet replace them.

It reads only pods, since reading nodes would take a ClusterRole.
"""

import sys
import time
from datetime import datetime
from typing import Any
from urllib.parse import urlencode

from api_server import call

_INTERVAL_SECONDS = 5
_OVERDUE_SECONDS = 60


def is_stranded(pod: Any) -> bool:
    """Whether it is Terminating, and no kubelet is draining it."""
    deadline = pod["metadata"].get("deletionTimestamp")  # the end of its grace period
    if not deadline:
        return False
    conditions = {each["type"]: each["status"] for each in pod["status"].get("conditions", ())}
    # The node controller clears only Ready. A kubelet clears both, unless the pod has a readiness gate.
    marked = (conditions.get("Ready"), conditions.get("ContainersReady")) == ("False", "True")
    return bool(
        (marked and not pod["spec"].get("readinessGates"))
        or pod["status"]["phase"] == "Pending"
        or time.time() > datetime.fromisoformat(deadline).timestamp() + _OVERDUE_SECONDS
    )


def reap(credentials: str, namespace: str, release: str) -> None:
    pods = f"api/v1/namespaces/{namespace}/pods"
    selector = f"app.kubernetes.io/name=crossfeed,app.kubernetes.io/instance={release}"
    listed = call(credentials, "GET", f"{pods}?{urlencode({'labelSelector': selector})}")
    for pod in filter(is_stranded, listed["items"]):
        name, uid = pod["metadata"]["name"], pod["metadata"]["uid"]
        # A StatefulSet's next pod has the same name.
        call(
            credentials, "DELETE", f"{pods}/{name}", {"gracePeriodSeconds": 0, "preconditions": {"uid": uid}}
        )
        print(f"Force-deleted {name}, on the node {pod['spec'].get('nodeName')}", flush=True)


if __name__ == "__main__":
    while True:
        try:
            reap(*sys.argv[1:])
        except OSError as error:
            print(f"The API server failed: {error}", flush=True)
        time.sleep(_INTERVAL_SECONDS)
