"""A cluster started part by part, as on several machines: Ray nodes, a controller and routers."""

import json
import random
import signal
import socket
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from crossfeed import Client
from tests.support.serving import CROSSFEED, Command, Router, wait_for

LOOPBACK = "127.0.0.1"


def free_port():
    """Below those that the kernel hands out, so that nobody takes it before its owner listens."""
    for port in random.SystemRandom().sample(range(20_000, 32_000), 100):
        with suppress(OSError), socket.create_server((LOOPBACK, port)):
            return port


class Node(Command):
    def __init__(self, *flags, cpus=1, host=LOOPBACK, enter=(), env=None):
        """`enter` is a command that runs another on the node's machine."""
        self.host = host
        # Ray's fixed ports would clash between nodes that share an address.
        ports = ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
        arguments = ["node", *flags, f"--node-ip-address={host}", f"--num-cpus={cpus}", *ports]
        super().__init__(*arguments, command=[*enter, *CROSSFEED], env=env)

    def wait_until_started(self):
        self.wait_for_line("Ray runtime started")
        return self

    def __exit__(self, *exception):
        self.processes()
        self.process.kill()  # a graceful end takes seconds
        self.process.wait()
        super().__exit__(None)


class Head(Node):
    def __init__(self, host=LOOPBACK, **options):
        port = free_port()
        self.address = f"{host}:{port}"
        self._session = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        flags = ["--head", "--no-monitor", f"--port={port}", f"--temp-dir={self._session.name}"]
        super().__init__(*flags, host=host, **options)

    def __enter__(self):
        return self.wait_until_started()

    def rank_logs(self, lines=150):
        """The end of each rank's log, a dead rank's too. The live ones first add their threads' stacks."""
        files = sorted(Path(self._session.name).glob("session_latest/logs/worker-*"))
        files = [file for file in files if ":actor_name:Rank" in file.read_text(errors="replace")]
        pids = {int(file.stem.rpartition("-")[2]) for file in files}
        for process in self.processes():
            if process.pid in pids:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(signal.SIGUSR1)
        time.sleep(1)
        return "\n".join(
            line
            for file in files
            for line in (
                f"--- pid {file.name.rpartition('-')[2]}",
                *file.read_text(errors="replace").splitlines()[-lines:],
            )
        )


class Cluster(ExitStack):
    """`deployment` is the file's content. Everything ends with the block."""

    def __init__(self, head, deployment):
        super().__init__()
        self.head, self.deployment = head, deployment
        self.file = Path(self.enter_context(tempfile.TemporaryDirectory()), "deployment.yaml")
        self.file.write_text(json.dumps(deployment))
        self.port = free_port()
        self.routers = []

    def start(self, routers=1):
        self.start_controller()
        for router in [self.start_router() for _ in range(routers)]:
            router.wait_until_ready()
        self.client = Client([router.address for router in self.routers])
        self.wait_until_settled()
        return self

    @contextmanager
    def diagnosed(self):
        """Prints the controller's and the ranks' logs if the block fails, before anything is stopped."""
        try:
            yield
        except BaseException as error:
            if not hasattr(error, "is_diagnosed"):
                error.is_diagnosed = True
                print(
                    repr(error),
                    self.controller.log,
                    self.head.rank_logs(),
                    sep="\n",
                    file=sys.stderr,
                    flush=True,
                )
            raise

    def controller_command(self, port):
        return Command(
            "controller", "-f", self.file, "--watch", f"--ray-address={self.head.address}", f"--port={port}"
        )

    def start_controller(self):
        self.controller = self.enter_context(self.controller_command(self.port))
        self.controller.wait_for_line("Routers can join")

    def restart_controller(self):
        self.controller.process.send_signal(signal.SIGKILL)
        self.controller.process.wait()
        self.start_controller()

    def start_router(self, port=0):
        router = Router("router", f"--controller={LOOPBACK}:{self.port}", f"--port={port}", "--http-port=0")
        self.routers.append(self.enter_context(router))
        return router

    def groups(self, role=None):
        return [
            group
            for group in self.client.status().groups
            if group.state == "ready" and role in (None, group.role)
        ]

    def wait_until_settled(self, failed_groups=0):
        def settled():
            status = self.client.status()
            controller = status.controller
            return (
                controller.connected
                and controller.settled
                and controller.failed_groups >= failed_groups
                and status.ready
                and status
            )

        return wait_for(settled, 240, "the cluster to settle")

    def wait_until_idle(self):
        def idle():
            return not any(
                rank.pages_held or rank.running or rank.waiting
                for group in self.groups()
                for rank in group.ranks
            )

        wait_for(idle, what="every page to be given back")

    def apply(self, dry_run=False, in_place=False, **changes):
        """Changes the sections that are given, key by key."""
        deployment = dict(self.deployment)
        for key, value in changes.items():
            deployment[key] = {**deployment.get(key, {}), **value} if isinstance(value, dict) else value
        plan = self.client.apply(json.dumps(deployment), dry_run=dry_run, in_place=in_place)
        if not dry_run:
            self.previous, self.deployment = self.deployment, deployment
        return plan
