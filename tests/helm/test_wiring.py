"""The CPU example, installed and run: each test leaves the cluster serving for the next."""

import json
import re
import ssl
import subprocess
import urllib.request
from contextlib import contextmanager
from types import SimpleNamespace

import psutil
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from crossfeed import Client, Tls
from tests.helm.kubernetes import IMAGE, Refused, Release, direct, of_kind
from tests.helm.nodes import Nodes, add_volume
from tests.helm.service import service_address
from tests.support.serving import wait_for
from tests.support.tiny import random_prompt
from tests.support.workload import Traffic, kinds_of_request, outcome_of, write_byte_checkpoint

pytestmark = pytest.mark.timeout(600)
TIMEOUT = 240
MODEL = "/var/cache/crossfeed/tiny"
VALUES = {
    "deployment": {
        "model": MODEL,
        "failures": {"timeout": "20s", "max_backoff": "0s"},  # other tests may starve a rank
        "placement": {"devices_per_rank": 1},  # all the pods share this machine's cores
    },
    "image": IMAGE["image"] | {"routerRepository": "example.com/router"},
    "workers": {"cpus": 1, "nodeSelector": {"pool": "workers"}},
    "head": {"nodeSelector": {"pool": "head"}},
    "controller": {"nodeSelector": {"pool": "front"}},
    "router": {"nodeSelector": {"pool": "front"}},
    "nodeLoss": {"tolerationSeconds": 1},
    "weights": {"accessMode": "ReadWriteMany"},
    "tls": {"enabled": True},
    "monitoring": {"podMonitor": True, "rules": True, "dashboard": True},
}


class Installed(SimpleNamespace):
    def client(self, *addresses):
        keys = self.release.secret()
        return Client(
            addresses or [f"{pod.address}:50051" for pod in self.nodes.pods("router")],
            api_key=keys["api-keys"],
            admin_key=keys["admin-keys"],
            tls=Tls(ca=self.authority, server_name=f"{self.release.name}.{self.release.namespace}.svc"),
        )

    def http(self, router, path, body=None):
        trust = ssl.create_default_context(cafile=self.authority)
        trust.check_hostname = False
        headers = {
            "Authorization": f"Bearer {self.release.secret()['api-keys']}",
            "Content-Type": "application/json",
        }
        request = urllib.request.Request(
            f"https://{router.address}:8000{path}", body and json.dumps(body).encode(), headers
        )
        return direct(trust).open(request, timeout=TIMEOUT)

    @contextmanager
    def http_stream(self, router):
        """It has begun when the block starts, and must go on to its end."""
        body = {"model": MODEL, "prompt": "a", "max_tokens": 400, "ignore_eos": True, "stream": True}
        with self.http(router, "/v1/completions", body) as stream:
            stream.readline()
            yield
            *_, last, done = [line for line in stream if line.strip()]
        assert b'"length"' in last and b"[DONE]" in done

    def wait_until_ready(self, component, count, seconds=TIMEOUT):
        def ready():
            pods = self.nodes.pods(component)
            return len(pods) == count and all(pod.passes("readinessProbe") for pod in pods) and pods

        return wait_for(ready, seconds, f"{count} ready {component} pods")

    def wait_until_settled(self, condition=lambda status: True):
        def settled():
            status = client.status()
            return status.controller.connected and status.controller.settled and condition(status) and status

        with self.client() as client:
            return wait_for(settled, TIMEOUT, "the cluster to settle")

    def failed_groups(self):
        return self.wait_until_settled().controller.failed_groups

    def decode_worker(self):
        (host,) = [
            group.ranks[0].host for group in self.wait_until_settled().groups if group.role == "decode"
        ]
        (pod,) = [pod for pod in self.nodes.pods("worker") if pod.address == host]
        return pod


def ranks(status):
    return {(group.name, rank.host, rank.pid) for group in status.groups for rank in group.ranks}


@pytest.fixture(scope="module")
def installed(server, tmp_path_factory):
    release, disk = Release(server, "cpu"), tmp_path_factory.mktemp("disk")
    notes = release.install(**VALUES)
    folder = write_byte_checkpoint(disk / f"{release.name}-weights/tiny", max_position_embeddings=2048)
    (disk / "ca.crt").write_text(release.secret(f"{release.name}-tls")["ca.crt"])
    add_volume(release, f"{release.name}-weights", "ReadWriteMany")
    add_volume(release, f"data-{release.name}-redis-0", "ReadWriteOnce")
    with Nodes(release, disk) as nodes:
        for pool in ("head", "front"):
            nodes.add(pool, pool)
        for number in range(6):
            nodes.add(f"worker-{number}", "workers", memory="16Gi")  # room for one worker
        with server.controllers(release.namespace):
            yield Installed(
                release=release, nodes=nodes, folder=folder, authority=disk / "ca.crt", notes=notes
            )


@pytest.fixture
def cluster(installed, request):
    request.addfinalizer(installed.nodes.print_logs)
    installed.wait_until_ready("router", 2)
    installed.wait_until_settled()
    return installed


@pytest.fixture
def traffic(cluster):
    with (
        cluster.client() as client,
        Traffic(client, cluster.folder, streams=2, prompts=1, pause=0.3) as traffic,
    ):
        yield traffic


def test_rays_autoscaler_brings_the_workers_and_every_probe_passes(cluster):
    (ray_cluster,) = cluster.release.all("rayclusters")
    (workers,) = ray_cluster["spec"]["workerGroupSpecs"]
    assert workers["minReplicas"] == 0 and workers["replicas"] >= 2
    assert len({host for _, host, _ in ranks(cluster.wait_until_settled())}) == 2
    (raylet,) = [each for each in cluster.decode_worker().processes() if each.name() == "raylet"]
    assert raylet.rlimit(psutil.RLIMIT_NOFILE)[0] > 1024
    for component in ("redis", "head", "controller", "worker", "router"):
        pod = cluster.nodes.pods(component)[0]
        assert all(pod.passes(probe) for probe in ("startupProbe", "livenessProbe", "readinessProbe")), (
            component
        )


def test_helm_test_is_served_through_prefill_and_decode(cluster):
    (template,) = of_kind(
        filter(None, yaml.safe_load_all(cluster.release.helm("get", "hooks", "chat"))), "Pod"
    )
    cluster.release.call("POST", "pods", template)
    (pod,) = wait_for(lambda: cluster.nodes.pods("test"), what="the test pod to start")
    wait_for(lambda: pod.ended, TIMEOUT, "the test pod")
    assert pod.exit_code() == 0 and "decode-0" in pod.log
    with cluster.client() as client:
        assert client.generate(
            random_prompt(900), max_tokens=4, ignore_eos=True
        ).summary.route.kv_transfer_bytes


def test_the_first_request_in_the_notes_succeeds(cluster, tmp_path):
    script = re.search(r"port-forward .*?\n(.*?)\n\n", cluster.notes, re.DOTALL)[1]
    script = script.replace("::127.0.0.1:", f"::{cluster.nodes.pods('router')[0].address}:")
    output = subprocess.run(
        ["bash", "-ec", f"export no_proxy='*'\n{script}"], cwd=tmp_path, capture_output=True, check=True
    )
    assert json.loads(output.stdout)["usage"]["completion_tokens"] > 0


def test_every_metric_and_label_of_the_rules_and_the_dashboard_is_in_a_scrape(cluster):
    release = cluster.release
    with cluster.client() as client:
        client.generate(random_prompt(20), max_tokens=4)
    cluster.wait_until_settled(lambda status: any(group.expert_imbalance for group in status.groups))
    monitor = json.loads(release.kubectl("get", "podmonitor", release.name, "-o", "json"))["spec"]
    with cluster.http(cluster.nodes.pods("router")[0], monitor["podMetricsEndpoints"][0]["path"]) as page:
        families = text_string_to_metric_families(page.read().decode())
        samples = [sample for family in families for sample in family.samples]
    rules = json.loads(release.kubectl("get", "prometheusrule", release.name, "-o", "json"))["spec"]
    (dashboard,) = map(json.loads, release.get(f"configmaps/{release.name}-dashboard")["data"].values())
    users = [
        *rules["groups"][0]["rules"],
        *(each for panel in dashboard["panels"] for each in panel["targets"]),
    ]
    assert len(users) > 20
    for user in users:
        grouped = {
            label for labels in re.findall(r"by \((.*?)\)", user["expr"]) for label in labels.split(", ")
        }
        uses = re.findall(r"(crossfeed_\w+)\{(.*?)\}", user["expr"])
        assert len(uses) == user["expr"].count("crossfeed_") > 0
        for name, selector in uses:
            wanted = dict(re.findall(r'(\w+)="(.*?)"', selector))
            assert wanted.pop("job") == f"{release.namespace}/{release.name}"
            assert any(
                sample.name == name
                and wanted.items() <= sample.labels.items()
                and grouped
                <= {"job", "model", *sample.labels}  # only a router of several models adds `model`
                for sample in samples
            ), user["expr"]


def test_a_new_policy_reaches_the_controller_and_restarts_no_rank(cluster):
    before = cluster.wait_until_settled()
    policy = {"policy": "slo", "dry_run": True, "targets": {"ttft_p95": "2s"}}
    cluster.release.upgrade(**VALUES | {"deployment": VALUES["deployment"] | {"autoscaling": policy}})
    cluster.nodes.pods("controller")[0].project_files()
    after = cluster.wait_until_settled(
        lambda status: status.autoscaling and status.autoscaling.policy == "slo"
    )
    assert ranks(after) == ranks(before)


def test_a_router_that_is_stopped_finishes_its_streams(cluster, traffic):
    router = cluster.nodes.pods("router")[0]
    cluster.nodes.held.add(router)
    cluster.release.call("DELETE", f"pods/{router.name}")
    with cluster.http_stream(router):
        router.terminate()
        wait_for(lambda: not router.passes("readinessProbe"), what="the router to stop being ready")
    wait_for(lambda: router.ended, router.spec["terminationGracePeriodSeconds"], "the router to exit")
    assert router.exit_code() == 0


def test_the_groups_outlive_the_heads_node_and_the_next_head_knows_them(cluster, traffic):
    before, nodes = cluster.wait_until_settled(), cluster.nodes
    (controller,) = nodes.pods("controller")
    restarts, finished = controller.restarts, traffic.finished
    lost = nodes.lose("head")
    assert {pod.labels["app.kubernetes.io/component"] for pod in lost} == {"head", "redis", "pod-reaper"}
    wait_for(lambda: nodes.terminating() == {pod.name for pod in lost}, TIMEOUT, "the pods' eviction")
    wait_for(lambda: traffic.finished > finished + 12, TIMEOUT, "requests to be served without a head")
    nodes.add("spare", "head")
    # On a busy machine a raylet may give up on its agents. That head is then replaced in turn.
    wait_for(
        lambda: any("Listing pods" in head.log for head in nodes.pods("head")),
        2 * TIMEOUT,
        "the autoscaler",
    )
    cluster.wait_until_ready("head", 1)
    after = cluster.wait_until_settled()
    assert ranks(after) == ranks(before) and not after.controller.failed_groups
    assert controller.restarts == restarts and not nodes.terminating()


def test_a_worker_whose_node_is_lost_is_replaced_though_its_pod_stays_terminating(cluster, traffic):
    """This also shows that the new head places groups, and that an autoscaler that exits starts again."""
    worker, failed = cluster.decode_worker(), cluster.failed_groups()
    assert len(cluster.nodes.pods("worker")) == 2, "an idle worker would hide a missing replacement"
    (head,) = cluster.nodes.pods("head")
    for process in head.processes():
        if "kuberay-autoscaler" in process.cmdline():
            process.kill()
    cluster.nodes.lose(worker.spec["nodeName"])
    cluster.wait_until_settled(lambda status: status.controller.failed_groups == failed + 1)
    assert cluster.decode_worker() is not worker
    (reaper,) = cluster.nodes.pods("pod-reaper")
    wait_for(lambda: f"Force-deleted {worker.name}" in reaper.log, TIMEOUT, "the lost pod to be reaped")
    assert head.log.count("Starting the autoscaler") == 2


def test_a_worker_that_is_evicted_leaves_once_its_group_has_a_replacement(cluster, traffic):
    worker, failed = cluster.decode_worker(), cluster.failed_groups()
    cluster.release.call("DELETE", f"pods/{worker.name}")
    wait_for(lambda: worker.ended, TIMEOUT, "the worker to exit by itself")
    assert cluster.decode_worker() is not worker and cluster.failed_groups() == failed
    assert worker.name not in cluster.nodes.pods("pod-reaper")[0].log


def test_ranks_that_keep_crashing_leave_nothing_in_shared_memory(cluster):
    def segments():
        return [
            path for pod in cluster.nodes.pods("worker") for path in pod.volume("shared-memory").iterdir()
        ]

    before, failed = len(segments()), cluster.failed_groups()
    for crashes in (failed + 1, failed + 2):
        (rank,) = [
            process for process in cluster.decode_worker().processes() if "ray::Rank" in process.name()
        ]
        rank.kill()
        cluster.wait_until_settled(lambda status: status.controller.failed_groups == crashes)  # noqa: B023
        assert not rank.is_running() or rank.status() == psutil.STATUS_ZOMBIE
    assert len(segments()) <= before, segments()


@pytest.mark.exhaustive
@pytest.mark.timeout(900)
def test_a_new_image_takes_over_behind_the_service_and_cuts_no_stream(cluster):
    release, nodes = cluster.release, cluster.nodes
    old_routers, old_image = nodes.pods("router"), {"oldImage": {"tag": IMAGE["image"]["tag"]}}
    sampling = kinds_of_request(cluster.folder, max_tokens=400)[3]

    def upgrade(**blue_green):
        image = VALUES["image"] | {"tag": "two"}
        release.upgrade("--force-conflicts", **VALUES | {"image": image}, blueGreen=blue_green)

    def ready_routers():
        return [each["status"].get("readyReplicas") for each in release.all("deployments", "router")]

    with (
        service_address(nodes, release.name, 50051) as service,
        cluster.client(service) as client,
        Traffic(
            client, cluster.folder, streams=1, max_tokens=8, prompts=1, pause=1
        ),  # nodes start slowly enough
    ):
        undisturbed = outcome_of(client.stream([5], **sampling))
        upgrade(**old_image)
        wait_for(lambda: ready_routers() == [2, 2], 2 * TIMEOUT, "the new routers")
        assert not nodes.terminating()

        nodes.held.update(old_routers)
        upgrade(**old_image, oldRouters=False)
        wait_for(lambda: nodes.terminating() == {pod.name for pod in old_routers}, what="their deletion")
        with pytest.raises(Refused, match="is still ending its streams"):
            upgrade()
        in_time, too_slow = old_routers
        with cluster.http_stream(in_time):
            in_time.terminate()
        with cluster.client(f"{too_slow.address}:50051", service) as pinned:
            stream = pinned.stream([5], **sampling)
            first = next(stream)
            too_slow.remove()  # as at the end of its grace period
            assert outcome_of([first, *stream]) == undisturbed
        wait_for(lambda: not nodes.terminating(), TIMEOUT, "the old routers to go")
        wait_for(
            lambda: any(stream.request_id in router.log for router in nodes.pods("router")),
            what="a new router to log the resumed stream",
        )

        old_stack = old_routers[0].labels["crossfeed/stack"]
        upgrade()
        wait_for(
            lambda: all(
                "deletionTimestamp" in pod["metadata"]
                for pod in release.get(f"pods?labelSelector=crossfeed/stack={old_stack}")["items"]
            ),
            what="the old image's pods to be deleted",
        )
    assert not cluster.failed_groups()
