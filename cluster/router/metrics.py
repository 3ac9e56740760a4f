"""Every Prometheus metric. The names are public: add, but never rename."""

from functools import partial
from operator import attrgetter

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, disable_created_metrics

from crossfeed.cluster.router.policy.replica_registry import ReplicaEntry
from crossfeed.cluster.router.policy.request import TTFTBreakdown
from crossfeed.core.protocol.events import ReplicaLoad

disable_created_metrics()  # type: ignore[no-untyped-call]
REGISTRY = CollectorRegistry()

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_TOKEN_SECONDS = (
    0.001,
    0.0025,
    0.005,
    0.01,
    0.015,
    0.02,
    0.03,
    0.05,
    0.075,
    0.1,
    0.15,
    0.25,
    0.5,
    1,
    2.5,
    10,
)


def _counter(name: str, meaning: str, *labels: str) -> Counter:
    return Counter(f"crossfeed_{name}", meaning, labels, registry=REGISTRY)


def _gauge(name: str, meaning: str, *labels: str) -> Gauge:
    return Gauge(f"crossfeed_{name}", meaning, labels, registry=REGISTRY)


def _histogram(name: str, meaning: str, buckets: tuple[float, ...] = _SECONDS) -> Histogram:
    return Histogram(f"crossfeed_{name}", meaning, buckets=buckets, registry=REGISTRY)


# Counted by the router, for its own requests.
REQUESTS = _counter(
    "requests_total", "Requests that ended: stop, length, cancelled, invalid or error", "outcome"
)
PROMPT_TOKENS = _counter("prompt_tokens_total", "Prompt tokens of accepted requests")
CACHED_TOKENS = _counter("cached_tokens_total", "Prompt tokens found in a prefix cache")
GENERATED_TOKENS = _counter("generated_tokens_total", "Tokens sent to clients")
TIME_TO_FIRST_TOKEN = _histogram("time_to_first_token_seconds", "From a request's arrival to its first token")
REQUEST_DURATION = _histogram("request_duration_seconds", "From a request's arrival to its last token")
QUEUE_TIME = _histogram("queue_seconds", "From a request's arrival until a replica began its prompt")
PREFILL_TIME = _histogram("prefill_seconds", "From the start of a prompt to its first token")
TRANSFER_TIME = _histogram("handoff_seconds", "From prefill's first token until decode had the state")
INTER_TOKEN = _histogram(
    "inter_token_latency_seconds", "Between tokens; the mean of those in one message", _TOKEN_SECONDS
)
QUEUED = _gauge("queued_requests", "Requests that wait in the router for a replica")
REJECTIONS = _counter("rejected_requests_total", "Requests refused for overload")
PAUSES = _counter("paused_requests_total", "Requests that gave up their place because of a slow reader")
FAILOVERS = _counter(
    "failovers_total", "Requests started again after a failure: replica or transfer", "cause"
)
TENANT_TOKENS = _counter(
    "tenant_tokens_total", "Tokens of ended requests: prompt, cached or completion", "tenant", "model", "kind"
)
RATE_LIMITED = _counter("tenant_rate_limited_total", "Calls refused by a tenant's limit", "tenant", "limit")
# A series that begins with its first event hides that event from rate().
for _outcome in ("stop", "length", "cancelled", "invalid", "error"):
    REQUESTS.labels(_outcome)
for _cause in ("replica", "transfer"):
    FAILOVERS.labels(_cause)

# Reported by the replicas.
KV_TRANSFER_BYTES = _counter("kv_transfer_bytes_total", "Bytes that NIXL moved between replicas")
PREFILL_TOKENS = _counter("prefill_tokens_total", "Prompt tokens that replicas computed", "role")
STEPS = _counter("steps_total", "Steps that replicas ran: in a CUDA graph, or eager", "role", "mode")
PREEMPTIONS = _counter("preemptions_total", "Requests that gave up their pages, to be computed again")
DRAFT_TOKENS = _counter("draft_tokens_total", "Draft tokens that steps verified")
ACCEPTED_DRAFT_TOKENS = _counter("accepted_draft_tokens_total", "Draft tokens that became part of an output")
PAGES = _gauge("kv_pages", "KV pages: held, cached or free", "replica", "state")
HOST_PAGES = _gauge("kv_host_pages", "KV pages in host memory: held, cached or free", "replica", "state")
FETCHED_TOKENS = _counter(
    "fetched_tokens_total", "Tokens whose pages came from host memory or a peer", "source"
)
for _source in ("host", "peer"):
    FETCHED_TOKENS.labels(_source)
REPLICA_REQUESTS = _gauge("replica_requests", "Requests on a replica: running or waiting", "replica", "state")


def observe_ttft(ttft: TTFTBreakdown) -> None:
    QUEUE_TIME.observe(ttft.queue)
    PREFILL_TIME.observe(ttft.prefill)
    if ttft.transfer:
        TRANSFER_TIME.observe(ttft.transfer)


class ReplicaMeter:
    """Exports a replica's load. The gauges are read only when scraped, since a load arrives with every step."""

    _GAUGES = (
        (PAGES, "held", "pages_held"),
        (PAGES, "cached", "pages_cached"),
        (PAGES, "free", "pages_free"),
        (HOST_PAGES, "held", "host_pages_held"),
        (HOST_PAGES, "cached", "host_pages_cached"),
        (HOST_PAGES, "free", "host_pages_free"),
        (REPLICA_REQUESTS, "running", "running"),
        (REPLICA_REQUESTS, "waiting", "waiting"),
    )

    def __init__(self, replica: ReplicaEntry) -> None:
        self._replica = replica
        self._counted = ReplicaLoad()  # outlasts a lost stream, as the replica's totals do
        PREFILL_TOKENS.labels(replica.group.spec.role)
        for mode in ("graph", "eager"):
            STEPS.labels(replica.group.spec.role, mode)
        for gauge, state, field in self._GAUGES:
            gauge.labels(replica.name, state).set_function(partial(attrgetter(f"load.{field}"), replica))

    def record(self, load: ReplicaLoad) -> None:
        counted, self._counted = self._counted, load
        if load.kv_transfer_bytes > counted.kv_transfer_bytes:
            KV_TRANSFER_BYTES.inc(load.kv_transfer_bytes - counted.kv_transfer_bytes)
        if load.prefill_tokens > counted.prefill_tokens:
            PREFILL_TOKENS.labels(self._replica.group.spec.role).inc(
                load.prefill_tokens - counted.prefill_tokens
            )
        if load.graph_steps > counted.graph_steps:
            STEPS.labels(self._replica.group.spec.role, "graph").inc(load.graph_steps - counted.graph_steps)
        if load.eager_steps > counted.eager_steps:
            STEPS.labels(self._replica.group.spec.role, "eager").inc(load.eager_steps - counted.eager_steps)
        if load.preemptions > counted.preemptions:
            PREEMPTIONS.inc(load.preemptions - counted.preemptions)
        if load.tokens_from_host > counted.tokens_from_host:
            FETCHED_TOKENS.labels("host").inc(load.tokens_from_host - counted.tokens_from_host)
        if load.tokens_from_peers > counted.tokens_from_peers:
            FETCHED_TOKENS.labels("peer").inc(load.tokens_from_peers - counted.tokens_from_peers)
        if load.draft_tokens > counted.draft_tokens:
            DRAFT_TOKENS.inc(load.draft_tokens - counted.draft_tokens)
        if load.accepted_draft_tokens > counted.accepted_draft_tokens:
            ACCEPTED_DRAFT_TOKENS.inc(load.accepted_draft_tokens - counted.accepted_draft_tokens)

    def remove(self) -> None:
        for gauge, state, _ in self._GAUGES:
            gauge.remove(self._replica.name, state)
