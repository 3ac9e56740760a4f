"""`check` counts what DeepEP and MoRI keep on a GPU."""

import json

import pytest

from tests.support.published import PUBLISHED
from tests.support.tiny import write_config

GIB = 2**30
ROW = 2 * 7168  # bytes of one of DeepSeek V3's tokens


@pytest.fixture
def rank(cli, tmp_path):
    folder = write_config(tmp_path, PUBLISHED["deepseek-v3"] | {"num_hidden_layers": 4})

    def rank(gpu, ranks, *assignments):
        settings = [f"--set={assignment}" for assignment in assignments]
        _, out, _ = cli(
            "check", folder, "--json", f"--gpu={gpu}", "--prefill=0", f"--decode=1x{ranks}", *settings
        )
        return json.loads(out)["roles"][0]["each_rank"]

    return rank


@pytest.mark.parametrize(
    ("gpu", "ranks", "expected"),
    [
        # DeepEP 1: four messages for each expert and running request, and 80 queues of 256 tokens.
        ("h200", 8, 4 * 256 * 256 * (ROW + 224) + 80 * 256 * (ROW + 2056)),
        # DeepEP 2 on four nodes, whose combine has the larger layout.
        ("b200", 32, (8 * 4 * 8192 + 4 * 8192 + 4 * (8192 + 1280)) * (ROW + 64)),
        ("mi300x", 8, 3 * GIB),
        ("l40s", 32, 0),
    ],
)
def test_the_buffers_come_out_of_the_kv_cache(rank, gpu, ranks, expected):
    with_library, without = rank(gpu, ranks), rank(gpu, ranks, "decode.all_to_all=torch")
    assert without["all_to_all_bytes"] == 0
    assert expected <= with_library["all_to_all_bytes"] <= 1.03 * expected
    lost = without["kv_bytes"] - with_library["kv_bytes"]
    assert lost == pytest.approx(with_library["all_to_all_bytes"], abs=2**20)
