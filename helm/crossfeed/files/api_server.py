"""Calls the Kubernetes API server from a pod."""

import json
import os
import ssl
from pathlib import Path
from typing import Any
from urllib.request import HTTPSHandler, ProxyHandler, Request, build_opener


def call(credentials: str, method: str, path: str, body: object = None) -> Any:
    """`credentials` is a folder with a service account's `token` and `ca.crt`, which the kubelet rotates."""
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
    server = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
    token = Path(credentials, "token").read_text().strip()
    headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
    request = Request(f"{server}/{path}", json.dumps(body).encode() if body else None, headers, method=method)
    trust = ssl.create_default_context(cafile=Path(credentials, "ca.crt"))
    with build_opener(ProxyHandler({}), HTTPSHandler(context=trust)).open(request, timeout=30) as response:
        return json.load(response)
