"""Granite's published weights on a GPU, in bfloat16."""

import pytest

from tests.support.rounding import logprob_errors
from tests.support.serving import serving
from tests.system.test_real_models import GRANITE, download

pytestmark = pytest.mark.gpu


def test_granite_through_nixl_is_as_close_to_float32_as_transformers():
    flags = ["--device", "cuda", "--prefill", "1x1", "--decode", "1x1"]
    settings = {"router__remote_prefill": "always", "limits__max_context": 512, "cache__max_tokens": 8192}
    with serving(GRANITE, *flags, **settings) as server:
        ours, theirs = logprob_errors(server, download(GRANITE))
        assert server.total("decode", "prefill_tokens") == 0
        assert server.total("decode", "kv_transfer_bytes") > 0
    assert ours <= theirs
