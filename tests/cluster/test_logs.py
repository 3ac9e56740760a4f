import json
import subprocess
import sys

from crossfeed.cluster.logs import read_log_files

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


def test_a_log_file_is_read_in_pages_of_whole_lines(tmp_path):
    (file := tmp_path / "log").write_bytes(b":job_id:01\none\ntwo \xff\nthr")

    def read(offset, limit=100, has_ended=False):
        return read_log_files([(str(file), offset)], limit, has_ended)[0]

    assert read(0, limit=17) == (["one"], 15, True)
    assert read(15) == (["two \ufffd"], 21, False)
    assert read(21) == ([], 21, False)
    assert read(21, has_ended=True) == (["thr"], 24, False)
    assert read(15, limit=2) == (["tw"], 17, True)
    assert read(999) == read(0), "a rotated file is read from its start"
