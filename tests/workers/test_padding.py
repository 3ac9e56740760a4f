"""A graph's padding changes no output and costs the experts nothing."""

import pytest

from crossfeed.models.parallel.expert_layer import ExpertLayer
from crossfeed.workers.native.runner.warm_up import warm_up
from tests.support.cases import cases_for
from tests.support.drafts import DraftWatch, eager, with_prediction_layer
from tests.support.one_process import OneProcess, pad_before_chunks
from tests.support.reference.drafters import PREDICTIONS
from tests.support.tiny import random_prompt


def test_padding_goes_to_no_expert_but_a_warm_up_is_routed(tiny, monkeypatch):
    engine = OneProcess(tiny("granite"), cache_tokens=64, max_step_tokens=8, buckets=(4, 64))
    sent, send = set(), ExpertLayer.send

    def spy(layer, tokens, tokens_per_rank):
        sent.add((int((tokens.expert_ids >= 0).any(1).sum()), len(tokens.expert_ids)))
        return send(layer, tokens, tokens_per_rank)

    monkeypatch.setattr(ExpertLayer, "send", spy)
    warm_up(engine._runner, ranks=1)
    assert sent and all(routed == rows for routed, rows in sent)
    sent.clear()
    engine.generate((random_prompt(11), 2))
    assert sent == {(8, 64), (3, 4), (1, 4)}


@pytest.mark.parametrize(
    ("family", "drafts"), [("granite", False), ("minimax_m3", False), ("deepseek_v3", True)]
)
def test_chunks_may_follow_padded_decode_rows(tiny, oracle, tmp_path, monkeypatch, family, drafts):
    pad_before_chunks(patch=monkeypatch.setattr)
    cases, folder, options = cases_for(oracle(family)), tiny(family), {}
    served = [cases.short, cases.medium]
    if drafts:
        folder, options = with_prediction_layer(folder, tmp_path / "mtp"), {"speculation": eager("mtp", 1)}
        watch = DraftWatch(served, monkeypatch)
    engine = OneProcess(
        folder, page_size=128, max_step_tokens=40, overlap=True, buckets=(4, 8, 64), **options
    )
    engine.check(*served)
    assert engine.mixed_steps and None not in engine.buckets_used
    if drafts:
        watch.check(PREDICTIONS[family](folder))
