import pytest

from crossfeed.cluster.deployment import parse_deployment
from crossfeed.core.errors import SetupError
from crossfeed.core.model_options import ExpertOptions


def parse(text):
    return parse_deployment(f"model: any\n{text}", "file")


def test_eplb_applies_only_to_the_role_with_expert_parallelism():
    deployment = parse("decode: {ranks: 2, all_to_all: DeepEP, fp8_dispatch: true}\nexperts: {redundant: 2}")
    assert deployment.decode.expert_options(deployment.experts) == ExpertOptions("deepep", True, redundant=2)
    assert deployment.prefill.expert_options(deployment.experts) == ExpertOptions()


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("experts: {rebalance_every: 10}", "experts.rebalance_every"),
        ("prefill: {groups: 0, ranks: 2}\nexperts: {redundant: 2}", "experts.redundant"),
        ("decode: {all_to_all: mori}", "decode.all_to_all"),
        ("prefill: {ranks: 2, pipeline_parallel: 2, two_batch_overlap: true}", "prefill.two_batch_overlap"),
    ],
)
def test_a_key_that_would_have_no_effect_is_refused(text, key):
    with pytest.raises(SetupError, match=f"{key}: needs expert parallelism"):
        parse(text)
