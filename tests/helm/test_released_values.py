"""Values files written for version 1 of the chart still render, to the same deployment and workers."""

import json

import pytest
import yaml

from crossfeed.cluster.deployment import parse_deployment
from tests.compatibility.frozen import HELM_EXAMPLES, V1, read_json, restricted_to, values_of
from tests.helm.kubernetes import APIS, CHART, IMAGE, deployment_of, of_kind, run


@pytest.mark.parametrize("with_defaults", [False, True], ids=["alone", "over-released-defaults"])
@pytest.mark.parametrize("example", HELM_EXAMPLES)
def test_released_values_render(example, with_defaults):
    file = V1 / f"helm/examples/{example}.yaml"
    files = ["-f", V1 / "helm/values.yaml"] * with_defaults + ["-f", file, "-f", "-"]
    text = run("helm", "template", "chat", CHART, f"--api-versions={APIS}", *files, stdin=json.dumps(IMAGE))
    documents = [document for document in yaml.load_all(text, yaml.CSafeLoader) if document]
    workers = yaml.safe_load(file.read_text())["workers"]

    expected = read_json("helm/deployments.json")[example] | {"device": "cuda" if workers["gpus"] else "cpu"}
    loaded = values_of(parse_deployment(json.dumps(deployment_of(documents)), example))
    assert restricted_to(expected, loaded) == expected

    (cluster,) = of_kind(documents, "RayCluster")
    group = cluster["spec"]["workerGroupSpecs"][0]
    limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
    assert (group["maxReplicas"], limits["memory"]) == (workers["max"], workers["memory"])
    assert limits.get(workers.get("gpuResource", "nvidia.com/gpu"), 0) == workers["gpus"]
