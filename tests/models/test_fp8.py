"""Whole models with an FP8 KV cache or FP8 GEMMs."""

import pytest
import torch

from crossfeed.core.errors import SetupError
from crossfeed.core.model_options import Fp8Options
from crossfeed.core.protocol.request import EngineRequest, PromptLogprobs, TokenOutput
from crossfeed.core.protocol.sampling import SamplingParams
from crossfeed.models import platform
from crossfeed.models.checkpoint import Checkpoint
from crossfeed.models.platform import CPU, CUDA
from tests.models.kernels.test_whole_model import write_model
from tests.support.library_fp8 import quantize_with_transformers
from tests.support.one_process import OneProcess
from tests.support.tiny import CONFIGS, random_prompt, write_checkpoint

CACHE = Fp8Options(cache=True)
PLATFORMS = [pytest.param(CPU, id="cpu"), pytest.param(CUDA, id="cuda", marks=pytest.mark.gpu)]


def typical_error(engine, judge):
    """The median error of a logprob, since quantization also flips a few choices of experts and of keys."""
    prompt = random_prompt(140)
    tokens = [event for event in engine.generate((prompt, 15))[0] if isinstance(event, TokenOutput)]
    output = [token.token_id for token in tokens]
    expected = judge.logprobs(prompt, output)[range(len(output)), output]
    return (torch.tensor([token.logprobs.chosen for token in tokens]) - expected).abs().median().item()


@pytest.mark.parametrize("on", PLATFORMS)
@pytest.mark.parametrize("family", CONFIGS)
def test_an_fp8_cache_moves_the_logprobs_only_a_little(tiny, oracle, family, on):
    engine = OneProcess(tiny(family), platform=on, fp8=CACHE, max_step_tokens=100)
    assert (
        1e-4 < typical_error(engine, oracle(family)) < 0.8
    )  # a cache of the wrong values would give about 5


@pytest.mark.parametrize("on", PLATFORMS)
@pytest.mark.parametrize(
    "name", ["v3-fp8", "v32-fp8-e8m0", "v4-mxfp4", "m3-mxfp8", "sarvam-mla-fp8", "sarvam-moe-fp8"]
)
def test_fp8_gemms_change_steps_of_every_size_and_only_a_little(tmp_path, name, on):
    folder = write_model(name, tmp_path)
    exact, w8a8 = (
        OneProcess(folder, platform=on, fp8=Fp8Options(products=each), prefix_caching=False)
        for each in (False, True)
    )

    def typical_change(length):
        logprobs = [prompt_logprobs(engine, random_prompt(length, seed=length)) for engine in (exact, w8a8)]
        return (logprobs[0] - logprobs[1]).abs().median()

    assert 1e-2 < typical_change(20) < 0.8
    assert 1e-2 < typical_change(129) < 0.8


def prompt_logprobs(engine, prompt):
    engine.scheduler.add(EngineRequest(-1, prompt, len(prompt), SamplingParams(1, prompt_logprobs=0)))
    engine.generate()
    scored = [event for event in engine.scheduler.events if isinstance(event, PromptLogprobs)][-1]
    return torch.tensor([entry.chosen for entry in scored.logprobs])


def test_a_gpu_without_fp8_is_refused_by_name(tiny, monkeypatch):
    monkeypatch.setattr(platform, "architecture_of", lambda device: "sm80")
    with pytest.raises(SetupError, match=r"cache\.dtype: fp8 needs a GPU of compute capability 8\.9"):
        Checkpoint(tiny("granite"), CACHE).outline_replica("bfloat16")


def test_stacked_experts_that_transformers_quantized(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
    (plain := tmp_path / "plain").mkdir(), (fp8 := tmp_path / "fp8").mkdir()
    quantize_with_transformers(write_checkpoint("granite", plain, num_hidden_layers=1, **sizes), fp8)
    engines = OneProcess(plain), OneProcess(fp8), OneProcess(fp8, fp8=Fp8Options(products=True))
    unquantized, exact, w8a8 = (prompt_logprobs(engine, random_prompt(60)) for engine in engines)

    assert engines[1].model.weight_bytes < engines[0].model.weight_bytes / 2
    assert 1e-3 < (exact - unquantized).abs().median() < 0.5
    assert 1e-3 < (w8a8 - exact).abs().median() < 0.5
