"""The router, as a child of `serve`. It has its own process so that Ray and torch never share its core or GIL."""

import json
import select
import subprocess
import sys
from typing import Any

from crossfeed.core.errors import SetupError

_EXIT_SECONDS = 2


class RouterProcess:
    def __init__(self, host: str, port: int, http_port: int) -> None:
        # In its own session, it is spared the terminal's Ctrl-C. It ends when its stdin does, even if we are killed.
        self._process = subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-m",
                "crossfeed.cluster.router",
                host,
                str(port),
                str(http_port),
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )

    def wait_for_ports(self) -> tuple[int, int]:
        report = self._next_report()
        return report["port"], report["http_port"]

    def follow(self, controller: str) -> None:
        assert self._process.stdin is not None
        self._process.stdin.write(f"{controller}\n".encode())

    def has_become_ready(self) -> bool:
        """True once. It does not wait, and raises if the router has failed."""
        assert self._process.stdout is not None
        readable, _, _ = select.select([self._process.stdout], [], [], 0)
        return bool(readable and self._next_report())

    def check_alive(self) -> None:
        if self._process.poll() is not None:
            self._next_report()

    def stop(self) -> None:
        assert self._process.stdin is not None
        self._process.stdin.close()
        try:
            self._process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def _next_report(self) -> dict[str, Any]:
        assert self._process.stdout is not None
        if not (line := self._process.stdout.readline()):
            raise SetupError(f"the router exited with status {self._process.wait()}")
        report: dict[str, Any] = json.loads(line)
        if "error" in report:
            raise SetupError(report["error"])
        return report
