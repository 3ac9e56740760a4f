"""Groups of real ranks, each a process, started as the controller starts them but without Ray."""

import faulthandler
import gc
import multiprocessing
import os
import signal
import threading
import time
import traceback
from dataclasses import replace

from crossfeed.core.protocol.channels import LOOPBACK
from crossfeed.models.platform import CPU
from crossfeed.workers.collectives import open_store
from crossfeed.workers.native.runner import model_runner
from crossfeed.workers.native.runner.copies import Copier
from crossfeed.workers.native.runner.cuda_graphs import GraphPool
from crossfeed.workers.native.worker import NativeWorker
from crossfeed.workers.server import ReplicaServer, start_server_loop
from crossfeed.workers.stack_dump import dump_stacks_on_signal
from crossfeed.workers.worker import DeviceInfo, RankConfig, Rendezvous

# Forked from a process that has imported torch, a rank starts in a fraction of a second.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload([__name__, "torch._dynamo", "pytest", "tests.workers.rig"])
_TIMEOUT_SECONDS = 240


class _Replays(GraphPool):
    """Stands in for CUDA graphs: a replay calls the captured function, which has only its static tensors."""

    def capture(self, run):
        return run


class _Rank(NativeWorker):
    failure = _server_loop = None

    def imitate_gpu(self):
        """Warms up, pads steps to buckets and overlaps them, all on the CPU."""
        self.platform = replace(CPU, asynchronous=True)
        model_runner.Copier, model_runner.GraphPool = lambda platform: Copier(CPU), _Replays

    def open_rendezvous(self):
        self._store = open_store(LOOPBACK)
        return Rendezvous(LOOPBACK, self._store.port)

    def listen(self, pages, port=0):
        started, engine = self.start(pages)
        self._server_loop = self._server_loop or (engine and start_server_loop())
        self._server = engine and ReplicaServer(engine, LOOPBACK, port, self._server_loop)
        return started, engine and self._server.address

    def serve(self, addresses):
        if self._server:
            self.connect([address for address in addresses if address != self._server.address])
        self.thread = threading.Thread(target=self._run, daemon=True)
        self.thread.start()

    def apply(self, function, *arguments):
        return function(self, *arguments)

    def _run(self):
        try:
            self._server.serve() if self._server else self.follow()
        except Exception as error:
            self.failure = error
            if not isinstance(error, ConnectionError | InterruptedError):
                traceback.print_exc()


def _rank_main(connection, settings, environment):
    gc.freeze()  # a collection would copy every page that the fork shares
    os.environ.update(environment)
    faulthandler.enable()
    dump_stacks_on_signal()
    rank = _Rank(settings, LOOPBACK)
    while True:
        try:
            method, arguments = connection.recv()
        except EOFError:
            os._exit(0)
        try:
            connection.send(getattr(rank, method)(*arguments))
        except Exception as error:
            traceback.print_exc()
            connection.send(error)


class Group:
    def __init__(self, name, settings, layout, environment=()):
        """Its role is the first word of its name."""
        self.name, self.layout, self.limits = name, layout, settings.limits
        self.ranks, self._arguments = layout.ranks, (settings, environment)
        self.processes, self._connections = map(
            list, zip(*(self._spawn() for _ in range(self.ranks)), strict=True)
        )

    def replace(self, rank):
        """Kills a rank, and gives it a new process."""
        self.processes[rank].kill()
        self.processes[rank].join()
        self._connections[rank].close()
        self.processes[rank], self._connections[rank] = self._spawn()

    def start(self, pages, imitate_gpu=False):
        return self.load(imitate_gpu).listen(pages)

    def load(self, imitate_gpu=False):
        if imitate_gpu:
            self.ask_all("imitate_gpu")
        devices = [DeviceInfo(host=LOOPBACK)] * self.ranks
        rendezvous = self.ask(0, "open_rendezvous") if self.ranks > 1 else None
        for rank, connection in enumerate(self._connections):
            connection.send(("load", [RankConfig(rank, self.layout, devices, rendezvous, 1, self.ranks)]))
        for rank in range(self.ranks):
            self._reply(rank)
        return self

    def listen(self, pages, port=0):
        replies = self.ask_all("listen", pages, port)
        self.pages, self.started = pages, replies[0][0]
        self.addresses = [address for _, address in replies if address]
        self.ask_all("serve", self.addresses)
        return self

    def ask(self, rank, method, *arguments, seconds=_TIMEOUT_SECONDS):
        self._connections[rank].send((method, arguments))
        return self._reply(rank, seconds)

    def ask_all(self, method, *arguments):
        for connection in self._connections:
            connection.send((method, arguments))
        return [self._reply(rank) for rank in range(self.ranks)]

    def stop(self):
        for process in self.processes:
            process.kill()
        for process, connection in zip(self.processes, self._connections, strict=True):
            process.join()
            connection.close()

    def _spawn(self):
        ours, theirs = _PROCESSES.Pipe()
        process = _PROCESSES.Process(target=_rank_main, args=(theirs, *self._arguments))
        process.start()
        theirs.close()
        return process, ours

    def _print_stacks(self):
        for process in self.processes:
            if process.is_alive():
                os.kill(process.pid, signal.SIGUSR1)
                time.sleep(0.2)

    def _reply(self, rank, seconds=_TIMEOUT_SECONDS):
        has_answered = False
        try:
            has_answered = self._connections[rank].poll(seconds)
        finally:  # also when the test times out
            if not has_answered:
                self._print_stacks()
        assert has_answered, f"rank {rank} of {self.name} does not answer"
        if isinstance(reply := self._connections[rank].recv(), Exception):
            raise reply
        return reply
