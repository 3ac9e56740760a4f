"""A live cluster under the `slo` policy. The clients keep it full, so the outcome does not depend on its speed."""

import itertools
import json
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from crossfeed import CrossfeedError
from tests.support.serving import CROSSFEED, serving, wait_for
from tests.support.tiny import random_prompt

DEPLOYMENT = """\
model: {model}
device: cpu
limits: {{max_running: 4}}
failures: {{timeout: 60s}}
autoscaling:
  policy: slo
  targets: {{ttft_p95: 1s, itl_p95: 1s}}
  prefill: {{min: {least}, max: 2}}
  decode: {{min: {least}, max: 2}}
  max_gpus: 3
  window: 6s
  shrink: {{after: {patience}, every: 1s}}
"""


@contextmanager
def load(client, clients, prompt_tokens, output_tokens, rest=0):
    """A client rests `rest` times as long as it waited. Any request that fails, or is cut short, fails the test."""
    stop, seeds = threading.Event(), itertools.count()

    def ask_until_stopped():
        while not stop.is_set():
            prompt, began = random_prompt(prompt_tokens, next(seeds)), time.monotonic()
            answer = client.generate(prompt, max_tokens=output_tokens, ignore_eos=True)
            assert len(answer.token_ids) == output_tokens
            stop.wait(rest * (time.monotonic() - began))

    with ThreadPoolExecutor(clients) as pool:
        runs = [pool.submit(ask_until_stopped) for _ in range(clients)]
        try:
            yield
        finally:
            stop.set()
    for run in runs:
        run.result()


@pytest.mark.timeout(900)
def test_it_grows_switches_shrinks_and_wakes_without_failing_a_request(tiny, tmp_path):
    model, file, trace = tiny("granite"), tmp_path / "d.yaml", tmp_path / "trace.jsonl"
    file.write_text(DEPLOYMENT.format(model=model, least=1, patience="10m"))
    with serving(model, "-f", file, "--record-trace", trace) as server:
        client = server.client

        def apply(**values):
            file.write_text(DEPLOYMENT.format(model=model, **values))
            client.apply(file.read_text())

        def settled_at(prefill, decode):
            def reached():
                groups = sorted((group.role, group.state) for group in client.status().groups)
                return groups == [("decode", "ready")] * decode + [("prefill", "ready")] * prefill

            wait_for(reached, 240, f"{prefill} prefill and {decode} decode groups")
            return {rank.pid for rank in server.ranks()}

        def decisions():
            return [(decision.action, decision.role) for decision in client.status().autoscaling.decisions]

        with load(client, clients=4, prompt_tokens=1000, output_tokens=1):
            processes = settled_at(2, 1)
        assert decisions() == [("grow", "prefill")]

        with pytest.raises(CrossfeedError, match=r"min: 3 is above max \(2\)"):
            apply(least=3, patience="1s")
        with load(client, clients=12, prompt_tokens=8, output_tokens=150):
            assert settled_at(1, 2) == processes, "no weights are loaded again"
        assert decisions()[1:] == [("switch", "decode")]

        apply(least=1, patience="2s")
        with load(client, clients=1, prompt_tokens=8, output_tokens=1, rest=5):
            settled_at(1, 1)
        assert decisions()[2:] == [("shrink", "decode")]
        assert "autoscaler: switch, to 2 decode groups" in server.log

        apply(least=0, patience="2s")
        settled_at(0, 0)
        assert len(client.generate(random_prompt(8), max_tokens=5, ignore_eos=True).token_ids) == 5
        assert "requests are held" in [decision.reason for decision in client.status().autoscaling.decisions]

        profile = tmp_path / "profile.json"
        subprocess.run([*CROSSFEED, "profile", "--address", server.address, "-o", profile], check=True)

    replay = [*CROSSFEED, "simulate", "-f", file, "--trace", trace, "--profile", profile, "--json"]
    result = json.loads(subprocess.check_output(replay))
    assert (result["requests"], result["failed"]) == (len(trace.read_text().splitlines()) - 1, 0)
