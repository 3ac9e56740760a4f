"""Times the DP sync that precedes each step, over gloo on loopback, and extrapolates to a wide group.

    python -m benchmarks.dp_sync

Each rank is a process, and should have a core. A rank exchanges a message with every other, so the cost is linear.
"""

import argparse
import multiprocessing
import os
import tempfile
import time

import numpy as np
import torch
import torch.distributed as dist

from crossfeed.core.protocol.channels import LOOPBACK
from crossfeed.core.scheduler.step_shape import DPMetadata
from crossfeed.workers.collectives import select_interface
from crossfeed.workers.dp_sync import DPSync

_WARM_UP = 20


def run_rank(rank, sizes, rounds, folder, results):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=max(sizes))
    for size in sizes:
        group, seconds = dist.new_group(list(range(size))), []
        if rank < size:
            sync = DPSync(group, ())
            for _ in range(_WARM_UP + rounds):
                began = time.perf_counter()
                sync.agree(DPMetadata(tokens=1))
                seconds.append(time.perf_counter() - began)
        dist.barrier()
        if rank == 0:
            results.put(np.percentile(seconds[_WARM_UP:], [50, 99]) * 1e3)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=min(16, max(4, len(os.sched_getaffinity(0)))))
    parser.add_argument("--rounds", type=int, default=300)
    parser.add_argument("--extrapolate", type=int, default=144)
    options = parser.parse_args(arguments)
    select_interface(LOOPBACK)
    sizes, context = [2, *range(4, options.ranks + 1, 4)], multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        results, medians = context.Queue(), []
        ranks = [
            context.Process(target=run_rank, args=(rank, sizes, options.rounds, folder, results), daemon=True)
            for rank in range(max(sizes))
        ]
        for rank in ranks:
            rank.start()
        print("| Ranks | Median, ms | p99, ms |\n|---|---|---|")
        for size in sizes:
            median, tail = results.get(timeout=120)
            medians.append(median)
            print(f"| {size} | {median:.2f} | {tail:.2f} |", flush=True)
        for rank in ranks:
            rank.join()
    line = np.polyfit(sizes, medians, 1)
    print(
        f"| {options.extrapolate}, extrapolated | {np.polyval(line, options.extrapolate):.1f} | |", flush=True
    )


if __name__ == "__main__":
    main()
