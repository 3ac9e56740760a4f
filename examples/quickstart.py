"""Starts the cluster in quickstart.yaml, streams one answer from it, and stops it.

python examples/quickstart.py MODEL [PROMPT]
"""

import argparse
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from crossfeed import Client, DeadlineExceededError

CROSSFEED = [sys.executable, "-m", "crossfeed.cluster.cli"]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def wait_until_ready(address: str, server: subprocess.Popen[bytes]) -> None:
    with Client(address) as client:
        while server.poll() is None:
            with suppress(DeadlineExceededError):
                client.wait_until_ready(timeout=1)
                return
    sys.exit(server.returncode)  # it has said why


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("prompt", nargs="?", default="In two sentences, why is the sky blue?")
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    port, deployment = free_port(), Path(__file__).with_suffix(".yaml")
    address = f"127.0.0.1:{port}"
    server = subprocess.Popen(
        [*CROSSFEED, "serve", arguments.model, f"-f{deployment}", f"--port={port}", "--http-port=0"]
    )
    try:
        wait_until_ready(address, server)
        print(f"\n> {arguments.prompt}\n", flush=True)
        options = ["--chat", "--stats", "--temperature=0", "--max-tokens=100", f"--address={address}"]
        sys.exit(subprocess.call([*CROSSFEED, "generate", *options, "--", arguments.prompt]))
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        server.terminate()
        server.wait()


if __name__ == "__main__":
    main()
