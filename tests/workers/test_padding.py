"""A graph's padding costs the experts nothing, while a warm-up's rows, which share its slot, still reach them."""

from crossfeed.models.parallel.expert_layer import ExpertLayer
from crossfeed.workers.native.runner.warm_up import warm_up
from tests.support.one_process import OneProcess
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
