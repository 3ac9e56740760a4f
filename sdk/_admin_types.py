"""What the operators' calls return. `admin.proto` describes each field."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Plan:
    steps: list[str]
    change: int


@dataclass(frozen=True, slots=True)
class RankStatus:
    pid: int
    host: str
    device: str
    role: str
    running: int
    waiting: int
    pages_held: int
    pages_cached: int
    pages_free: int
    prefill_tokens: int
    generated_tokens: int
    preemptions: int
    kv_transfer_bytes: int
    draft_tokens: int
    accepted_draft_tokens: int
    host_pages_held: int = 0
    host_pages_cached: int = 0
    host_pages_free: int = 0
    tokens_from_host: int = 0
    tokens_from_peers: int = 0
    prefill_tokens_per_second: int = 0


@dataclass(frozen=True, slots=True)
class ExpertLoad:
    tokens: list[int]


@dataclass(frozen=True, slots=True)
class GroupStatus:
    name: str
    role: str
    state: str
    detail: str
    engine: str
    revision: str
    tensor_parallel: int
    pipeline_parallel: int
    all_to_all: str
    ranks: list[RankStatus]
    expert_imbalance: float
    expert_load: list[ExpertLoad]
    context_parallel: int


@dataclass(frozen=True, slots=True)
class LinkStatus:
    source: str
    destination: str
    bytes_per_second: float
    slow: bool


@dataclass(frozen=True, slots=True)
class ControllerStatus:
    connected: bool
    change: int
    settled: bool
    prefill_groups: int
    decode_groups: int
    reverted: str
    failures: list[str]
    failed_groups: int


@dataclass(frozen=True, slots=True)
class ScalingDecision:
    time: float
    action: str
    role: str
    groups: int
    reason: str


@dataclass(frozen=True, slots=True)
class AutoscalingStatus:
    policy: str
    dry_run: bool
    prefill_groups: int
    decode_groups: int
    reason: str
    decisions: list[ScalingDecision]
    decision_counts: dict[str, int]
    warnings: list[str]


@dataclass(frozen=True, slots=True)
class Status:
    ready: bool
    served_names: list[str]
    max_context: int
    groups: list[GroupStatus]
    links: list[LinkStatus]
    warnings: list[str]
    controller: ControllerStatus
    autoscaling: AutoscalingStatus | None
