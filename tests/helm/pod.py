"""Stands in for the kubelet: runs a pod's spec as local processes, in namespaces of their own.

Commands, variables, mount paths, ports and probes are used as they are written. The image is this machine's
files, read-only and without capabilities, and a router image lacks the packages that docker/router.Dockerfile leaves
out. The user and the limits on resources are not applied.
"""

import os
import re
import shlex
import signal
import socket
import ssl
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import psutil

from tests.helm.kubernetes import PORT, ROOT, direct
from tests.network.machines import HUB, Machine

_IMAGE_ENV = {
    "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    "KUBERNETES_SERVICE_HOST": HUB,
    "KUBERNETES_SERVICE_PORT": str(PORT),
    "KUBERNETES_SERVICE_PORT_HTTPS": str(PORT),
} | {name: value for name, value in os.environ.items() if name.startswith("OPENBLAS_")}


def expand(text, env):
    return re.sub(r"\$\$|\$\((\w+)\)", lambda match: env[match[1]] if match[1] else "$", text)


class Pod:
    def __init__(self, manifest, number, release, disk):
        """`disk` holds the hosts file, and a folder for each claim and pod."""
        self.name = name = manifest["metadata"]["name"]
        self.labels, self.spec, self.restarts = manifest["metadata"]["labels"], manifest["spec"], 0
        self._release, self._disk, self.folder = release, disk, disk / f"pod-{number}"
        self.folder.mkdir()
        self.machine = Machine(number)
        self.address = self.machine.address
        namespaces = ["--pid", "--fork", "--kill-child", "--mount-proc", "--ipc", "--uts"]
        self._sandbox = subprocess.Popen(
            [*self.machine.enter, "unshare", *namespaces, "sh", "-c", f"hostname {name}; echo; cat; :"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        self._sandbox.stdout.readline()
        (self._pause,) = psutil.Process(self._sandbox.pid).children()
        self._running, self._stopping = {}, threading.Event()
        self._life = threading.Thread(target=self._live, daemon=True)

    def start(self):
        self.project_files()
        self._life.start()

    @property
    def ended(self):
        return not self._life.is_alive()

    @property
    def phase(self):
        if self.spec["containers"][0]["name"] not in self._running:
            return "Pending"
        return "Running" if not self.ended else "Failed" if self.exit_code() else "Succeeded"

    @property
    def log(self):
        return "\n".join(f"== {self.name} {log.name}\n{log.read_text()}" for log in self.folder.glob("*.log"))

    def exit_code(self):
        return self._running[self.spec["containers"][0]["name"]].poll()

    def processes(self):
        namespace = Path(f"/proc/{self._pause.pid}/ns/pid").readlink()
        for process in psutil.process_iter():
            with suppress(OSError):
                if Path(f"/proc/{process.pid}/ns/pid").readlink() == namespace:
                    yield process

    def passes(self, probe, container=None):
        container = container or self.spec["containers"][0]
        handler = container[probe].get("httpGet") or container[probe]["tcpSocket"]
        ports = {port["name"]: port["containerPort"] for port in container.get("ports", ())}
        port = ports.get(handler["port"], handler["port"])
        with suppress(OSError):
            if "path" in handler:
                url = f"{handler['scheme'].lower()}://{self.address}:{port}{handler['path']}"
                direct(ssl._create_unverified_context()).open(url, timeout=5).close()
            else:
                socket.create_connection((self.address, port), 5).close()
            return True
        return False

    @property
    def pre_stop_seconds(self):
        lifecycle = self.spec["containers"][0].get("lifecycle")
        return lifecycle["preStop"]["sleep"]["seconds"] if lifecycle else 0

    def terminate(self):
        if self._stopping.is_set():
            return
        self._stopping.set()
        for container in self.spec["containers"]:
            with suppress(KeyError, psutil.NoSuchProcess):
                for process in psutil.Process(self._running[container["name"]].pid).children():
                    process.send_signal(signal.SIGTERM)

    def remove(self):
        """Whatever still runs is killed."""
        self._stopping.set()
        if self._sandbox.poll() is None:
            self._pause.kill()
            for process in self._running.values():
                process.wait()
            self._sandbox.communicate()
            self.machine.__exit__()

    def project_files(self):
        for volume in self.spec.get("volumes", ()):
            folder = self.volume(volume["name"])
            folder.mkdir(exist_ok=True)
            for name, text in self._files(volume).items():
                (folder / ".new").write_text(text)
                (folder / ".new").replace(folder / name)

    def volume(self, name):
        (volume,) = [volume for volume in self.spec["volumes"] if volume["name"] == name]
        claim = volume.get("persistentVolumeClaim")
        return self._disk / claim["claimName"] if claim else self.folder / name

    def _files(self, volume):
        if "configMap" in volume:
            return self._release.get(f"configmaps/{volume['configMap']['name']}")["data"]
        if "projected" in volume:
            token = self._release.token(self.spec["serviceAccountName"])
            return {"token": token, "ca.crt": self._release.server.certificate.read_text()}
        if source := volume.get("secret"):
            data = self._release.secret(source["secretName"])
            return {item["path"]: data[item["key"]] for item in source.get("items", ())} or data
        return {}

    def _live(self):
        for container in self.spec.get("initContainers", ()):
            self._launch(container)
            is_sidecar = container.get("restartPolicy") == "Always"
            while not (
                self.passes("startupProbe", container)
                if is_sidecar
                else self._running[container["name"]].poll() == 0
            ):
                if self._stopping.wait(0.2):
                    return
                self._restart_if_failed(container)
        sidecars = [each for each in self.spec.get("initContainers", ()) if each.get("restartPolicy")]
        for container in self.spec["containers"]:
            self._launch(container)
        while self.spec["restartPolicy"] == "Always" and not self._stopping.wait(0.5):
            for container in (*sidecars, *self.spec["containers"]):
                self._restart_if_failed(container)
        self._running[self.spec["containers"][0]["name"]].wait()

    def _restart_if_failed(self, container):
        if self._running[container["name"]].poll() and not self._stopping.wait(1):
            self.restarts += 1
            self._launch(container)

    def _launch(self, container):
        env = dict(_IMAGE_ENV)
        if "router" in container["image"]:
            env["PYTHONPATH"] = self._hide_packages()
        for variable in container.get("env", ()):
            env[variable["name"]] = self._value(variable, env)
        command = [expand(word, env) for word in (*container["command"], *container.get("args", ()))]
        security = container["securityContext"]
        assert security["readOnlyRootFilesystem"] and security["capabilities"] == {"drop": ["ALL"]}
        script = " && ".join(map(shlex.join, self._mounts(container))) + ' && exec "$@"'
        enter = ["nsenter", f"--target={self._pause.pid}", "--net", "--mount", "--pid", "--ipc", "--uts"]
        confine = ["prlimit", "--nofile=1024:"]  # containerd's soft limit
        confine += ["setpriv", "--bounding-set=-all", "--inh-caps=-all", "--no-new-privs"]
        with (self.folder / f"{container['name']}.log").open("a") as log:
            self._running[container["name"]] = subprocess.Popen(
                [*enter, "unshare", "--mount", "sh", "-c", script, "sh", *confine, *command],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def _hide_packages(self):
        packages = re.search(
            r"install-packages /source (.*)", (ROOT / "docker/router.Dockerfile").read_text()
        )
        folder = self.folder / "image"
        folder.mkdir(exist_ok=True)
        (folder / "sitecustomize.py").write_text(
            f"import sys\nsys.modules.update(dict.fromkeys({packages[1].split()}))"
        )
        return "/run/image"

    def _value(self, variable, env):
        source = variable.get("valueFrom", {})
        if key := source.get("secretKeyRef"):
            return self._release.secret(key["name"])[key["key"]]
        if field := source.get("fieldRef"):
            return {"status.podIP": self.address, "metadata.name": self.name}[field["fieldPath"]]
        return expand(variable["value"], env)

    def _mounts(self, container):
        for name in ("hosts", "resolv.conf"):
            yield ["mount", "--bind", f"{self._disk / name}", f"/etc/{name}"]
        for path in ("/run", "/var/cache"):  # so that no mount point is made on this machine
            yield ["mount", "-t", "tmpfs", "none", path]
        if (self.folder / "image").exists():
            yield ["cp", "-r", str(self.folder / "image"), "/run/image"]
        yield ["mount", "-t", "tmpfs", "-o", "size=64m", "none", "/dev/shm"]
        for mount in sorted(container.get("volumeMounts", ()), key=lambda each: each["mountPath"] == "/tmp"):
            source, target = self.volume(mount["name"]), mount["mountPath"]
            for installed in {ROOT, Path(sys.prefix), Path(sys.base_prefix)}:
                if installed.is_relative_to(target):  # it must stay in sight
                    inside = source / installed.relative_to(target)
                    yield ["mkdir", "-p", str(inside)]
                    yield ["mount", "--bind", str(installed), str(inside)]
            yield ["mkdir", "-p", target]
            yield ["mount", "--rbind", str(source), target]
        for path in ("/", "/run", "/var/cache"):
            yield ["mount", "-o", "remount,bind,ro", path]
