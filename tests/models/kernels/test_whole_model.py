"""The kernels together, on the tiny checkpoints."""

import dataclasses

import pytest
import torch

from crossfeed.core.state import StateLayout
from crossfeed.models.checkpoint import Checkpoint
from crossfeed.models.kernels.sampling import draw_tokens
from crossfeed.models.parallel import SingleRank
from crossfeed.models.state_pool import StatePool
from tests.models.kernels.twins import Twins
from tests.support.tiny import CONFIGS, VOCAB_SIZE

pytestmark = pytest.mark.gpu
PAGE_SIZE = 16


def load(folder, dtype, device):
    return Checkpoint(folder).load(dtype, torch.device(device), SingleRank())


def forward(model, device, decodes, lengths):
    """The logits for some one-token prompts and some longer ones."""
    chunks = [(0, length) for length in lengths]
    batch, pages = Twins(device, torch.float32).batch([0] * decodes, chunks, PAGE_SIZE)
    pool = StatePool(StateLayout(model.states, PAGE_SIZE), pages, torch.device(device))
    batch = dataclasses.replace(batch, state=pool.views)
    batch.token_ids.copy_(torch.arange(len(batch.token_ids)) * 37 % (VOCAB_SIZE - 4) + 4)
    return model.network.logits(model.network.hidden_states(batch))


@pytest.mark.parametrize("name", CONFIGS)
def test_float32_logprobs_match_the_cpus(tiny, name):
    on_cpu, on_gpu = (
        forward(load(tiny(name), "float32", device), device, 3, [200, 2]).log_softmax(-1).cpu()
        for device in ("cpu", "cuda")
    )
    torch.testing.assert_close(on_gpu, on_cpu, atol=1e-3, rtol=0)


def test_nothing_compiles_after_a_warm_up_at_powers_of_two(tiny, monkeypatch):
    import triton

    model = load(tiny("granite"), "bfloat16", "cuda")

    def step(decodes, lengths):
        logits = forward(model, "cuda", decodes, lengths)
        seeds = torch.arange(len(logits), device="cuda")
        draw_tokens(logits, seeds.float(), seeds, seeds.int())

    for power in range(9):
        step(2**power, [])
    for power in range(1, 13):
        step(0, [2**power])

    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
    for decodes, lengths in [
        (3, []),
        (1, [2]),
        (17, [15, 16]),
        (100, [3] * 50),
        (255, [1000, 777]),
        (0, [33]),
    ]:
        step(decodes, lengths)
    assert not compiled
