"""Both files came from one `crossfeed serve --record-trace` of a tiny Granite on a CPU, and `crossfeed profile`."""

import json

from crossfeed.cluster.simulator.hardware import read_profile
from crossfeed.cluster.traces.files import read_trace
from tests.compatibility.frozen import V1, read_json, restricted_to, values_of

TRACE, PROFILE = V1 / "trace.jsonl", V1 / "profile.json"


def test_every_row_of_the_trace_is_read():
    rows = sorted(map(json.loads, TRACE.read_text().splitlines()[1:]), key=lambda row: row["time"])
    trace = read_trace(TRACE)
    assert (len(trace.requests), trace.block_tokens, trace.started) == (20, 64, rows[0]["time"])
    lengths = [(request.prompt_tokens, request.output_tokens) for request in trace.requests]
    assert lengths[:4] == [(150, 20), (198, 8), (10, 1), (64, 30)]
    assert lengths == [(row["prompt_tokens"], row["output_tokens"]) for row in rows]
    for request, row in zip(trace.requests, rows, strict=True):
        assert request.time == round(row["time"] - rows[0]["time"], 6)
        assert list(request.blocks) == row["hash_ids"]


def test_every_value_of_the_profile_is_read():
    expected = read_json("profile.json")
    assert restricted_to(expected, values_of(read_profile(PROFILE))) == expected


def test_simulate_replays_the_trace_with_the_profile(cli):
    code, out, err = cli("simulate", "tiny-granite", "--trace", TRACE, "--profile", PROFILE, "--json")
    assert code == 0, err
    result = json.loads(out)
    assert (result["requests"], result["failed"]) == (20, 0)
    assert result["start_seconds"] == read_json("profile.json")["start_seconds"]
    assert result["cache_hit_rate"] > 0  # the first two prompts share 128 tokens
