"""The router subprocess of `crossfeed serve`. Its own process keeps Ray and torch off its core and GIL."""

import json
import select
import subprocess
import sys
from contextlib import suppress
from typing import Any

from crossfeed.cluster.router.settings import RouterSettings
from crossfeed.core.errors import SetupError

_EXIT_SECONDS = 2


class RouterProcess:
    def __init__(self, settings: RouterSettings) -> None:
        self.settings = settings
        self.is_ending = False
        self._spawn()

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def wait_for_ports(self) -> None:
        """Waits until the router listens, and updates `settings` with the ports that it bound."""
        door = self.settings.door.model_copy(update=self._next_report())
        self.settings = self.settings.model_copy(update={"door": door})

    def follow(self, controller: str) -> None:
        assert self._process.stdin is not None
        with suppress(BrokenPipeError):
            self._process.stdin.write(f"{controller}\n".encode())

    def has_become_ready(self) -> bool:
        """Polls for the router's ready message, which comes once. Raises SetupError if the router has failed."""
        assert self._process.stdout is not None
        readable, _, _ = select.select([self._process.stdout], [], [], 0)
        return bool(readable and self._next_report())

    def restart(self) -> None:
        self._spawn()
        self.wait_for_ports()

    def drain(self) -> None:
        self.is_ending = True
        self._process.terminate()

    def stop(self) -> None:
        assert self._process.stdin is not None
        self.is_ending = True
        self._process.stdin.close()
        try:
            self._process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def _spawn(self) -> None:
        # Its own session spares it the terminal's Ctrl-C. It exits when stdin closes, even if we are killed.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "crossfeed.cluster.router", self.settings.model_dump_json()],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )

    def _next_report(self) -> dict[str, Any]:
        assert self._process.stdout is not None
        if not (line := self._process.stdout.readline()):
            raise SetupError(f"the router exited with status {self._process.wait()}")
        report: dict[str, Any] = json.loads(line)
        if "error" in report:
            raise SetupError(report["error"])
        return report
