"""CP ranks give one process's outputs, and split the attention evenly."""

import itertools
from unittest.mock import patch

import pytest
import torch

from crossfeed.core.errors import SetupError
from crossfeed.core.layout import Layout
from crossfeed.models.checkpoint import Checkpoint
from crossfeed.models.kernels import mla_decode, mla_prefill
from tests.models.experts.serving import Script, serve
from tests.models.experts.test_eplb_and_two_batch_overlap import (
    EVERYTHING,
    PLAIN,
    check_cases,
    logprobs_of,
    script_of,
)
from tests.support.cases import cases_for, clear_case
from tests.support.sharded import Work, answering, check_answer
from tests.support.tiny import CONFIGS, random_prompt, write_config

MLA_FAMILIES = ["deepseek_v2", "deepseek_v2_lite", "deepseek_v3", "deepseek_v32", "sarvam_mla"]
TWO, FOUR = Layout(cp_size=2), Layout(cp_size=4)


@pytest.mark.parametrize("layout", [TWO, FOUR], ids=["two", "four"])
@pytest.mark.parametrize("family", MLA_FAMILIES)
def test_several_requests_in_a_step_get_one_processs_outputs(peers, tiny, oracle, family, layout):
    """Steps mix chunks and single tokens, and some have fewer tokens than there are CP ranks."""
    cases = cases_for(oracle(family))
    served = [cases.long, cases.medium, cases.short]
    scripts = [list(map(script_of, served, (131, 119, 1)))]
    scripts[0][2].edges.append(scripts[0][2].edges[-1] + 1)  # its last step is alone
    alone = serve(tiny(family), PLAIN, Layout(), scripts)
    for rank in peers.run(serve, tiny(family), PLAIN, layout, scripts)[: layout.ranks]:
        torch.testing.assert_close(logprobs_of([rank]), logprobs_of([alone]), atol=2e-4, rtol=0)
        check_cases(rank._replace(logprobs=rank.logprobs[:2]), served[:2])


def test_each_microbatch_and_cp_rank_keeps_its_own_shared_top_k(peers, tiny, oracle):
    case = clear_case(oracle("glm_moe_dsa"), 80, 4)
    scripts = [[script_of(case, 71)], [Script(case.prompt, [0, 2])]]
    check_cases(peers.run(serve, tiny("glm_moe_dsa"), EVERYTHING, Layout(2, cp_size=2), scripts)[0], [case])


def test_two_replicas_with_two_batch_overlap_and_eplb_at_every_step(peers, tiny, oracle):
    """The second replica ends first, and then only serves its experts."""
    cases = cases_for(oracle("deepseek_v32"))
    scripts = [[script_of(cases.medium, 61)], [Script(cases.short.prompt, [0, 2])]]
    ranks = peers.run(serve, tiny("deepseek_v32"), EVERYTHING, Layout(2, cp_size=2), scripts)
    check_cases(ranks[0], [cases.medium])


@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v32"])
def test_state_moves_between_cp_ranks_and_any_layout(ranks, tiny, oracle, family):
    """Each reader takes all of the state from one CP rank, and not all take it from the same."""
    case = cases_for(oracle(family)).long.advanced(5)
    route = [
        FOUR,
        Layout(tp_size=2, cp_size=2),
        Layout(pp_size=2, cp_size=2),
        Layout(tp_size=3),
        Layout(cp_size=3),
    ]
    route += [Layout(tp_size=2, pp_size=2), TWO, Layout()]
    steps = itertools.pairwise([0, 70, 131, 200, *answering(case)])
    places = itertools.cycle([((2, 0, 1), 1), ((1, 2, 3), 1)])
    results, logprobs = (), []
    for layout, edges in zip(route, steps, strict=True):
        results = ranks.run(
            tiny(family), layout, [Work(case.prompt + case.answer, edges, *next(places))], results
        )
        logprobs += results[-1].logprobs
    check_answer(case, logprobs[3:])


def attention_work(folder, layout, scripts):
    """The pairs of a query and a key that this rank's attention and its indexer are asked to score."""
    pairs, attend, visible = {"attention": 0, "indexer": 0}, mla_prefill.attend, mla_decode._visible

    def counted_attend(scores, seen, values):
        pairs["attention"] += seen.expand_as(scores).sum().item()
        return attend(scores, seen, values)

    def counted_visible(*arguments):
        pairs["indexer"] += (seen := visible(*arguments)).sum().item()
        return seen

    with (
        patch.object(mla_prefill, "attend", counted_attend),
        patch.object(mla_decode, "attend", counted_attend),
        patch.object(mla_decode, "_visible", counted_visible),
    ):
        serve(folder, PLAIN, layout, scripts)
    return pairs


@pytest.mark.parametrize("layout", [TWO, FOUR], ids=["two", "four"])
@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v32"])
@pytest.mark.parametrize("edges", [[[0, 250]], [[0, 101, 203], [0, 9, 90]]], ids=["whole", "chunked"])
def test_each_rank_does_an_equal_part_of_the_attention(peers, tiny, family, layout, edges):
    scripts = [[Script(random_prompt(250), each) for each in edges]]
    alone = attention_work(tiny(family), Layout(), scripts)
    assert alone["attention"] and bool(alone["indexer"]) == (family == "deepseek_v32")
    even = {kind: pairs / layout.cp_size for kind, pairs in alone.items()}
    for pairs in peers.run(attention_work, tiny(family), layout, scripts)[: layout.ranks]:
        assert pairs == pytest.approx(even, rel=0.02)


@pytest.mark.parametrize("family", sorted(CONFIGS.keys() - MLA_FAMILIES))
def test_other_families_are_refused_from_the_config_alone(tmp_path, family):
    with pytest.raises(SetupError, match=r"^context_parallel: needs a model with MLA \(deepseek_v2,"):
        Checkpoint(write_config(tmp_path, CONFIGS[family])).outline_stages("float32", TWO)
