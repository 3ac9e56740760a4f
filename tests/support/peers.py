"""Processes that form a group, and run whatever function they are sent."""

import gc
import multiprocessing
import os
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

from crossfeed.core.protocol.channels import LOOPBACK
from crossfeed.workers.collectives import select_interface


class Peers:
    def __init__(self, folder, ranks, backend="gloo"):
        self._folder, self.ranks, self._backend = folder, ranks, backend
        self._processes, self._pipes, self._starts = [], [], 0

    def run(self, function, *arguments):
        """Each rank's result."""
        if not self._processes:
            self._start()
        for pipe in self._pipes:
            pipe.send((function, arguments))
        results = {}
        while len(results) < self.ranks:
            for pipe in wait([pipe for pipe in self._pipes if pipe not in results]):
                results[pipe], error = pipe.recv()
                if error:
                    self.stop()  # the others may be waiting for it
                    raise AssertionError(error)
        return [results[pipe] for pipe in self._pipes]

    def stop(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._pipes = [], []

    def _start(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["tests.support.sharded"])
        self._starts += 1
        store = self._folder / f"store-{self._starts}"
        for rank in range(self.ranks):
            here, there = context.Pipe()
            arguments = (store, self._backend, rank, self.ranks, there)
            self._processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._pipes.append(here)


def _serve(store, backend, rank, ranks, pipe):
    gc.freeze()  # a collection would copy every page that the fork shares
    select_interface(LOOPBACK)
    os.environ["NCCL_HOSTID"] = f"rank-{rank}"  # so that each rank may use the same GPU
    torch.set_num_threads(1)
    dist.init_process_group(
        backend, f"file://{store}", rank=rank, world_size=ranks, timeout=timedelta(minutes=4)
    )
    while True:
        function, arguments = pipe.recv()
        try:
            pipe.send((function(*arguments), None))
        except Exception:
            pipe.send((None, f"rank {rank}: {traceback.format_exc()}"))
