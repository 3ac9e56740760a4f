"""Prints values.schema.json. Keys and types follow from values.yaml, and `deployment` has its own schema."""

import json
from pathlib import Path
from typing import Any

import yaml

from crossfeed.cluster.deployment.json_schema import json_schema

CHART = Path(__file__).parent / "crossfeed"
_POSITIVE = {"type": "integer", "minimum": 1}
_SIZE = {"type": "string", "pattern": "^[0-9]+(Mi|Gi|Ti)$"}
_RELEASES = {
    "type": "array",
    "uniqueItems": True,
    "items": {"type": "string", "pattern": "^[a-z][-a-z0-9]*$"},
}
_TEXT_MAP = {"type": "object", "additionalProperties": {"type": "string"}}

# By the end of a key's path. Kubernetes itself checks what is passed on to it whole.
_RULES: dict[str, dict[str, Any]] = {
    ".deployment": {key: value for key, value in json_schema().items() if key != "$schema"},
    ".tag": {"type": ["string", "integer"]},
    ".pullPolicy": {"enum": ["Always", "IfNotPresent", "Never"]},
    ".workers.max": _POSITIVE,
    ".cpus": _POSITIVE,
    ".replicas": _POSITIVE,
    "Port": _POSITIVE | {"maximum": 65535},
    ".startupSeconds": {"type": "integer", "minimum": 60},
    ".memory": _SIZE,
    ".size": _SIZE,
    ".sharedMemory": {"type": "string", "pattern": "^[1-9][0-9]*(Mi|Gi)$"},
    ".storage": {"enum": ["shared", "node"]},
    ".accessMode": {"enum": ["ReadWriteMany", "ReadWriteOnce"]},
    ".reconnectSeconds": {"type": "integer", "minimum": 60},
    ".service.type": {"enum": ["ClusterIP", "NodePort", "LoadBalancer"]},
    ".otherReleases": _RELEASES,
    ".routersOf": _RELEASES,
    ".logFormat": {"enum": ["text", "json"]},
    ".env": {"type": "array", "items": {"type": "object", "required": ["name"]}},
    ".resources": {"type": "object"},
    ".podSecurityContext": {"type": "object"},
    "nnotations": _TEXT_MAP,
    ".labels": _TEXT_MAP,
    ".nodeSelector": _TEXT_MAP,
}


def _describe(path: str, default: object) -> dict[str, Any]:
    for ending, rule in _RULES.items():
        if path.endswith(ending):
            return rule
    match default:
        case bool():
            return {"type": "boolean"}
        case int():
            return {"type": "integer", "minimum": 0}
        case str():
            return {"type": "string"}
        case list():
            return {"type": "array"}
        case dict() if default:
            properties = {key: _describe(f"{path}.{key}", value) for key, value in default.items()}
            # Helm drops a key that is set to null, and the templates need every one.
            return {
                "type": "object",
                "additionalProperties": False,
                "required": list(properties),
                "properties": properties,
            }
    return {"type": "object"}


if __name__ == "__main__":
    schema = _describe("", yaml.safe_load((CHART / "values.yaml").read_text()))
    schema["properties"]["global"] = {"type": "object"}  # Helm adds it to a subchart's values
    print(json.dumps({"$schema": json_schema()["$schema"], **schema}, indent=2))
