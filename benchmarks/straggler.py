"""Throttles one decode rank to a tenth of its speed, and times how soon `status` names it and routers avoid it."""

import argparse
import tempfile
import time
from pathlib import Path

from tests.support.serving import serving, wait_for
from tests.support.throttle import busy, throttled
from tests.support.workload import write_byte_checkpoint


def measure(folder, layout, streams, healthy_seconds):
    flags = ["--device=cpu", "--prefill=0", f"--decode={layout}"]
    with serving(folder, *flags, cache__max_tokens=8192) as server, busy(server.client, streams) as served:

        def named():
            return [
                f"{group.name} rank {index} ({rank.slowdown:.1f}x)"
                for group in server.client.status().groups
                for index, rank in enumerate(group.ranks)
                if rank.slowdown
            ]

        time.sleep(healthy_seconds)
        print(
            f"{layout}: {server.log.count('is a straggler')} false alarms in {healthy_seconds:g} s",
            flush=True,
        )
        group = server.client.status().groups[-1]
        with throttled(group.ranks[-1].pid):
            began = time.monotonic()
            found = wait_for(named, 90, "a straggler")
            print(f"  named after {(named_at := time.monotonic()) - began:.0f} s: {found}", flush=True)
            time.sleep(45)
            since = [replica for at, replica in served if at > named_at]
            avoided = sum(not replica.startswith(f"{group.name}/") for replica in since)
            print(f"  45 s later: {named()}; {avoided} of {len(since)} requests went to other groups")
        began = time.monotonic()
        wait_for(lambda: not named(), 90, "the straggler to be cleared")
        print(f"  cleared {time.monotonic() - began:.0f} s after the throttling ended", flush=True)
        print(*(f"  {line}" for line in server.log.splitlines() if "straggler" in line), sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layouts", nargs="*", default=["2x1", "1x4"], metavar="GROUPSxRANKS")
    parser.add_argument("--streams", type=int, default=8)
    parser.add_argument("--healthy-seconds", type=float, default=30)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_byte_checkpoint(Path(scratch))
        for layout in arguments.layouts:
            measure(folder, layout, arguments.streams, arguments.healthy_seconds)


if __name__ == "__main__":
    main()
