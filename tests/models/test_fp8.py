"""Whole models that round to FP8."""

import pytest
import torch

from crossfeed.core.errors import SetupError
from crossfeed.core.fp8 import Fp8Uses
from crossfeed.core.request import Token
from crossfeed.models import platform
from crossfeed.models.checkpoint import Checkpoint
from crossfeed.models.platform import CPU, CUDA
from tests.support.one_process import OneProcess
from tests.support.tiny import CONFIGS, random_prompt

CACHE = Fp8Uses(cache=True)
PLATFORMS = [pytest.param(CPU, id="cpu"), pytest.param(CUDA, id="cuda", marks=pytest.mark.gpu)]


def typical_error(engine, judge):
    """Of a logprob. It is the median, since rounding also flips a few choices of experts and of keys."""
    prompt = random_prompt(140)
    tokens = [event for event in engine.generate((prompt, 15))[0] if isinstance(event, Token)]
    answer = [token.token_id for token in tokens]
    expected = judge.logprobs(prompt, answer)[range(len(answer)), answer]
    return (torch.tensor([token.logprobs.chosen for token in tokens]) - expected).abs().median().item()


@pytest.mark.parametrize("on", PLATFORMS)
@pytest.mark.parametrize("family", CONFIGS)
def test_an_fp8_cache_moves_an_answer_only_a_little(tiny, oracle, family, on):
    engine = OneProcess(tiny(family), platform=on, fp8=CACHE, max_step_tokens=100)
    assert (
        1e-4 < typical_error(engine, oracle(family)) < 0.8
    )  # a cache of the wrong values would give about 5


def test_a_gpu_without_fp8_is_refused_by_name(tiny, monkeypatch):
    monkeypatch.setattr(platform, "_architecture", lambda device: "sm80")
    with pytest.raises(SetupError, match=r"cache\.dtype: fp8 needs a GPU of compute capability 8\.9"):
        Checkpoint(tiny("granite"), CACHE).whole_states("bfloat16")
