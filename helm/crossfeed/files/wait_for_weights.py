"""An init container that delays the controller, and so the claim on GPUs, until every node has the weights."""

import sys
import time
from typing import Any

from api_server import call

credentials, namespace, daemon_set, ray_cluster = sys.argv[1:]


def get(api: str, kind: str, name: str) -> Any:
    return call(credentials, "GET", f"apis/{api}/namespaces/{namespace}/{kind}/{name}")


# Once there are workers, one slow node must not keep them without a controller.
while not get("ray.io/v1", "rayclusters", ray_cluster)["spec"]["workerGroupSpecs"][0]["replicas"]:
    fetchers = get("apps/v1", "daemonsets", daemon_set)
    status = fetchers["status"]
    done, nodes = (
        min(status["numberReady"], status.get("updatedNumberScheduled", 0)),
        status["desiredNumberScheduled"],
    )
    print(f"{done} of {nodes} nodes have the weights", flush=True)
    if status.get("observedGeneration") == fetchers["metadata"]["generation"] and done >= nodes:
        break
    time.sleep(2)
