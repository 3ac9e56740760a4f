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


class DeploymentMetrics:
    """The metrics of one deployment's requests and replicas."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self.registry = registry

        # Counted by the router, for its own requests.
        self.requests = self._counter(
            "requests_total", "Requests that ended: stop, length, cancelled, invalid or error", "outcome"
        )
        self.prompt_tokens = self._counter("prompt_tokens_total", "Prompt tokens of accepted requests")
        self.cached_tokens = self._counter("cached_tokens_total", "Prompt tokens found in a prefix cache")
        self.generated_tokens = self._counter("generated_tokens_total", "Tokens sent to clients")
        self.time_to_first_token = self._histogram(
            "time_to_first_token_seconds", "From a request's arrival to its first token"
        )
        self.request_duration = self._histogram(
            "request_duration_seconds", "From a request's arrival to its last token"
        )
        self.queue_time = self._histogram(
            "queue_seconds", "From a request's arrival until a replica began its prompt"
        )
        self.prefill_time = self._histogram(
            "prefill_seconds", "From the start of a prompt to its first token"
        )
        self.transfer_time = self._histogram(
            "handoff_seconds", "From prefill's first token until decode had the state"
        )
        self.inter_token = self._histogram(
            "inter_token_latency_seconds", "Between tokens; the mean of those in one message", _TOKEN_SECONDS
        )
        self.queued = self._gauge("queued_requests", "Requests that wait in the router for a replica")
        self.rejections = self._counter("rejected_requests_total", "Requests refused for overload")
        self.pauses = self._counter(
            "paused_requests_total", "Requests that gave up their place because of a slow reader"
        )
        self.failovers = self._counter(
            "failovers_total", "Requests started again after a failure: replica or transfer", "cause"
        )
        # A series that begins with its first event hides that event from rate().
        for outcome in ("stop", "length", "cancelled", "invalid", "error"):
            self.requests.labels(outcome)
        for cause in ("replica", "transfer"):
            self.failovers.labels(cause)

        # Reported by the replicas.
        self.kv_transfer_bytes = self._counter(
            "kv_transfer_bytes_total", "Bytes that NIXL moved between replicas"
        )
        self.prefill_tokens = self._counter(
            "prefill_tokens_total", "Prompt tokens that replicas computed", "role"
        )
        self.steps = self._counter(
            "steps_total", "Steps that replicas ran: in a CUDA graph, or eager", "role", "mode"
        )
        self.preemptions = self._counter(
            "preemptions_total", "Requests that gave up their pages, to be computed again"
        )
        self.draft_tokens = self._counter("draft_tokens_total", "Draft tokens that steps verified")
        self.accepted_draft_tokens = self._counter(
            "accepted_draft_tokens_total", "Draft tokens that became part of an output"
        )
        self.pages = self._gauge("kv_pages", "KV pages: held, cached or free", "replica", "state")
        self.host_pages = self._gauge(
            "kv_host_pages", "KV pages in host memory: held, cached or free", "replica", "state"
        )
        self.fetched_tokens = self._counter(
            "fetched_tokens_total", "Tokens whose pages came from host memory or a peer", "source"
        )
        for source in ("host", "peer"):
            self.fetched_tokens.labels(source)
        self.replica_requests = self._gauge(
            "replica_requests", "Requests on a replica: running or waiting", "replica", "state"
        )

    def observe_ttft(self, ttft: TTFTBreakdown) -> None:
        self.queue_time.observe(ttft.queue)
        self.prefill_time.observe(ttft.prefill)
        if ttft.transfer:
            self.transfer_time.observe(ttft.transfer)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"crossfeed_{name}", meaning, labels, registry=self.registry)

    def _gauge(self, name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(f"crossfeed_{name}", meaning, labels, registry=self.registry)

    def _histogram(self, name: str, meaning: str, buckets: tuple[float, ...] = _SECONDS) -> Histogram:
        return Histogram(f"crossfeed_{name}", meaning, buckets=buckets, registry=self.registry)


# Of the only deployment. With several, of the calls that are refused before their deployment is known.
DEFAULT = DeploymentMetrics(REGISTRY)
TENANT_TOKENS = Counter(
    "crossfeed_tenant_tokens_total",
    "Tokens of ended requests: prompt, cached or completion",
    ["tenant", "model", "kind"],
    registry=REGISTRY,
)
RATE_LIMITED = Counter(
    "crossfeed_tenant_rate_limited_total",
    "Calls refused by a tenant's limit",
    ["tenant", "limit"],
    registry=REGISTRY,
)


class ReplicaMeter:
    """Exports a replica's load. The gauges are read only when scraped, since a load arrives with every step."""

    def __init__(self, replica: ReplicaEntry, metrics: DeploymentMetrics) -> None:
        self._replica, self._metrics = replica, metrics
        self._gauges = (
            (metrics.pages, "held", "pages_held"),
            (metrics.pages, "cached", "pages_cached"),
            (metrics.pages, "free", "pages_free"),
            (metrics.host_pages, "held", "host_pages_held"),
            (metrics.host_pages, "cached", "host_pages_cached"),
            (metrics.host_pages, "free", "host_pages_free"),
            (metrics.replica_requests, "running", "running"),
            (metrics.replica_requests, "waiting", "waiting"),
        )
        self._counted = ReplicaLoad()  # outlasts a lost stream, as the replica's totals do
        metrics.prefill_tokens.labels(replica.group.spec.role)
        for mode in ("graph", "eager"):
            metrics.steps.labels(replica.group.spec.role, mode)
        for gauge, state, field in self._gauges:
            gauge.labels(replica.name, state).set_function(partial(attrgetter(f"load.{field}"), replica))

    def record(self, load: ReplicaLoad) -> None:
        metrics, counted, self._counted = self._metrics, self._counted, load
        if load.kv_transfer_bytes > counted.kv_transfer_bytes:
            metrics.kv_transfer_bytes.inc(load.kv_transfer_bytes - counted.kv_transfer_bytes)
        if load.prefill_tokens > counted.prefill_tokens:
            metrics.prefill_tokens.labels(self._replica.group.spec.role).inc(
                load.prefill_tokens - counted.prefill_tokens
            )
        if load.graph_steps > counted.graph_steps:
            metrics.steps.labels(self._replica.group.spec.role, "graph").inc(
                load.graph_steps - counted.graph_steps
            )
        if load.eager_steps > counted.eager_steps:
            metrics.steps.labels(self._replica.group.spec.role, "eager").inc(
                load.eager_steps - counted.eager_steps
            )
        if load.preemptions > counted.preemptions:
            metrics.preemptions.inc(load.preemptions - counted.preemptions)
        if load.tokens_from_host > counted.tokens_from_host:
            metrics.fetched_tokens.labels("host").inc(load.tokens_from_host - counted.tokens_from_host)
        if load.tokens_from_peers > counted.tokens_from_peers:
            metrics.fetched_tokens.labels("peer").inc(load.tokens_from_peers - counted.tokens_from_peers)
        if load.draft_tokens > counted.draft_tokens:
            metrics.draft_tokens.inc(load.draft_tokens - counted.draft_tokens)
        if load.accepted_draft_tokens > counted.accepted_draft_tokens:
            metrics.accepted_draft_tokens.inc(load.accepted_draft_tokens - counted.accepted_draft_tokens)

    def remove(self) -> None:
        for gauge, state, _ in self._gauges:
            gauge.remove(self._replica.name, state)
