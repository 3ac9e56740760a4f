"""The memory and the idle CPU of the quick start's cluster, summed over all its processes.

python -m benchmarks.footprint [MODEL]
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.load import random_prompts, seconds_to_generate
from tests.support.serving import Server

DEPLOYMENT = Path(__file__).parents[1] / "examples" / "quickstart.yaml"
IDLE_SECONDS = 10


def all_processes(server: Server) -> list[psutil.Process]:
    return list({psutil.Process(server.process.pid), *server.processes()})


def summed_pss(server: Server) -> int:
    total = 0
    for process in all_processes(server):
        with suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total


def start_and_work(server: Server) -> None:
    server.wait_until_ready()
    seconds_to_generate(server.address, random_prompts(8, 500), 16)


def main() -> None:
    model = sys.argv[1] if len(sys.argv) > 1 else "ibm-granite/granite-3.1-1b-a400m-instruct"
    with Server(model, "-f", DEPLOYMENT, "--device", "cpu") as server, ThreadPoolExecutor() as pool:
        work, peak = pool.submit(start_and_work, server), 0
        while not work.done():
            peak = max(peak, summed_pss(server))
            time.sleep(0.5)
        work.result()
        print(
            f"summed PSS: {peak / 1e9:.2f} GB at the peak, {summed_pss(server) / 1e9:.2f} GB after the load"
        )

        processes = all_processes(server)
        for process in processes:
            process.cpu_percent()
        time.sleep(IDLE_SECONDS)
        print(
            f"idle: {sum(process.cpu_percent() for process in processes):.1f}% of a core, in {len(processes)} processes"
        )


if __name__ == "__main__":
    main()
