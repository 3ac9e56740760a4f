"""An init container that delays the controller, and so the claim on GPUs, until every node has the weights."""

import json
import os
import ssl
import sys
import time
from pathlib import Path
from typing import Any
from urllib.request import HTTPSHandler, ProxyHandler, Request, build_opener

credentials, namespace, daemon_set, ray_cluster = sys.argv[1:]
host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
server = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
trust = ssl.create_default_context(cafile=Path(credentials, "ca.crt"))
opener = build_opener(ProxyHandler({}), HTTPSHandler(context=trust))


def get(api: str, kind: str, name: str) -> Any:
    headers = {"Authorization": f"Bearer {Path(credentials, 'token').read_text().strip()}"}
    request = Request(f"{server}/apis/{api}/namespaces/{namespace}/{kind}/{name}", headers=headers)
    with opener.open(request, timeout=30) as response:
        return json.load(response)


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
