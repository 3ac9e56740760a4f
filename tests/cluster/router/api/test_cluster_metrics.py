import re
from pathlib import Path
from urllib.request import urlopen

import pytest
from prometheus_client.parser import text_string_to_metric_families

from crossfeed.cluster.router.metrics import REGISTRY
from tests.sdk.controller import busy_status

MANUAL = Path(__file__).parents[4] / "docs/observability.md"


@pytest.fixture
def scrape(front, backend):
    def scrape():
        with urlopen(f"{front.url}/metrics") as response:
            return list(text_string_to_metric_families(response.read().decode()))

    return scrape


def values(families):
    samples = (sample for family in families for sample in family.samples)
    return {
        (each.name.removeprefix("crossfeed_"), *sorted(each.labels.values())): each.value for each in samples
    }


def test_the_cluster_s_metrics_follow_its_status(scrape, backend, monkeypatch):
    assert not [key for key in values(scrape()) if key[0].startswith(("autoscaling", "kv_link", "expert"))]
    monkeypatch.setattr(backend, "status", busy_status)
    expected = {
        ("ready",): 1,
        ("controller_connected",): 1,
        ("controller_settled",): 0,
        ("change_reverted",): 0,
        ("groups", "decode", "ready"): 1,
        ("groups", "prefill", "starting"): 1,
        ("groups", "prefill", "ready"): 0,
        ("wanted_groups", "decode"): 3,
        ("group_failures_total",): 4,
        ("kv_link_bytes_per_second", "decode-0", "prefill-0"): 2.5e8,
        ("kv_link_slow", "decode-0", "prefill-0"): 1,
        ("expert_imbalance", "decode-0"): 1.4,
        ("rank_step_seconds", "0", "decode-0"): 0.25,
        ("rank_peer_wait_seconds", "0", "decode-0"): 0.002,
        ("straggler_slowdown", "0", "decode-0"): 8.5,
        ("straggler_slowdown", "all", "decode-0"): 0,
        ("autoscaling_wanted_groups", "prefill"): 2,
        ("autoscaling_decisions_total", "grow"): 5,
        ("autoscaling_decisions_total", "shrink"): 0,
    }
    assert values(scrape()).items() >= expected.items()
    assert values(scrape())["process_resident_memory_bytes",] > 0


def test_the_manual_lists_exactly_what_is_scraped(scrape, backend, monkeypatch):
    monkeypatch.setattr(backend, "status", busy_status)
    rows = re.findall(r"^\| `(\w+)` \| (counter|gauge|histogram) \|(.*?)\|", MANUAL.read_text(), re.MULTILINE)
    listed = {f"crossfeed_{name}": (kind, set(re.findall(r"\w+", labels))) for name, kind, labels in rows}

    def labels(family):
        declared = REGISTRY._names_to_collectors.get(family.name)  # it may have no series yet
        return set(declared._labelnames if declared else family.samples[0].labels)

    families = [family for family in scrape() if not re.search("^process_|_created$", family.name)]
    assert listed == {
        each.name + "_total" * (each.type == "counter"): (each.type, labels(each)) for each in families
    }


def test_the_status_page_reads_only_metrics_that_exist():
    script = (MANUAL.parents[1] / "cluster/router/api/status_page/traffic.js").read_text()
    names = set(re.findall(r'"(\w+_(?:total|seconds))"', script))
    assert len(names) > 10 and {f"crossfeed_{name}" for name in names} <= REGISTRY._names_to_collectors.keys()
