"""Brings vLLM up on one device."""

import os
import socket
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist
import vllm
from torch._C._distributed_c10d import HashStore, PrefixStore, Store, TCPStore
from vllm.distributed import get_dp_group
from vllm.distributed.kv_transfer.kv_connector.v1.nixl import base_worker
from vllm.platforms import current_platform
from vllm.v1.engine.core import EngineCore

from crossfeed.core.errors import SetupError
from crossfeed.core.protocol.heartbeat import Heartbeat
from crossfeed.models.checkpoint import fetch_weights
from crossfeed.models.platform import CPU, PLATFORMS
from crossfeed.workers.collectives import prepare_for_peers, select_interface
from crossfeed.workers.cpu_affinity import bind_to_cores
from crossfeed.workers.dp_sync import DPSync
from crossfeed.workers.engine import Engine
from crossfeed.workers.step_meter import StepMeter
from crossfeed.workers.transfer.agent import Agent
from crossfeed.workers.transfer.reader import Reader
from crossfeed.workers.vllm.config import KVCacheBudget, as_setup_errors, build_config
from crossfeed.workers.vllm.engine import VllmEngine
from crossfeed.workers.vllm.executor import RankExecutor
from crossfeed.workers.vllm.nixl_agent import ConnectorAgent
from crossfeed.workers.vllm.settings import VllmSettings
from crossfeed.workers.vllm.structured_output import ConstraintBackend
from crossfeed.workers.worker import EngineInfo, RankConfig

_TIMEOUT = timedelta(hours=2)  # a short one would turn a slow load or compilation into a dead group


class VllmWorker:
    def __init__(self, settings: VllmSettings, host: str) -> None:
        select_interface(host)
        self._host, self.platform = host, PLATFORMS[settings.platform]
        self._settings = settings
        self._weight_bytes = 0
        self._dp_sync = DPSync(None, ())
        self._follower_meter = StepMeter()
        self._engine: VllmEngine | None = None
        base_worker.NixlWrapper = lambda name, config: ConnectorAgent(name, self.platform)

    def device_identity(self) -> str:
        self.platform.check_available()
        if current_platform.device_type != self.platform.kind:
            raise SetupError(
                f"the device is {self.platform.kind}, but the installed vLLM ({vllm.__version__}) "
                "is not built for it; vLLM's official package needs a GPU"
            )
        return self.platform.device_identity()

    def load(self, rank_config: RankConfig) -> None:
        torch.set_num_threads(rank_config.threads)
        self._rank_config = rank_config
        self._folder = fetch_weights(self._settings.location)
        self._budget = KVCacheBudget(self._settings, rank_config)
        self._config = config = build_config(
            self._settings, self._folder, rank_config, self._budget.arguments()
        )
        self.reader = Reader(Agent(self.platform))  # for probes; it also sets UCX up for vLLM
        name = self._join_group(rank_config)
        if config.kv_transfer_config:
            config.kv_transfer_config.engine_id = (
                f"{name}-{rank_config.layout.coords(rank_config.rank).dp_rank}"
            )
        before = self._budget.used_bytes()
        with as_setup_errors():
            self._executor = RankExecutor(config, rank_config, name)
        self._weight_bytes = self._budget.used_bytes() - before

    def start(self, pages: int | None) -> tuple[EngineInfo, Engine | None]:
        config, coords = self._config, self._rank_config.layout.coords(self._rank_config.rank)
        self._budget.apply(config.cache_config, self._weight_bytes)
        with _restoring_affinity(), as_setup_errors():
            if not coords.is_driver:
                self._executor.follow(self._follower_meter)
                return self._engine_info(config.cache_config.block_size), None
            with self._side_channel_port():
                core = EngineCore(config, lambda _: self._executor, True)  # True: with statistics
        if self.platform is CPU and self._rank_config.layout.pp_size > 1:
            # vLLM skips its warm-up here, and with it the allocation of the later PP stages' inputs.
            core.execute_dummy_batch()
        self._executor.stop_followers()

        # Each of its tensors is a view of one allocation, and has that size.
        pool = core.scheduler.kv_cache_config
        page_bytes = max((tensor.size for tensor in pool.kv_cache_tensors), default=0) / pool.num_blocks
        info = self._engine_info(core.scheduler.hash_block_size)._replace(
            kv_bytes_per_token=page_bytes
            / config.cache_config.block_size
            * self._rank_config.layout.replica_ranks
        )
        if config.parallel_config.data_parallel_size > 1:
            self._dp_sync = DPSync(get_dp_group().cpu_group, ())
        constraints = ConstraintBackend(core, self._folder, self._settings.eos_token_ids)
        self._engine = VllmEngine(
            core, self._dp_sync, constraints, info.transfer_format, self._settings.transfer_timeout
        )
        return info, self._engine

    def connect(self, peer_addresses: Sequence[str]) -> None:
        self._dp_sync.connect(peer_addresses)

    def follow(self) -> None:
        self._executor.follow(self._follower_meter)

    @property
    def meter(self) -> StepMeter:
        return self._engine.meter if self._engine else self._follower_meter

    def loaded_bytes(self) -> int:
        return self._weight_bytes

    def heartbeat(self) -> Heartbeat:
        return (self._engine or self._follower_meter).heartbeat()

    def take_expert_load(self) -> None:
        """vLLM does not say where it routes tokens."""

    def _join_group(self, rank_config: RankConfig) -> str:
        """Starts torch.distributed, which vLLM would do on every address. Returns a new name that the ranks share."""
        ranks = self._config.parallel_config.world_size_across_dp  # one replica's, if it shares no experts
        prepare_for_peers(rank_config, self.platform)
        store: Store = HashStore()
        if rank_config.rendezvous:
            store = PrefixStore(
                str(rank_config.rank // ranks), TCPStore(*rank_config.rendezvous, timeout=_TIMEOUT)
            )
        backend = self.platform.collective_backend
        dist.init_process_group(
            backend, store=store, rank=rank_config.rank % ranks, world_size=ranks, timeout=_TIMEOUT
        )
        return store.compare_set("name", "", uuid.uuid4().hex).decode()

    @contextmanager
    def _side_channel_port(self) -> Iterator[None]:
        """Reserves a port with a socket that never listens. The connector needs its number long before it listens."""
        with socket.socket(socket.AF_INET6 if ":" in self._host else socket.AF_INET) as reservation:
            reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reservation.bind((self._host, 0))
            added_by_vllm = self._config.parallel_config.data_parallel_index
            os.environ["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(reservation.getsockname()[1] - added_by_vllm)
            yield

    def _engine_info(self, page_size: int) -> EngineInfo:
        config, (model, commit) = self._config, self._settings.location
        asked = self._settings.arguments.get("block_size")
        if asked not in (None, config.cache_config.block_size):
            raise SetupError(
                f"cache.page_size is {asked}, but vLLM needs {config.cache_config.block_size} for this model"
            )
        transfer_format = {
            "engine": f"vllm {vllm.__version__}",
            "model": model,
            "revision": str(commit),
            "dtype": str(config.model_config.dtype),
            "kv_dtype": config.cache_config.cache_dtype,
            "quantization": str(config.model_config.quantization),
            "connector": "nixl" if self._settings.has_connector else "none",
        }
        parallel = config.parallel_config
        return EngineInfo(
            config.model_config.max_model_len,
            page_size,
            config.scheduler_config.max_num_seqs,
            transfer_format,
            f"vLLM's {parallel.all2all_backend}" if parallel.data_parallel_size > 1 else "",
            config.scheduler_config.max_num_batched_tokens,
        )


@contextmanager
def _restoring_affinity() -> Iterator[None]:
    """Restores CPU affinity. On a CPU the connector pins its caller, and so every rank, to the last core."""
    cores = os.sched_getaffinity(0)
    yield
    bind_to_cores(cores)
