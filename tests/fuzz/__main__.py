"""Fuzzes one parser with atheris: `python -m tests.fuzz tool_calls|reasoning|traces|quantities [SECONDS]`.

It goes on past a failure, and saves the first input of each kind in build/fuzz/TARGET. A later run starts from the
corpus there. The exit status is 1 if anything was found.
"""

import logging
import os
import sys
import time
import traceback
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["crossfeed", "dateutil"], exclude=["crossfeed.proto"]):
    from tests.fuzz.targets import TARGETS

SLOW_CPU_SECONDS = 1.0  # for an input of at most 4 KiB


def main(name, seconds="600"):
    target, seeds = TARGETS[name]
    folder = Path("build/fuzz") / name
    (folder / "corpus").mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds()):
        (folder / "corpus" / f"seed-{number}").write_bytes(seed)
    findings, executions, deadline = set(), 0, time.monotonic() + float(seconds)

    def report(kind, data):
        if kind not in findings:
            findings.add(kind)
            (folder / kind).write_bytes(data)
            print(f"found {folder / kind}", flush=True)

    def run(data):
        nonlocal executions
        executions, started = executions + 1, time.process_time()
        try:
            target(data)
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            report(f"{type(error).__name__}-{Path(frame.filename).stem}-{frame.lineno}", data)
        if time.process_time() - started > SLOW_CPU_SECONDS:
            report("slow", data)
        if time.monotonic() > deadline:  # libFuzzer's own exit would run no Python
            print(f"{name}: {executions} executions, {len(findings)} findings", flush=True)
            os._exit(bool(findings))

    logging.disable()
    options = ["-max_len=4096", "-len_control=20", "-timeout=120", f"-artifact_prefix={folder}/"]
    atheris.Setup([sys.argv[0], str(folder / "corpus"), *options], run)
    atheris.Fuzz()


main(*sys.argv[1:])
