"""A real Kubernetes control plane, and Helm releases on it. Nothing here runs a pod."""

import base64
import functools
import json
import os
import ssl
import subprocess
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import yaml

from tests.network.machines import HUB
from tests.support.serving import Command, wait_for

ROOT = Path(__file__).parents[2]
CHART = ROOT / "helm/crossfeed"
EXAMPLES = sorted(path.stem for path in (CHART / "examples").glob("*.yaml"))
IMAGE = {"image": {"repository": "example.com/crossfeed", "tag": "one"}}
APIS = "ray.io/v1,monitoring.coreos.com/v1,gateway.networking.k8s.io/v1"
PORT = 6443
_CONTROLLERS = (
    "deployment,replicaset,statefulset,garbagecollector,nodelifecycle,taint-eviction-controller,podgc,"
    "persistentvolume-binder,pvc-protection,root-ca-cert-publisher"
)
_PATHS = {
    "deployments": "apis/apps/v1",
    "daemonsets": "apis/apps/v1",
    "statefulsets": "apis/apps/v1",
    "rayclusters": "apis/ray.io/v1",
}


class Refused(Exception):
    pass


def run(*command, stdin=None):
    result = subprocess.run(list(map(str, command)), input=stdin, capture_output=True, text=True, timeout=200)
    if result.returncode:
        raise Refused(result.stderr + result.stdout)
    return result.stdout


def helm(*arguments, example, values):
    files = ["-f", CHART / f"examples/{example}.yaml", "-f", "-"]
    return run("helm", *arguments, *files, stdin=json.dumps(IMAGE | values))


def render(example="cpu", release="chat", **values):
    text = helm("template", release, CHART, f"--api-versions={APIS}", example=example, values=values)
    return [document for document in yaml.load_all(text, yaml.CSafeLoader) if document]


def of_kind(documents, kind):
    return [document for document in documents if document["kind"] == kind]


def deployment_of(documents):
    (text,) = [
        each["data"]["deployment.yaml"]
        for each in of_kind(documents, "ConfigMap")
        if "deployment.yaml" in each["data"]
    ]
    return yaml.safe_load(text)


class ApiServer(ExitStack):
    def start(self, folder):
        key, tokens, config = folder / "key", folder / "tokens", folder / "kubeconfig"
        run("openssl", "genrsa", "-out", key, "2048")
        tokens.write_text("test,admin,admin,system:masters\n")
        self.certificate = folder / "apiserver.crt"
        self._start("etcd", f"--data-dir={folder}/etcd", "--unsafe-no-fsync")
        server = self._start(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            *(f"--bind-address={HUB}", f"--advertise-address={HUB}", f"--secure-port={PORT}"),
            *(f"--cert-dir={folder}", f"--token-auth-file={tokens}", "--authorization-mode=RBAC"),
            *("--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.78.0.0/24"),
            "--service-account-issuer=https://localhost",
            *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
        )
        cluster = {"server": f"https://{HUB}:{PORT}", "certificate-authority": str(self.certificate)}
        settings = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": "test"}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        config.write_text(json.dumps(settings))
        config.chmod(0o600)
        os.environ.update(KUBECONFIG=str(config), KUBECACHEDIR=str(folder / "cache"))

        def ready():
            assert server.process.poll() is None, server.log
            with suppress(OSError):
                return self.call("GET", "api/v1/namespaces/default")

        wait_for(ready, 120, "the API server")
        return self

    @contextmanager
    def controllers(self, namespace, node_grace_seconds=12):
        """Runs kube-controller-manager and kube-scheduler. Outside the block, a test may write statuses itself."""
        # Earlier tests' releases would fill the nodes.
        earlier = (
            "deployments,replicasets,statefulsets,pods",
            f"--field-selector=metadata.namespace!={namespace}",
        )
        run("kubectl", "delete", *earlier, "--all-namespaces", "--force", "--wait=false")
        common = f"--kubeconfig={os.environ['KUBECONFIG']}", "--leader-elect=false", "--secure-port=0"
        with (
            Command(*common, command=["kube-scheduler"]) as scheduler,
            Command(
                *common,
                *(f"--controllers={_CONTROLLERS}", f"--root-ca-file={self.certificate}"),
                *(f"--node-monitor-grace-period={node_grace_seconds}s", "--node-monitor-period=1s"),
                "--controller-start-interval=0",
                command=["kube-controller-manager"],
            ) as manager,
        ):
            try:
                yield
            finally:
                scheduler.process.kill()
                manager.process.kill()

    def _start(self, program, *arguments):
        command = self.enter_context(Command(*arguments, command=[program]))
        self.callback(command.process.kill)  # a graceful end takes many seconds
        return command

    @functools.cached_property
    def _opener(self):
        return direct(ssl.create_default_context(cafile=self.certificate))

    def call(self, method, path, body=None):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        request = urllib.request.Request(
            f"https://{HUB}:{PORT}/{path}",
            body and json.dumps(body).encode(),
            {"Authorization": "Bearer test", "Content-Type": kind},
            method=method,
        )
        try:
            with self._opener.open(request, timeout=60) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            raise OSError(f"{error}: {error.read().decode()}") from None


def direct(trust):
    return urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=trust)
    )


class Release:
    """The release `chat`, in a namespace of its own."""

    name = "chat-crossfeed"

    def __init__(self, server, example, chart=CHART):
        self.server, self.example, self.chart = server, example, chart
        made = server.call("POST", "api/v1/namespaces", {"metadata": {"generateName": "test-"}})
        self.namespace = made["metadata"]["name"]

    def install(self, **values):
        return self._helm("install", values=values)

    def upgrade(self, *flags, **values):
        return self._helm("upgrade", *flags, values=values)

    def _helm(self, verb, *flags, values):
        arguments = [verb, "chat", self.chart, f"--namespace={self.namespace}", *flags]
        return helm(*arguments, example=self.example, values=values)

    def helm(self, *arguments):
        return run("helm", *arguments, f"--namespace={self.namespace}")

    def kubectl(self, *arguments):
        return run("kubectl", f"--namespace={self.namespace}", *arguments)

    def call(self, method, path, body=None):
        """`path` begins with a kind's plural."""
        group = _PATHS.get(path.partition("/")[0], "api/v1")
        return self.server.call(method, f"{group}/namespaces/{self.namespace}/{path}", body)

    def get(self, path):
        return self.call("GET", path)

    def all(self, kind, component=None):
        return [
            each
            for each in self.get(kind)["items"]
            if component in (None, each["metadata"]["labels"].get("app.kubernetes.io/component"))
        ]

    def secret(self, name=name):
        return {
            key: base64.b64decode(text).decode() for key, text in self.get(f"secrets/{name}")["data"].items()
        }

    def token(self, account):
        return self.call("POST", f"serviceaccounts/{account}/token", {"spec": {}})["status"]["token"]

    def deployment(self):
        return yaml.safe_load(self.get(f"configmaps/{self.name}")["data"]["deployment.yaml"])
