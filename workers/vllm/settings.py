"""What a group of vLLM ranks is started with."""

from collections.abc import Mapping
from dataclasses import dataclass

from crossfeed.core.protocol.sampling import MAX_STOP_TOKENS
from crossfeed.models.checkpoint import Location

_REQUIRED = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_RAISE_ON_LOGIT_NANS": "1",
    "VLLM_MAX_STOP_TOKEN_IDS": str(MAX_STOP_TOKENS),
    "VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES": "0",
    # These two must see the other ranks' GPUs, which Ray hides.
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
}


@dataclass(frozen=True)
class VllmSettings:
    location: Location
    platform: str
    eos_token_ids: tuple[int, ...]
    arguments: Mapping[str, object]  # of EngineArgs
    expert_arguments: Mapping[str, object]  # more, which only a model with experts can take
    memory_fraction: float
    cache_tokens: int | None
    transfer_timeout: float  # seconds

    @property
    def has_connector(self) -> bool:
        return "kv_transfer_config" in self.arguments

    @property
    def environment(self) -> Mapping[str, str]:
        # The connector can move a Mamba layer's state in this order only.
        return _REQUIRED | ({"VLLM_SSM_CONV_STATE_LAYOUT": "DS"} if self.has_connector else {})
