"""On a GPU, a step with drafts neither waits nor compiles, and its graphs give the outputs of plain steps."""

from collections import defaultdict

import pytest
import torch

from crossfeed.core.kv_cache.state_layout import StateLayout
from crossfeed.core.protocol.request import EngineRequest, TokenOutput
from crossfeed.core.protocol.sampling import SamplingParams
from crossfeed.core.scheduler.limits import SchedulerLimits
from crossfeed.core.scheduler.scheduler import Scheduler
from crossfeed.core.scheduler.speculation import NO_SPECULATION
from crossfeed.core.scheduler.step_shape import graph_buckets, shape_step
from crossfeed.models.checkpoint import Checkpoint
from crossfeed.models.parallel import SingleRank
from crossfeed.models.platform import CUDA
from crossfeed.models.state_pool import StatePool
from crossfeed.workers.native.runner import draft_proposer
from crossfeed.workers.native.runner.driver_runner import DriverRunner
from crossfeed.workers.native.runner.warm_up import warm_up
from tests.support.drafts import check_acceptance, eager, rig_drafts, speculating
from tests.support.tiny import random_prompt

pytestmark = pytest.mark.gpu

PAGE_SIZE, PAGES, CONTEXT = 128, 16, 256
OPTIONS = [{"temperature": 0}, {"top_p": 0.9, "logprobs": 2}, {"frequency_penalty": 1, "logit_bias": {5: 4}}]
PROMPTS = [random_prompt(length) for length in (120, 3, 40, 125, 9, 70)]


class Engine:
    def __init__(self, folder, speculation=NO_SPECULATION, draft=None):
        model = Checkpoint(folder, speculation=speculation, draft=draft).load(
            "float32", CUDA.device, SingleRank()
        )
        layout = StateLayout(model.states, PAGE_SIZE)
        interval = PAGE_SIZE if layout.ring_bytes else None
        self.limits = SchedulerLimits(PAGE_SIZE, CONTEXT, 4, 100, True, interval, speculation=speculation)
        self.runner = DriverRunner(
            model, StatePool(layout, PAGES, CUDA.device, self.limits.rings), self.limits, CUDA
        )
        self.buckets = graph_buckets(self.limits.max_decode_tokens, 64)
        warm_up(self.runner, ranks=1)
        self.runner.capture_graphs(self.buckets, ranks=1)

    def serve(self):
        """Each step is launched before the one ahead of it has ended. Returns the texts by seed, and the load."""
        scheduler, in_flight = Scheduler(self.limits, PAGES), None
        for seed, prompt in enumerate(PROMPTS):
            scheduler.add(
                EngineRequest(seed, prompt, len(prompt), SamplingParams(14 + seed, seed, **OPTIONS[seed % 3]))
            )
        while (batch := scheduler.plan()).tokens or in_flight:
            shape = shape_step([batch.dp_metadata], self.buckets)
            torch.cuda.set_sync_debug_mode("error")
            try:
                ending, in_flight = in_flight, shape and (batch, self.runner.launch(batch, shape))
            finally:
                torch.cuda.set_sync_debug_mode("default")
            if ending:
                scheduler.commit(ending[0], *ending[1].wait())
        outputs = defaultdict(list)
        for event in scheduler.events:
            if isinstance(event, TokenOutput):
                outputs[event.request_id].append(event.token_id)
        return {seed: prompt + outputs[seed] for seed, prompt in enumerate(PROMPTS)}, scheduler.load()


@pytest.mark.parametrize(
    ("family", "method"),
    [
        ("granite", "ngram"),
        ("deepseek_v4", "ngram"),
        ("granite", "eagle3"),
        ("deepseek_v3", "mtp"),
        ("deepseek_v32", "mtp"),
        ("deepseek_v4", "mtp"),
        ("minimax_m3", "mtp"),
        ("deepseek_v4", "dspark"),
        ("granite", "dflash"),
    ],
)
def test_steps_with_drafts_neither_wait_nor_compile_nor_change_an_output(
    tiny, tmp_path, monkeypatch, family, method
):
    import triton

    texts, _ = Engine(tiny(family)).serve()
    folder, draft_folder = speculating(tiny(family), method, tmp_path)
    engine, sample_tokens = Engine(folder, eager(method), draft_folder), draft_proposer.sample_tokens
    draft = rig_drafts(texts, "mixed", monkeypatch.setattr)
    table = torch.tensor(
        [[draft(seed, at) for at in range(CONTEXT)] for seed in texts], device=CUDA.device
    ).int()

    def draw_from_the_table(logits, temperatures, seeds, positions):
        sample_tokens(logits, temperatures, seeds, positions)
        return table[seeds, positions][None]

    compiled = []
    monkeypatch.setattr(draft_proposer, "sample_tokens", draw_from_the_table)
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda **call: compiled.append(call["repr"])
    )
    speculated, load = engine.serve()

    assert speculated == texts
    assert compiled == []
    check_acceptance("mixed", load.draft_tokens, load.accepted_draft_tokens)
