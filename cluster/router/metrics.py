"""Every Prometheus metric. The names are public: add, but never rename."""

from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from crossfeed.core.request import Load

REGISTRY = CollectorRegistry()

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


def _counter(name: str, meaning: str, *labels: str) -> Counter:
    return Counter(f"crossfeed_{name}", meaning, labels, registry=REGISTRY)


def _gauge(name: str, meaning: str, *labels: str) -> Gauge:
    return Gauge(f"crossfeed_{name}", meaning, labels, registry=REGISTRY)


def _histogram(name: str, meaning: str) -> Histogram:
    return Histogram(f"crossfeed_{name}", meaning, buckets=_SECONDS, registry=REGISTRY)


# Counted by the router, for its own requests.
REQUESTS = _counter("requests_total", "Requests that ended: stop, length, cancelled or error", "outcome")
PROMPT_TOKENS = _counter("prompt_tokens_total", "Prompt tokens of accepted requests")
CACHED_TOKENS = _counter("cached_tokens_total", "Prompt tokens found in a prefix cache")
GENERATED_TOKENS = _counter("generated_tokens_total", "Tokens sent to clients")
TIME_TO_FIRST_TOKEN = _histogram("time_to_first_token_seconds", "From a request's arrival to its first token")
REQUEST_DURATION = _histogram("request_duration_seconds", "From a request's arrival to its last token")

# Reported by the replicas.
KV_TRANSFER_BYTES = _counter("kv_transfer_bytes_total", "Bytes that NIXL moved from prefill to decode")
PREFILL_TOKENS = _counter("prefill_tokens_total", "Prompt tokens that replicas computed", "role")
PREEMPTIONS = _counter("preemptions_total", "Requests that gave up their pages, to be computed again")
PAGES = _gauge("kv_pages", "KV pages: held, cached or free", "replica", "state")
REPLICA_REQUESTS = _gauge("replica_requests", "Requests on a replica: running or waiting", "replica", "state")


class ReplicaMeter:
    """A replica's latest load. Its gauges are read only when scraped, since a load arrives with every step."""

    _GAUGES = (
        (PAGES, "held", "pages_held"),
        (PAGES, "cached", "pages_cached"),
        (PAGES, "free", "pages_free"),
        (REPLICA_REQUESTS, "running", "running"),
        (REPLICA_REQUESTS, "waiting", "waiting"),
    )

    def __init__(self, replica: str, role: str) -> None:
        self.load = Load()
        self._replica = replica
        self._counters = (
            (KV_TRANSFER_BYTES, "kv_transfer_bytes"),
            (PREFILL_TOKENS.labels(role), "prefill_tokens"),
            (PREEMPTIONS, "preemptions"),
        )
        for gauge, state, field in self._GAUGES:
            gauge.labels(replica, state).set_function(partial(self._latest, field))

    def record(self, load: Load) -> None:
        for counter, field in self._counters:
            if increase := getattr(load, field) - self._latest(field):
                counter.inc(increase)
        self.load = load

    def remove(self) -> None:
        for gauge, state, _ in self._GAUGES:
            gauge.remove(self._replica, state)

    def _latest(self, field: str) -> int:
        return int(getattr(self.load, field))
