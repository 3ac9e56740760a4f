import json
from pathlib import Path

V1 = Path(__file__).parent / "v1"
HELM_EXAMPLES = sorted(path.stem for path in (V1 / "helm/examples").glob("*.yaml"))


def read_json(name):
    return json.loads((V1 / name).read_text())


def restricted_to(frozen, current):
    """`current` without the keys that were added since `frozen`."""
    if isinstance(frozen, dict) and isinstance(current, dict):
        return {key: restricted_to(frozen[key], current[key]) for key in frozen if key in current}
    if isinstance(frozen, list) and isinstance(current, list) and len(frozen) == len(current):
        return list(map(restricted_to, frozen, current))
    return current


def values_of(deployment):
    """Durations in seconds and sizes in bytes, so that how they are printed may change."""
    if hasattr(type(deployment), "model_fields"):
        return {key: values_of(value) for key, value in deployment}
    if isinstance(deployment, tuple | list):
        return list(map(values_of, deployment))
    return deployment.isoformat() if hasattr(deployment, "isoformat") else deployment
