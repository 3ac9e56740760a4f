"""The vLLM engine on a GPU, which needs vLLM's official build."""

import psutil
import pytest

from benchmarks.peer_memory import used_mib
from crossfeed.models.checkpoint import fetch_config, fetch_weights
from tests.support.rounding import logprob_errors
from tests.support.scripted import GRANITE
from tests.support.serving import Server, wait_for

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]

POOL_TOKENS, POOL_MIB = 2**15, 1536


def test_granite_goes_from_prefill_to_decode_and_a_killed_ranks_pool_is_freed():
    flags = ["--engine", "vllm", "--device", "cuda", "--prefill", "1x1", "--decode", "1x1"]
    settings = {"router__remote_prefill": "always", "limits__max_context": 512, "limits__max_running": 8}
    with Server(GRANITE, *flags, cache__max_tokens=POOL_TOKENS, **settings) as server:
        server.wait_until_ready(600)
        ours, theirs = logprob_errors(server, fetch_weights(fetch_config(GRANITE, None)[0]))
        assert server.total("decode", "prefill_tokens") == 0
        assert server.total("decode", "kv_transfer_bytes") > 0
        assert ours < 2 * theirs  # a wrong page would give a hundred times as much

        [prefill], [decode] = (server.ranks(role) for role in ("prefill", "decode"))
        before, process = used_mib({decode.pid}), psutil.Process(prefill.pid)
        process.kill()
        wait_for(lambda: not process.is_running(), what="the rank to exit")
        wait_for(lambda: used_mib({decode.pid}) < before + POOL_MIB // 2, what="decode to unmap the pool")
