"""vLLM's executor, with a replica's ranks as its workers. vLLM starts no process of its own."""

import queue
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from multiprocessing import Lock
from typing import Any

import torch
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

from crossfeed.workers.step_meter import StepMeter
from crossfeed.workers.worker import RankConfig

_STOP = object()
_SHARED_MESSAGE_BYTES = 2**20  # a longer message goes by a socket


class RankExecutor(Executor):
    """Holds one rank's vLLM worker. The driver rank's executor is the engine's, and the others `follow` it."""

    supports_pp = True

    def __init__(self, config: VllmConfig, rank_config: RankConfig, group_name: str) -> None:
        """torch.distributed must be ready. `group_name` is the same for all of its ranks, and for no others."""
        self._rank_config, self._group_name = rank_config, group_name
        self._index = rank_config.rank % rank_config.layout.replica_ranks
        # TP rank 0 of the last PP stage samples.
        self._output_rank = rank_config.layout.replica_ranks - rank_config.layout.tp_size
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
            "is_driver_worker": self._index % self._rank_config.layout.tp_size == 0,
            "shared_worker_lock": Lock(),
        }
        self.worker.init_worker([arguments])
        self.worker.init_device()
        self.worker.load_model()
        current_platform.update_block_size_for_backend(self.vllm_config)
        _seed_by_position(self.worker.model_runner)
        if self._rank_config.layout.replica_ranks > 1:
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
        """Calls every rank's worker. There is no timeout: the controller ends a group whose step does not end."""
        if self._calls:
            self._calls.enqueue((method, args, kwargs or {}))
        own = run_method(self.worker, method, args, kwargs or {})

        def gather() -> list[Any]:
            results = [_resolve(own), *(replies.dequeue(indefinite=True) for replies in self._replies)]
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
        return self.collective_rpc("take_draft_token_ids")[self._output_rank]

    def check_health(self) -> None:
        """Does nothing, since the controller gets every rank's heartbeat."""

    def stop_followers(self) -> None:
        """Makes the other ranks' `follow` return."""
        if self._calls:
            self._calls.enqueue(None)

    def follow(self, meter: StepMeter) -> None:
        """Runs the driver's calls, until it calls `stop_followers`. Results are awaited on another thread."""
        assert self._calls is not None
        results: queue.Queue[Any] = queue.Queue()
        threading.Thread(target=self._reply, args=(results,), name="replies", daemon=True).start()
        while call := self._calls.dequeue(indefinite=True):
            meter.begin()
            results.put(run_method(self.worker, *call))
            meter.record()
            meter.rest()
        results.put(_STOP)

    def _reply(self, results: queue.Queue[Any]) -> None:
        current_platform.set_device(self.worker.device)
        while (result := results.get()) is not _STOP:
            try:
                self._replies[0].enqueue(_resolve(result))
            except Exception as error:  # or the driver would wait until its step timed out
                self._replies[0].enqueue(RuntimeError(f"rank {self._rank_config.rank} failed: {error}"))

    def _merge(self, outputs: list[Any]) -> Any:
        """The sampled tokens, with the transfers that every rank has ended."""
        if self.kv_output_aggregator is None or len(outputs) == 1:
            return outputs[self._output_rank]
        return self.kv_output_aggregator.aggregate(outputs, output_rank=self._output_rank)

    def _open_queues(self) -> None:
        """Each rank writes one queue. Its readers use shared memory on the same node, and connect from others."""
        rank_config, ranks = self._rank_config, self._rank_config.layout.replica_ranks
        hosts = [device.host for device in rank_config.devices[rank_config.rank - self._index :][:ranks]]
        readers = [0] if self._index else range(1, ranks)
        local_readers = [reader for reader in readers if hosts[reader] == hosts[self._index]]
        own = MessageQueue(len(readers), len(local_readers), local_readers, _SHARED_MESSAGE_BYTES)

        world = get_world_group()
        handles: list[Any] = [None] * world.world_size
        dist.all_gather_object(handles, own.export_handle(), group=world.cpu_group)
        handles = handles[world.rank - self._index :]
        theirs = [MessageQueue.create_from_handle(handles[writer], self._index) for writer in readers]
        self._calls, self._replies = (theirs[0], [own]) if self._index else (own, theirs)
        for channel in (self._calls, *self._replies):
            channel.wait_until_ready()


def _resolve(result: Any) -> Any:
    return result.get_output() if isinstance(result, AsyncModelRunnerOutput) else result


class _SingleUseGenerator(torch.Generator):
    def get_offset(self) -> int:
        return 0

    def set_offset(self, offset: int) -> torch.Generator:
        return self


def _seed_by_position(runner: Any) -> None:
    """Makes sampling noise a function of the seed and the position, so that a resumed output does not change.

    vLLM's second model runner, the only one in 0.35, does that itself. The first keeps a running generator for
    each request, and on a CPU it crashes as it tries to rewind the generator after a prefill chunk.
    """
    if not hasattr(getattr(runner, "input_batch", None), "generators"):
        return
    sample_tokens = runner.sample_tokens

    def reseed_and_sample(grammar_output: object) -> object:
        batch = runner.input_batch
        for row in batch.generators:
            seed = runner.requests[batch.req_ids[row]].sampling_params.seed
            batch.generators[row] = _SingleUseGenerator(runner.device)
            batch.generators[row].manual_seed(hash((seed, int(batch.num_tokens_no_spec[row]))))
        return sample_tokens(grammar_output)

    runner.sample_tokens = reseed_and_sample
