import json
import subprocess
import sys

PROGRAM = r"""
import logging, os, subprocess
from crossfeed.cluster.logs import capture_output, log_progress
capture_output("json"), log_progress("json")
logging.getLogger("crossfeed").info("ours")
print("\x1b[36m(Rank pid=1)\x1b[0m forwarded by Ray", flush=True)
os.write(2, b"native \xff\n\n5\n")
subprocess.run(["echo", "a child's"])
raise SystemExit("error: the last words")
"""


def run(*arguments):
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout) == (1, "")
    return [(line["level"], line["message"]) for line in map(json.loads, result.stderr.splitlines())]


def test_a_json_log_holds_only_json_whoever_writes():
    others = ["(Rank pid=1) forwarded by Ray", "native \ufffd", "5", "a child's"]
    assert run("-c", PROGRAM) == [
        ("info", "ours"),
        *(("warning", line) for line in others),
        ("error", "error: the last words"),
    ]


def test_a_failed_start_is_json_too():
    ((level, message),) = run(
        "-m", "crossfeed.cluster.cli", "router", "--log-format=json", "--allow-origin=nowhere"
    )
    assert level == "error" and "--allow-origin must be an origin" in message
