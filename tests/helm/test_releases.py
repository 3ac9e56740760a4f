"""Releases on a real API server."""

import json
import shutil
import sys

import pytest

from tests.helm.kuberay import make_head_account, pod_templates, reconcile
from tests.helm.kubernetes import CHART, EXAMPLES, PORT, Refused, Release
from tests.helm.nodes import add_node, add_volume
from tests.network.machines import HUB
from tests.support.serving import Command, wait_for

KINDS = (
    "rayclusters,deployments,statefulsets,daemonsets,services,configmaps,secrets,serviceaccounts,roles,rolebindings,"
    "persistentvolumeclaims,poddisruptionbudgets,networkpolicies,ingresses,podmonitors,prometheusrules"
)


def workers(release):
    return release.all("rayclusters")[0]["spec"]["workerGroupSpecs"][0]


def autoscale(release, replicas):
    """As Ray's autoscaler does."""
    patch = [
        {"op": "replace", "path": "/spec/workerGroupSpecs/0/replicas", "value": replicas},
        {
            "op": "replace",
            "path": "/spec/workerGroupSpecs/0/scaleStrategy",
            "value": {"workersToDelete": ["a"]},
        },
    ]
    name = release.all("rayclusters")[0]["metadata"]["name"]
    release.kubectl(
        "patch", "raycluster", name, "--type=json", "--field-manager=ray", "-p", json.dumps(patch)
    )


def check_pods(release):
    """The CRD accepts templates that would make invalid pods."""
    make_head_account(release, release.all("rayclusters")[0]["metadata"]["name"])
    for template, _ in pod_templates(release):
        security = template["spec"]["containers"][0]["securityContext"]
        if not security["allowPrivilegeEscalation"] and "hostPath" not in str(template):
            level = "restricted"
        else:
            level = "privileged"
        labels = {"pod-security.kubernetes.io/enforce": level}
        release.server.call(
            "PATCH", f"api/v1/namespaces/{release.namespace}", {"metadata": {"labels": labels}}
        )
        assert template["spec"]["securityContext"]["runAsNonRoot"]
        template["metadata"]["name"] = "trial"
        release.server.call("POST", f"api/v1/namespaces/{release.namespace}/pods?dryRun=All", template)


def test_a_cluster_without_kuberay_is_named_as_such(server):
    assert "the KubeRay operator (1.7 or newer) is not installed" in server.refusal_without_kuberay


@pytest.mark.parametrize("example", EXAMPLES)
def test_install_upgrade_rollback_and_uninstall(server, example):
    release = Release(server, example)
    release.install()
    check_pods(release)
    first, secret = release.deployment(), release.secret()
    assert len(set(secret.values())) == 4

    release.upgrade(deployment={"served_names": ["chat"]}, workers={"memory": "3Gi"}, router={"replicas": 5})
    assert release.deployment() == first | {"served_names": ["chat"]}
    assert workers(release)["template"]["spec"]["containers"][0]["resources"]["limits"]["memory"] == "3Gi"
    assert release.secret() == secret

    release.helm("rollback", "chat", "1")
    assert (release.deployment(), release.secret()) == (first, secret)
    assert "3Gi" not in str(workers(release))

    release.helm("uninstall", "chat")
    left = release.kubectl("get", KINDS, "-o", "name", "-l", "app.kubernetes.io/instance=chat").split()
    assert set(left) <= {f"persistentvolumeclaim/{release.name}-weights"}


@pytest.mark.parametrize(
    ("right", "wrong", "error"),
    [("minReplicas:", "leastReplicas:", "leastReplicas"), ("- name: ray\n", "- name: Ray_\n", "Ray_")],
)
def test_a_wrong_field_in_the_chart_is_caught(server, tmp_path, right, wrong, error):
    chart = shutil.copytree(CHART, tmp_path / "chart")
    template = chart / "templates/_ray.tpl"
    template.write_text(template.read_text().replace(right, wrong))
    release = Release(server, "cpu", chart)
    with pytest.raises((Refused, OSError), match=error):
        release.install()
        check_pods(release)


def test_an_install_is_refused_while_kuberay_still_holds_the_last_raycluster(server):
    release = Release(server, "cpu")
    release.install()
    path = f"rayclusters/{release.all('rayclusters')[0]['metadata']['name']}"
    release.call("PATCH", path, {"metadata": {"finalizers": ["ray.io/gcs-ft-redis-cleanup-finalizer"]}})
    release.helm("uninstall", "chat")
    with pytest.raises(Refused, match=r"is still being deleted.*wait --for=delete"):
        release.install()
    release.call("PATCH", path, {"metadata": {"finalizers": None}})
    release.install()
    assert "deletionTimestamp" not in release.get(path)["metadata"]


def test_the_cpu_example_is_scheduled_on_read_write_once_storage_with_its_mounts_on_one_node(server):
    release = Release(server, "cpu")
    release.install(workers={"min": 3})
    for claim in (f"{release.name}-weights", f"data-{release.name}-redis-0"):
        add_volume(release, claim, "ReadWriteOnce")
    nodes = [f"{release.namespace}-{number}" for number in range(3)]
    for node in nodes:
        add_node(server, node, "any")
    reconcile(release)

    def placed():
        pods = release.all("pods", "worker") + release.all("pods", "controller")
        names = [pod["spec"].get("nodeName") for pod in pods]
        return len(names) == 4 and all(names) and names

    try:
        with server.controllers(release.namespace, node_grace_seconds=600):
            assert len(set(wait_for(placed, what="the pods to be scheduled"))) == 1
    finally:
        release.kubectl("delete", "nodes", *nodes)


def test_an_upgrade_keeps_what_rays_autoscaler_wrote(server):
    release = Release(server, "vllm")
    release.install()
    autoscale(release, 3)
    scaled = workers(release)
    release.upgrade(deployment={"served_names": ["chat"]})
    assert workers(release) == scaled

    release.upgrade("--force-conflicts", workers={"max": 9})
    assert workers(release) == scaled | {"maxReplicas": 9}
    autoscale(release, 4)
    release.helm("rollback", "chat", "2", "--force-conflicts")
    assert workers(release) == scaled


def test_generated_certificates_and_edited_keys_outlast_an_upgrade(server):
    release, values = Release(server, "cpu"), {"tls": {"enabled": True}}
    release.install(**values)
    release.call("PATCH", f"secrets/{release.name}", {"stringData": {"api-keys": "one key\nanother key"}})
    before = release.secret(), release.secret(f"{release.name}-tls")
    release.upgrade(**values)
    assert (release.secret(), release.secret(f"{release.name}-tls")) == before


@pytest.mark.parametrize("in_a_revision", [False, True], ids=["installed", "upgraded from 0.1.0"])
def test_a_rollback_brings_back_no_revoked_key(server, tmp_path, in_a_revision):
    release, values = Release(server, "cpu"), {"tls": {"enabled": True}}
    if in_a_revision:
        release.chart = shutil.copytree(CHART, tmp_path / "chart")
        template = release.chart / "templates/secrets.yaml"
        plain = template.read_text().replace("helm.sh/", "example.com/").replace("if $onCluster", "if false")
        template.write_text(plain)
        release.install(**values)
        before, release.chart = release.secret(), CHART
        release.upgrade(**values)
        assert release.secret() == before
    else:
        release.install(**values)
    release.upgrade(**values)
    release.call(
        "PATCH", f"secrets/{release.name}", {"stringData": {"api-keys": "new", "admin-keys": "newer"}}
    )
    release.call("PATCH", f"secrets/{release.name}-tls", {"stringData": {"tls.key": "renewed"}})
    current = release.secret(), release.secret(f"{release.name}-tls")
    release.helm("rollback", "chat", "2" if in_a_revision else "1")
    assert (release.secret(), release.secret(f"{release.name}-tls")) == current
    release.helm("uninstall", "chat")
    assert not release.all("secrets")


def test_secrets_redis_and_weights_can_be_the_users_own(server):
    release = Release(server, "sarvam-30b")
    release.install(
        auth={"existingSecret": "keys", "apiKeys": False},
        tls={"enabled": True, "existingSecret": "certificate", "clientCaSecret": "clients"},
        faultTolerance={"redis": {"address": "redis.example:6379"}},
        weights={"existingClaim": "models", "hubTokenSecret": "hub"},
    )
    check_pods(release)
    assert not release.all("statefulsets") and not release.all("persistentvolumeclaims")
    assert [secret["type"] for secret in release.all("secrets")] == ["helm.sh/release.v1"]
    assert {"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "hub", "key": "token"}}} in workers(
        release
    )["template"]["spec"]["containers"][0]["env"]


def test_a_new_image_must_serve_before_the_old_one_goes(server):
    release, new = Release(server, "cpu"), {"repository": "example.com/crossfeed", "tag": "two"}

    def routers():
        return {
            each["spec"]["template"]["spec"]["containers"][0]["image"].rpartition(":")[2]: each
            for each in release.all("deployments", "router")
        }

    def become_ready(tag):
        status = {"status": {"replicas": 2, "readyReplicas": 2}}
        release.call("PATCH", f"deployments/{routers()[tag]['metadata']['name']}/status", status)

    release.install()
    become_ready("one")
    (old_cluster,), old_routers = release.all("rayclusters"), routers()["one"]
    with pytest.raises(Refused, match="one is serving, and this upgrade would cut its streams"):
        release.upgrade(image=new)

    release.upgrade(image=new, blueGreen={"oldImage": {"tag": "one"}})
    assert old_cluster["spec"] in [each["spec"] for each in release.all("rayclusters")]
    assert routers()["one"]["metadata"]["generation"] == old_routers["metadata"]["generation"]
    selector = release.get(f"services/{release.name}")["spec"]["selector"]
    assert [
        selector.items() <= each["spec"]["template"]["metadata"]["labels"].items()
        for each in routers().values()
    ] == [True] * 2

    draining = {"oldImage": {"tag": "one"}, "oldRouters": False}
    with pytest.raises(Refused, match=r"no router of \S+two is ready"):
        release.upgrade(image=new, blueGreen=draining)
    become_ready("two")
    release.upgrade(image=new, blueGreen=draining)
    assert list(routers()) == ["two"] and len(release.all("rayclusters")) == 2

    release.upgrade(image=new)
    (cluster,) = release.all("rayclusters")
    assert ":two" in str(cluster["spec"]) and ":one" not in str(cluster["spec"])


def test_with_weights_on_nodes_the_controller_waits_for_them_unless_gpus_are_claimed(server, tmp_path):
    release = Release(server, "deepseek-v3-h200")
    release.install()
    (tmp_path / "token").write_text(release.token(release.name))
    shutil.copy(server.certificate, tmp_path / "ca.crt")
    for name, text in release.get(f"configmaps/{release.name}")["data"].items():
        (tmp_path / name).write_text(text)
    container = release.all("deployments", "controller")[0]["spec"]["template"]["spec"]["initContainers"][0]
    env = {"KUBERNETES_SERVICE_HOST": HUB, "KUBERNETES_SERVICE_PORT": str(PORT)}

    def waiter():
        return Command(
            tmp_path / "wait_for_weights.py",
            tmp_path,
            *container["args"][1:],
            command=[sys.executable],
            env=env,
        )

    def fetched(nodes):
        status = {"observedGeneration": 1, "desiredNumberScheduled": 3, "updatedNumberScheduled": 3}
        release.call(
            "PATCH", f"daemonsets/{release.name}-weights/status", {"status": status | {"numberReady": nodes}}
        )

    with waiter() as waiting:
        waiting.wait_for_line("0 of 0 nodes")
        fetched(2)
        waiting.wait_for_line("2 of 3 nodes")
        fetched(3)
        assert waiting.wait_for_exit() == 0 and "3 of 3" in waiting.log
    fetched(2)
    autoscale(release, 1)
    with waiter() as waiting:
        assert waiting.wait_for_exit() == 0
    account = f"--as=system:serviceaccount:{release.namespace}:{release.name}"
    with pytest.raises(Refused, match="forbidden"):
        release.kubectl("get", "secret", release.name, account)
