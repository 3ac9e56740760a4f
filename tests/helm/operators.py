"""Stands in for Kubernetes' controllers, its DNS and the KubeRay operator. Ray's autoscaler is the real one."""

import copy
import itertools
import sys
import threading
from contextlib import suppress

from tests.helm.pod import Pod

_TOKEN_PATH = "/var/run/secrets/kubernetes.io/serviceaccount"


def ray_pod(cluster, kind):
    """The pod that KubeRay 1.7 makes of a group's template, in what bears on the chart."""
    name, spec = cluster["metadata"]["name"], cluster["spec"]
    assert cluster["metadata"]["annotations"]["ray.io/overwrite-container-cmd"] == "true"
    group = spec["headGroupSpec"] if kind == "head" else spec["workerGroupSpecs"][0]
    pod, group_name = copy.deepcopy(group["template"]), group.get("groupName", "headgroup")
    pod["metadata"]["labels"] |= {
        "ray.io/cluster": name,
        "ray.io/node-type": kind,
        "ray.io/group": group_name,
    }
    pod["spec"]["restartPolicy"] = "Never"
    own_name = {"fieldRef": {"fieldPath": "metadata.name"}}
    token = {"secretKeyRef": {"name": spec["authOptions"]["secretName"], "key": "auth_token"}}
    authentication = [
        {"name": "RAY_AUTH_MODE", "value": "token"},
        {"name": "RAY_AUTH_TOKEN", "valueFrom": token},
    ]
    ray = pod["spec"]["containers"][0]
    ray["env"] += [
        *authentication,
        {"name": "RAY_CLOUD_INSTANCE_ID", "valueFrom": own_name},
        {"name": "RAY_NODE_TYPE_NAME", "value": group_name},
    ]
    redis = spec["gcsFaultToleranceOptions"]
    if kind == "worker":
        ray["env"] += [{"name": "RAY_gcs_rpc_server_reconnect_timeout_s", "value": "600"}]
        head = f"{name}-head-svc.{cluster['metadata']['namespace']}.svc:6379"
        check = {"name": "wait-gcs-ready", "command": ["ray", "health-check", f"--address={head}"]}
        pod["spec"]["initContainers"] = [
            check | {key: ray[key] for key in ("image", "env", "volumeMounts", "securityContext")}
        ]
        return pod

    ray["env"] += [
        {"name": "RAY_enable_autoscaler_v2", "value": "true"},
        {"name": "RAY_external_storage_namespace", "value": cluster["metadata"]["uid"]},
        {"name": "RAY_REDIS_ADDRESS", "value": redis["redisAddress"]},
        {"name": "REDIS_PASSWORD", **redis["redisPassword"]},
    ]
    options, namespace = spec["autoscalerOptions"], cluster["metadata"]["namespace"]
    autoscaler = {
        "name": "autoscaler",
        "image": ray["image"],
        "command": [
            "ray",
            "kuberay-autoscaler",
            f"--cluster-name={name}",
            f"--cluster-namespace={namespace}",
        ],
        # Unlike KubeRay, we tell it its address, or it would look up its route to a public one.
        "args": ["--gcs-address=$(POD_IP):6379"],
        "env": [
            {"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
            {"name": "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "value": "0"},
            {"name": "RAY_HEAD_POD_NAME", "valueFrom": own_name},
            {"name": "AUTOSCALER_UPDATE_INTERVAL_S", "value": "2"},
            *authentication,
            *options["env"],
        ],
        "securityContext": options["securityContext"],
        "volumeMounts": [*options["volumeMounts"], {"name": "token", "mountPath": _TOKEN_PATH}],
    }
    pod["spec"]["serviceAccountName"] = name
    pod["spec"]["containers"].append(autoscaler)
    pod["spec"]["volumes"].append(
        {"name": "token", "projected": {"sources": [{"serviceAccountToken": {"path": "token"}}]}}
    )
    return pod


def make_head_account(release, name):
    release.kubectl("create", "serviceaccount", name)
    release.kubectl("create", "role", name, "--verb=get,list,watch,patch", "--resource=pods,rayclusters")
    account = f"--serviceaccount={release.namespace}:{name}"
    release.kubectl("create", "rolebinding", name, f"--role={name}", account)


def pod_templates(release):
    """Of every workload, each with its number of pods."""
    for workload in (*release.all("statefulsets"), *release.all("deployments"), *release.all("daemonsets")):
        template = workload["spec"]["template"]
        for claim in workload["spec"].get("volumeClaimTemplates", ()):
            name = claim["metadata"]["name"]
            template["spec"]["volumes"] = [{"name": name, "persistentVolumeClaim": {"claimName": name}}]
        yield template, workload["spec"].get("replicas", 1)
    for cluster in release.all("rayclusters"):
        yield ray_pod(cluster, "head"), 1
        yield ray_pod(cluster, "worker"), cluster["spec"]["workerGroupSpecs"][0]["replicas"]


def _owner(labels):
    return labels["app.kubernetes.io/component"], labels.get("crossfeed/stack")


class Operators:
    """Keeps the release's pods running, and its Services' names pointing at them."""

    def __init__(self, release, disk):
        self.paused = set()  # components whose pods are not replaced for now
        self._release, self._disk = release, disk
        self._pods, self._labels, self._gone, self._accounts = {}, {}, [], set()
        self._numbers = itertools.count(2)
        self._lock, self._stopping = threading.RLock(), threading.Event()
        self._thread = threading.Thread(target=self._run)
        (disk / "resolv.conf").write_text("nameserver 127.0.0.1\n")
        (disk / "hosts").touch()

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *exception):
        self._stopping.set()
        self._thread.join()
        for pod in self._pods.values():
            pod.remove()

    def print_logs(self):
        for pod in (*self._gone, *self._pods.values()):
            print(pod.log, file=sys.stderr)

    def pods(self, component):
        with self._lock:
            return [
                pod
                for name, pod in self._pods.items()
                if self._labels[name]["app.kubernetes.io/component"] == component
            ]

    def orphans(self):
        """The pods whose workload has been deleted."""
        with self._lock:
            owners = {_owner(template["metadata"]["labels"]) for template, _ in pod_templates(self._release)}
            return [pod for name, pod in self._pods.items() if _owner(self._labels[name]) not in owners]

    def behind(self, service):
        """The pods that would be given a new connection."""
        selector = self._release.get(f"services/{service}")["spec"]["selector"]
        pods = [
            self._pods.get(each["metadata"]["name"])
            for each in self._release.all("pods")
            if selector.items() <= each["metadata"]["labels"].items()
            and "deletionTimestamp" not in each["metadata"]
        ]
        return [pod for pod in pods if pod and pod.passes("readinessProbe")]

    def create(self, template):
        with self._lock:
            number, labels = next(self._numbers), template["metadata"]["labels"]
            if labels.get("ray.io/node-type") == "head" and labels["ray.io/cluster"] not in self._accounts:
                make_head_account(self._release, labels["ray.io/cluster"])
                self._accounts.add(labels["ray.io/cluster"])
            name = f"{labels['app.kubernetes.io/component']}-{number}"
            body = {
                "metadata": {"name": name, "labels": labels},
                "spec": template["spec"] | {"nodeName": name},
            }
            spec = self._release.call("POST", "pods", body)["spec"]
            self._pods[name] = pod = Pod(name, spec, number, self._release, self._disk)
            self._labels[name] = labels
            self._publish_names()
            pod.start()
            state = {"name": spec["containers"][0]["name"], "state": {"running": {}}}
            status = {"podIP": pod.address, "phase": "Running", "containerStatuses": [state]}
            self._release.call("PATCH", f"pods/{name}/status", {"status": status})
            return pod

    def evict(self, pod):
        """Marks it as terminating, and sends SIGTERM. It is removed when it has exited."""
        self._release.call("DELETE", f"pods/{pod.name}")
        pod.terminate()

    def lose(self, pod):
        with self._lock:
            pod.remove()
            self._gone.append(self._pods.pop(pod.name))
            with suppress(OSError):
                self._release.call("DELETE", f"pods/{pod.name}?gracePeriodSeconds=0")
            self._publish_names()

    def _run(self):
        while not self._stopping.wait(0.5):
            with self._lock:
                for pod in [pod for pod in self._pods.values() if pod.ended]:
                    self.lose(pod)
                for template, count in pod_templates(self._release):
                    owner = _owner(template["metadata"]["labels"])
                    running = sum(_owner(self._labels[name]) == owner for name in self._pods)
                    if running < count and owner[0] not in self.paused:
                        self.create(template)

    def _publish_names(self):
        services = {
            each["metadata"]["name"]: each["spec"]["selector"] for each in self._release.all("services")
        }
        for cluster in self._release.all("rayclusters"):
            name = cluster["metadata"]["name"]
            services[f"{name}-head-svc"] = {"ray.io/cluster": name, "ray.io/node-type": "head"}
        lines = ["127.0.0.1 localhost", *(f"{pod.address} {name}" for name, pod in self._pods.items())]
        for service, selector in services.items():
            behind = [
                pod for name, pod in self._pods.items() if selector.items() <= self._labels[name].items()
            ]
            lines += [f"{pod.address} {service}.{self._release.namespace}.svc" for pod in behind[:1]]
        # In place and in one write, since the pods have this very file mounted.
        with (self._disk / "hosts").open("r+") as hosts:
            hosts.write("\n".join([*lines, ""]).ljust(4000) + "\n")
