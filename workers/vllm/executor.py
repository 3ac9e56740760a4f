"""vLLM's executor, with a replica's ranks as its workers. vLLM starts no process of its own."""

import queue
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from multiprocessing import Lock
from typing import Any

import torch.distributed as dist
from vllm.config import VllmConfig
from vllm.distributed import get_world_group
from vllm.distributed.device_communicators.shm_broadcast import MessageQueue
from vllm.platforms import current_platform
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.executor.abstract import Executor
from vllm.v1.executor.multiproc_executor import FutureWrapper
from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.serial_utils import run_method
from vllm.v1.worker.worker_base import WorkerWrapperBase

from crossfeed.workers.native.step_meter import StepMeter
from crossfeed.workers.vllm.noise import seed_by_position
from crossfeed.workers.worker import RankConfig

_DISMISSED = object()
_SHARED_MESSAGE_BYTES = 2**20  # a longer message goes by a socket


class RankExecutor(Executor):
    """Every rank has one, with its worker loaded. The first rank's is the engine's, and the others `follow` it."""

    supports_pp = True

    def __init__(self, config: VllmConfig, seat: RankConfig, group_name: str) -> None:
        """torch.distributed must be ready. `group_name` is the same for all of its ranks, and for no others."""
        self._seat, self._group_name = seat, group_name
        self._index = seat.rank % seat.layout.replica_ranks
        # The last stage's first shard samples.
        self._sampler = seat.layout.replica_ranks - seat.layout.tp_size
        self._pending: deque[FutureWrapper] = deque()
        self._calls: MessageQueue | None = None
        self._replies: list[MessageQueue] = []
        self.on_launch: Callable[[SchedulerOutput], None] = lambda batch: None
        super().__init__(config)

    @classmethod
    def supports_async_scheduling(cls) -> bool:
        return True

    def _init_executor(self) -> None:
        self.worker = WorkerWrapperBase(rpc_rank=0, global_rank=self._index)
        arguments = {
            "vllm_config": self.vllm_config,
            "local_rank": 0,
            "rank": self._index,
            "distributed_init_method": f"file:///{self._group_name}",  # only names shared memory by now
            "is_driver_worker": self._index % self._seat.layout.tp_size == 0,
            "shared_worker_lock": Lock(),
        }
        self.worker.init_worker([arguments])
        self.worker.init_device()
        self.worker.load_model()
        current_platform.update_block_size_for_backend(self.vllm_config)
        seed_by_position(self.worker.model_runner)
        if self._seat.layout.replica_ranks > 1:
            self._open_queues()

    def collective_rpc(
        self,
        method: str,
        timeout: float | None = None,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
        non_block: bool = False,
        combine: Callable[[list[Any]], Any] = list,
    ) -> Any:
        """There is no timeout: the controller ends a group whose step does not end."""
        if self._calls:
            self._calls.enqueue((method, args, kwargs or {}))
        own = run_method(self.worker, method, args, kwargs or {})

        def gather() -> list[Any]:
            results = [_settled(own), *(replies.dequeue(indefinite=True) for replies in self._replies)]
            if failure := next((result for result in results if isinstance(result, Exception)), None):
                raise failure
            return results

        future = FutureWrapper(self._pending, gather, combine)
        return future if non_block else future.result()

    def execute_model(self, scheduler_output: SchedulerOutput, non_block: bool = False) -> Future[Any] | Any:
        self.on_launch(scheduler_output)
        return self.collective_rpc("execute_model", None, (scheduler_output,), None, non_block, self._merge)

    def sample_tokens(self, grammar_output: object, non_block: bool = False) -> Future[Any] | Any:
        return self.collective_rpc("sample_tokens", None, (grammar_output,), None, non_block, self._merge)

    def take_draft_token_ids(self) -> Any:
        return self.collective_rpc("take_draft_token_ids")[self._sampler]

    def check_health(self) -> None:
        """The controller hears from every rank itself."""

    def dismiss(self) -> None:
        """Makes the other ranks' `follow` return."""
        if self._calls:
            self._calls.enqueue(None)

    def follow(self, meter: StepMeter) -> None:
        """Makes the first rank's calls, until it dismisses this one. Results are awaited on another thread."""
        assert self._calls is not None
        results: queue.Queue[Any] = queue.Queue()
        threading.Thread(target=self._reply, args=(results,), name="replies", daemon=True).start()
        while call := self._calls.dequeue(indefinite=True):
            meter.begin()
            results.put(run_method(self.worker, *call))
            meter.rest()
        results.put(_DISMISSED)

    def _reply(self, results: queue.Queue[Any]) -> None:
        current_platform.set_device(self.worker.device)
        while (result := results.get()) is not _DISMISSED:
            try:
                self._replies[0].enqueue(_settled(result))
            except Exception as error:  # or the first rank would wait until its step timed out
                self._replies[0].enqueue(RuntimeError(f"rank {self._seat.rank} failed: {error}"))

    def _merge(self, outputs: list[Any]) -> Any:
        """The sampled tokens, with the transfers that every rank has ended."""
        if self.kv_output_aggregator is None or len(outputs) == 1:
            return outputs[self._sampler]
        return self.kv_output_aggregator.aggregate(outputs, output_rank=self._sampler)

    def _open_queues(self) -> None:
        """Each rank writes one queue. Its readers use shared memory on the same node, and connect from others."""
        seat, ranks = self._seat, self._seat.layout.replica_ranks
        hosts = [survey.host for survey in seat.surveys[seat.rank - self._index :][:ranks]]
        readers = [0] if self._index else range(1, ranks)
        near = [reader for reader in readers if hosts[reader] == hosts[self._index]]
        own = MessageQueue(len(readers), len(near), near, _SHARED_MESSAGE_BYTES)

        world = get_world_group()
        handles: list[Any] = [None] * world.world_size
        dist.all_gather_object(handles, own.export_handle(), group=world.cpu_group)
        handles = handles[world.rank - self._index :]
        theirs = [MessageQueue.create_from_handle(handles[writer], self._index) for writer in readers]
        self._calls, self._replies = (theirs[0], [own]) if self._index else (own, theirs)
        for channel in (self._calls, *self._replies):
            channel.wait_until_ready()


def _settled(result: Any) -> Any:
    return result.get_output() if isinstance(result, AsyncModelRunnerOutput) else result
