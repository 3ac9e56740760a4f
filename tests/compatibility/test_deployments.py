"""Deployment files and Helm values of version 1."""

import json
from pathlib import Path

import jsonschema
import pytest
import yaml

from crossfeed.cluster.deployment import load_deployment, parse_deployment
from tests.compatibility.frozen import HELM_EXAMPLES, V1, read_json, restricted_to, values_of

CHART = Path(__file__).parents[2] / "helm/crossfeed"


def with_new_defaults(frozen):
    """The defaults that the changelog says have changed. None of these files states them."""
    if frozen["router"]["max_prefill_backlog"] == 32768:
        frozen = frozen | {"router": frozen["router"] | {"max_prefill_backlog": None}}
    for role in ("prefill", "decode"):
        if not frozen[role]["fp8_dispatch"]:
            frozen = frozen | {role: frozen[role] | {"fp8_dispatch": "auto"}}
    return frozen | {"fp8_products": "auto"} if frozen.get("fp8_products") is False else frozen


def merged(base, over):
    """As Helm merges values files."""
    if not (isinstance(base, dict) and isinstance(over, dict)):
        return over
    return base | {key: merged(base.get(key), value) for key, value in over.items()}


@pytest.mark.parametrize("name", ["minimal", "native", "parallel", "vllm"])
def test_a_deployment_file_loads_to_the_same_values(name):
    expected = with_new_defaults(read_json(f"deployments/{name}.json"))
    assert restricted_to(expected, values_of(load_deployment(V1 / f"deployments/{name}.yaml"))) == expected


@pytest.mark.parametrize("with_defaults", [False, True], ids=["alone", "over-released-defaults"])
@pytest.mark.parametrize("example", HELM_EXAMPLES)
def test_helm_values_match_the_schema_and_load_to_the_same_deployment(example, with_defaults):
    values = yaml.safe_load((CHART / "values.yaml").read_text())
    for name in ["values.yaml"] * with_defaults + [f"examples/{example}.yaml"]:
        values = merged(values, yaml.safe_load((V1 / "helm" / name).read_text()))
    schema = jsonschema.Draft7Validator(json.loads((CHART / "values.schema.json").read_text()))
    assert [f"{error.json_path}: {error.message}" for error in schema.iter_errors(values)] == []

    expected = read_json("helm/deployments.json")[example]
    loaded = values_of(parse_deployment(json.dumps(values["deployment"]), example))
    assert restricted_to(expected, loaded) == expected
