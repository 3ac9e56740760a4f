"""Stands in for a cluster's nodes: their kubelets, its volumes and its DNS. It also drives the KubeRay stand-in."""

import itertools
import sys
import threading
import time
import traceback
from contextlib import suppress
from datetime import UTC, datetime

from tests.helm import kuberay
from tests.helm.pod import Pod

_LEASES = "apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases"
_READY = {"conditions": [{"type": "Ready", "status": "True"}]}


def _renewal():
    return {"renewTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")}


def add_node(server, name, pool, memory="1Ti"):
    room = {"cpu": "64", "memory": memory, "pods": "110"}
    labels = {"kubernetes.io/hostname": name, "pool": pool}
    status = {"capacity": room, "allocatable": room, **_READY}
    server.call("POST", "api/v1/nodes", {"metadata": {"name": name, "labels": labels}, "status": status})
    server.call("POST", _LEASES, {"metadata": {"name": name}, "spec": _renewal()})


def add_volume(release, claim, mode):
    """A volume for this claim alone, which binds only if the claim asks for no other access mode."""
    spec = {
        "capacity": {"storage": "1Ti"},
        "accessModes": [mode],
        "hostPath": {"path": "/unused"},
        "claimRef": {"namespace": release.namespace, "name": claim},
    }
    name = f"{release.namespace}-{claim}"
    release.server.call("POST", "api/v1/persistentvolumes", {"metadata": {"name": name}, "spec": spec})


class Nodes:
    """Runs the release's pods where the scheduler puts them, and points its Services' names at them."""

    def __init__(self, release, disk):
        self.held = set()  # pods that the test itself will terminate
        self._release, self._disk = release, disk
        self._alive, self._pods, self._gone, self._stop_at = set(), {}, {}, {}
        self._numbers = itertools.count(2)
        self._lock, self._stopping = threading.RLock(), threading.Event()
        self._threads = [
            threading.Thread(target=self._repeat, args=each) for each in ((self._sync, 1), (self._renew, 2))
        ]
        (disk / "resolv.conf").write_text("nameserver 127.0.0.1\n")
        (disk / "hosts").touch()

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *exception):
        self._stopping.set()
        for thread in self._threads:
            thread.join()
        for pod in self._pods.values():
            pod.remove()

    def print_logs(self):
        for pod in (*self._gone.values(), *self._pods.values()):
            print(pod.log, file=sys.stderr)
        print(self._release.kubectl("get", "pods,events", "-o", "wide"), file=sys.stderr)

    def add(self, name, pool, **room):
        with self._lock:
            add_node(self._release.server, name, pool, **room)
            self._alive.add(name)

    def lose(self, name):
        """A power cut: no connection is closed, and the API server is told nothing."""
        with self._lock:
            self._alive.remove(name)
            lost = {uid: pod for uid, pod in self._pods.items() if pod.spec["nodeName"] == name}
            for pod in lost.values():
                pod.machine.cut_off()
            for uid in lost:
                self._remove(uid)
            return list(lost.values())

    def pods(self, component):
        """Those that are running."""
        with self._lock:
            return [
                pod for pod in self._pods.values() if pod.labels["app.kubernetes.io/component"] == component
            ]

    def terminating(self):
        return {
            each["metadata"]["name"]
            for each in self._release.all("pods")
            if "deletionTimestamp" in each["metadata"]
        }

    def behind(self, service):
        """The pods that would be given a new connection."""
        selector, terminating = (
            self._release.get(f"services/{service}")["spec"]["selector"],
            self.terminating(),
        )
        return [
            pod
            for pod in list(self._pods.values())
            if selector.items() <= pod.labels.items()
            and pod.name not in terminating
            and pod.passes("readinessProbe")
        ]

    def _repeat(self, step, seconds):
        while not self._stopping.wait(seconds):
            try:
                step()
            except OSError:  # such as an object that has just been deleted
                traceback.print_exc()

    def _renew(self):
        call = self._release.server.call
        for node in call("GET", "api/v1/nodes")["items"]:
            if (name := node["metadata"]["name"]) in self._alive:
                call("PATCH", f"{_LEASES}/{name}", {"spec": _renewal()})
                if node["status"]["conditions"][0]["status"] != "True":  # this machine had stalled
                    call("PATCH", f"api/v1/nodes/{name}/status", {"status": _READY})

    def _sync(self):
        kuberay.reconcile(self._release)
        with self._lock:
            objects = {each["metadata"]["uid"]: each for each in self._release.all("pods")}
            for uid in self._pods.keys() - objects.keys():
                self._remove(uid)
            here = {uid: each for uid, each in objects.items() if each["spec"].get("nodeName") in self._alive}
            new = here.keys() - self._pods.keys() - self._gone.keys()
            for uid in new:
                self._pods[uid] = Pod(here[uid], next(self._numbers), self._release, self._disk)
            self._publish_names(objects)
            for uid in new:
                self._pods[uid].start()
            for uid, each in here.items():
                if "deletionTimestamp" in each["metadata"]:
                    self._terminate(uid, each["metadata"])
                if uid in self._pods:
                    self._report(self._pods[uid], each["status"])

    def _terminate(self, uid, metadata):
        pod = self._pods.get(uid)
        if (
            pod
            and not pod.ended
            and datetime.now(UTC) < datetime.fromisoformat(metadata["deletionTimestamp"])
        ):
            stop_at = self._stop_at.setdefault(uid, time.monotonic() + pod.pre_stop_seconds)
            if pod not in self.held and time.monotonic() >= stop_at:
                pod.terminate()
            return
        if pod:
            self._remove(uid)
        with suppress(OSError):
            options = {"gracePeriodSeconds": 0, "preconditions": {"uid": uid}}
            self._release.call("DELETE", f"pods/{metadata['name']}", options)

    def _remove(self, uid):
        self._gone[uid] = pod = self._pods.pop(uid)
        pod.remove()

    def _report(self, pod, reported):
        phase = pod.phase
        probed = "readinessProbe" in pod.spec["containers"][0]
        ready = str(phase == "Running" and (not probed or pod.passes("readinessProbe")))
        state = {"running": {}} if phase == "Running" else {"waiting": {}}
        status = {
            "podIP": pod.address,
            "phase": phase,
            "conditions": [{"type": kind, "status": ready} for kind in ("Ready", "ContainersReady")],
            "containerStatuses": [{"name": pod.spec["containers"][0]["name"], "state": state}],
        }
        conditions = {each["type"]: each["status"] for each in reported.get("conditions", ())}
        if (reported["phase"], conditions.get("Ready")) != (phase, ready):
            self._release.call("PATCH", f"pods/{pod.name}/status", {"status": status})

    def _publish_names(self, objects):
        """A lost pod keeps its name for as long as its object lasts, as behind KubeRay's headless Service."""
        pods = [pod for uid, pod in (self._pods | self._gone).items() if uid in objects]
        services = {
            each["metadata"]["name"]: each["spec"]["selector"] for each in self._release.all("services")
        }
        for name in {pod.labels.get("ray.io/cluster") for pod in pods} - {None}:
            services[f"{name}-head-svc"] = {"ray.io/cluster": name, "ray.io/node-type": "head"}
        lines = ["127.0.0.1 localhost", *(f"{pod.address} {pod.name}" for pod in pods)]
        for service, selector in services.items():
            behind = [pod for pod in pods if selector.items() <= pod.labels.items()]
            lines += [f"{pod.address} {service}.{self._release.namespace}.svc" for pod in behind[:1]]
        # In place and in one write, since the pods have this very file mounted.
        with (self._disk / "hosts").open("r+") as hosts:
            hosts.write("\n".join([*lines, ""]).ljust(4000) + "\n")
