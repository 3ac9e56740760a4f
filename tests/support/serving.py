"""A real `crossfeed serve`, as a user would start it. The benchmarks use it too."""

import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from crossfeed import Client

CROSSFEED = [sys.executable, "-m", "crossfeed.cluster.cli"]
os.environ.setdefault("CROSSFEED_CLUSTER_TOKEN", secrets.token_hex())
_READY = re.compile(r"Ready: gRPC on (\S+), HTTP on (\S+)")


def wait_for(condition, seconds=60, what="a condition"):
    start = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - start
        assert waited < seconds, f"gave up waiting for {what}"
        time.sleep(min(0.02 + waited / 20, 0.5))  # asking often would slow what it waits for
    return value


def as_flags(settings):
    """`settings` are deployment keys, with `__` for the dot. Other tests may starve a rank, which is no failure."""
    settings = {"failures__timeout": "60s", **settings}
    return [f"--set={key.replace('__', '.')}={value}" for key, value in settings.items()]


def with_python_path(folder):
    """The environment in which processes run the folder's `sitecustomize.py`, which can import `import_hook`."""
    paths = str(folder), str(Path(__file__).parent / "site_hooks"), os.environ.get("PYTHONPATH")
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


class Command:
    """A long-running `crossfeed` command, with its log and whatever it starts."""

    def __init__(self, *arguments, command=CROSSFEED, env=None):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        self._seen = set()
        self._mark = uuid.uuid4().hex
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, *map(str, arguments)],
                stdout=log,
                stderr=log,
                cwd=self._folder.name,
                # Ray overwrites the start of a process's environment with its title, so the mark goes last.
                env={**os.environ, **(env or {}), "SERVER_UNDER_TEST": self._mark},
                start_new_session=True,
            )

    @property
    def log(self):
        return self._log.read_text()

    def wait_for_line(self, pattern, seconds=240):
        def found():
            match = re.search(pattern, self.log)
            assert match or self.process.poll() is None, self.log
            return match

        return wait_for(found, seconds, f"{pattern!r} in the log")

    def processes(self):
        """Every live process that came from this server, orphans included."""
        with suppress(psutil.NoSuchProcess):
            self._seen.update(psutil.Process(self.process.pid).children(recursive=True))
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("SERVER_UNDER_TEST") == self._mark:
                    self._seen.add(process)
        return [process for process in self._seen if _alive(process)]

    def wait_for_exit(self, seconds=120):
        def exited():
            self.processes()
            return self.process.poll() is not None

        wait_for(exited, seconds, "the server to exit")
        return self.process.returncode

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.processes()
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(30)
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        if exception[0]:
            print(self.log, file=sys.stderr)
        self._folder.cleanup()


class Router(Command):
    """A command that serves clients."""

    def wait_until_ready(self, seconds=240):
        self.address, self.url = self.wait_for_line(_READY, seconds).groups()
        self.client = Client(self.address)
        self.processes()

    def ranks(self, role=None):
        groups = self.client.status().groups
        return [
            rank
            for group in groups
            if role in (None, group.role)
            if group.state != "failed"
            for rank in group.ranks
        ]

    def total(self, role, counter):
        return sum(getattr(rank, counter) for rank in self.ranks(role))

    def wait_until_idle(self):
        def idle():
            return not any(rank.pages_held or rank.running or rank.waiting for rank in self.ranks())

        wait_for(idle, what="every page to be given back")


class Server(Router):
    def __init__(self, model, *flags, command=CROSSFEED, env=None, **settings):
        arguments = ["serve", model, "--port=0", "--http-port=0", *flags, *as_flags(settings)]
        super().__init__(*arguments, command=command, env=env)


@contextmanager
def serving(model, *flags, **options):
    with Server(model, *flags, **options) as server:
        server.wait_until_ready()
        yield server


def _alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
