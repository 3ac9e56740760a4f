"""Two-batch overlap, redundant experts, EPLB and the all-to-all backend change no output."""

import re
from itertools import pairwise
from unittest.mock import patch

import numpy as np
import pytest
import torch

from crossfeed.core.eplb import RecentLoad
from crossfeed.core.layout import Layout
from crossfeed.core.model_options import ExpertOptions
from crossfeed.models.layers.mlp import GatedMLP
from crossfeed.models.parallel import TorchAllToAll
from tests.models.experts.machines import LIBRARIES
from tests.models.experts.serving import Script, serve
from tests.support.cases import cases_for
from tests.support.library_compressed import quantize_with_compressed_tensors, scheme
from tests.support.quantised import FORMATS, write_quantised
from tests.support.tiny import CONFIGS, random_prompt, read_checkpoint, write_checkpoint, write_tensors

FOUR = Layout(dp_size=4)
PLAIN = ExpertOptions()
WITH_EPLB = ExpertOptions(redundant=4, rebalance_every=1)
EVERYTHING = WITH_EPLB._replace(two_batch_overlap=True)
OUTPUT_LEN = 4  # tokens

# Of prompts and of single tokens, with a replica that has one token and one that has none.
SCRIPTS = [
    [Script(random_prompt(24, 1), [0, 21, 22, 23, 24]), Script(random_prompt(16, 2), [0, 1, 2, 15, 16])],
    [Script(random_prompt(3, 3), [0, 1, 2, 3])],
    [],
    [Script(random_prompt(12, 4), [0, 5, 12])],
]


def script_of(case, first_chunk):
    edges = range(len(case.prompt), len(case.prompt) + OUTPUT_LEN)
    return Script(case.prompt + case.answer, [0, first_chunk, *edges])


def check_cases(served, cases):
    for case, logprobs in zip(cases, served.logprobs, strict=True):
        best = torch.tensor(logprobs[1:]).max(-1)
        shortened = case._replace(answer=case.answer[:OUTPUT_LEN], logprobs=case.logprobs[:OUTPUT_LEN])
        shortened.check(best.indices.tolist(), best.values.tolist())


def logprobs_of(ranks):
    return torch.tensor([step for served in ranks for script in served.logprobs for step in script])


def in_one_process(folder, dtype="float32"):
    return serve(folder, PLAIN, Layout(), [[script for each in SCRIPTS for script in each]], dtype)


def assert_experts_moved(served):
    assert any(before != after for before, after in pairwise(served.placements))


@pytest.mark.parametrize("family", sorted(CONFIGS.keys() - {"llama"}))
def test_two_batch_overlap_and_eplb_at_every_step(peers, tiny, oracle, family):
    """The cut falls inside a chunk, and between single tokens. One replica has one token, and one none."""
    cases = cases_for(oracle(family))
    own_cases = [[cases.short, cases.medium], [cases.short], [], [cases.brief_fork]]
    scripts = [[script_of(case, len(case.prompt) // 3 | 1) for case in each] for each in own_cases]
    ranks = peers.run(serve, tiny(family), EVERYTHING, FOUR, scripts)
    for served, each in zip(ranks, own_cases, strict=True):
        check_cases(served, each)
    assert_experts_moved(ranks[0])


@pytest.mark.parametrize("layout", [Layout(2, tp_size=2), Layout(2, pp_size=2)], ids=["tp", "pp"])
def test_the_same_in_replicas_of_several_ranks(peers, tiny, oracle, layout):
    cases = cases_for(oracle("deepseek_v4"))
    scripts = [[script_of(cases.medium, 41)], [script_of(cases.short, 1)]]
    ranks = peers.run(serve, tiny("deepseek_v4"), EVERYTHING, layout, scripts)
    check_cases(ranks[1], [cases.medium])
    check_cases(ranks[3], [cases.short])
    report = RecentLoad().add(served.expert_load for served in ranks)
    tokens, config = sum(each[0].edges[-1] for each in scripts), CONFIGS["deepseek_v4"]
    assert (
        np.sum(report.tokens, 1).tolist()
        == [tokens * config["num_experts_per_tok"]] * config["num_hidden_layers"]
    )


@pytest.mark.parametrize("name", ["v3-fp8", "v4-mxfp4", "m3-mxfp8", "NVFP4", "W4A16_ASYM", "sixteen-bit"])
def test_experts_move_in_every_stored_form(peers, tiny, tmp_path, name):
    if name in FORMATS:
        folder = write_quantised(FORMATS[name], tiny(FORMATS[name].family), tmp_path).quantised
    elif name != "sixteen-bit":
        folder = quantize_with_compressed_tensors(
            tiny("granite"), tmp_path, scheme(name, group_size=16)
        ).quantised
    else:
        config, tensors = read_checkpoint(tiny("granite"))
        folder = write_tensors(tmp_path, config, {key: tensor.bfloat16() for key, tensor in tensors.items()})
    ranks = peers.run(serve, folder, WITH_EPLB, FOUR, SCRIPTS)
    torch.testing.assert_close(logprobs_of(ranks), logprobs_of([in_one_process(folder)]), atol=2e-4, rtol=0)
    assert_experts_moved(ranks[0])


def test_the_ranks_count_what_one_process_does(peers, tiny):
    ranks = peers.run(serve, tiny("granite"), ExpertOptions(redundant=8), FOUR, SCRIPTS)
    alone = RecentLoad().add([in_one_process(tiny("granite")).expert_load])
    together = RecentLoad().add(served.expert_load for served in ranks)
    assert together.tokens == alone.tokens
    assert np.sum(alone.tokens, 1).tolist() == [55 * 3] * len(alone.tokens)
    assert alone.imbalance == 1 < together.imbalance


def test_eplb_waits_for_its_step_and_takes_a_few_layers_at_a_time(peers, tmp_path):
    folder = write_checkpoint("granite", tmp_path, num_hidden_layers=4)
    placements = peers.run(serve, folder, WITH_EPLB._replace(rebalance_every=3), FOUR, SCRIPTS)[0].placements
    moved = [[n for n in range(4) if before[n] != after[n]] for before, after in pairwise(placements)]
    assert moved == [[], [0, 1], [2, 3]]


def test_one_microbatch_computes_during_the_others_all_to_all(peers, tiny):
    """Experts run between `arrived` and `combine`, and attention between `returned` and `dispatch`."""
    for served in peers.run(serve, tiny("granite"), ExpertOptions(two_batch_overlap=True), FOUR, SCRIPTS):
        assert served.calls[:10] == [
            *("dispatch", "dispatch"),
            *("arrived", "combine", "arrived", "combine"),
            *("returned", "dispatch", "returned", "dispatch"),
        ]


def order_of_work(folder):
    order, dispatch, mlp = [], TorchAllToAll.dispatch, GatedMLP.__call__

    def noted_dispatch(*arguments):
        order.append("dispatch")
        wait = dispatch(*arguments)
        return lambda: order.append("wait") or wait()

    with (
        patch.object(TorchAllToAll, "dispatch", noted_dispatch),
        patch.object(GatedMLP, "__call__", lambda *arguments: order.append("mlp") or mlp(*arguments)),
    ):
        serve(folder, PLAIN, FOUR, SCRIPTS)
    return order


def test_the_shared_expert_runs_during_dispatch(peers, tiny):
    assert peers.run(order_of_work, tiny("deepseek_v3"))[0][:4] == ["mlp", "dispatch", "mlp", "wait"]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Wide enough for every library. Each token takes nearly every expert, so quantization changes few choices."""
    changes = {
        "hidden_size": 2048,
        "num_attention_heads": 16,
        "num_key_value_heads": 1,
        "intermediate_size": 32,
    }
    changes |= {"num_hidden_layers": 2, "num_local_experts": 8, "num_experts_per_tok": 7}
    folder = write_checkpoint("granite", tmp_path_factory.mktemp("wide"), **changes)
    return folder, logprobs_of([in_one_process(folder, "bfloat16")])


@pytest.mark.parametrize("name", ["torch", "deepep-1-two-nodes", "deepep-2-one-node", "mori-two-nodes"])
def test_a_whole_model_through_each_backend_with_fp8(peers, wide, name):
    (folder, expected), (machines, described, _) = wide, LIBRARIES.get(name, (None, "torch", None))
    ranks = peers.run(
        serve, folder, EVERYTHING._replace(fp8_dispatch=True), FOUR, SCRIPTS, "bfloat16", machines
    )
    assert ranks[0].description.startswith(described)
    assert (logprobs_of(ranks) - expected).abs().mean() < 0.05 * expected.std()


@pytest.mark.parametrize(
    ("name", "wanted", "described"),
    [
        ("deepep-1-two-nodes", "auto", "deepep 1, low-latency"),
        ("deepep-1-nvlink", "deepep", "deepep 1, high-throughput .* a row for each expert"),
        ("deepep-2.5-two-nodes", "deepep", "deepep 2 .* a row for each expert"),
        ("deepep-2.5-two-nodes", "auto", "torch .* a row for each expert"),
    ],
)
def test_a_deterministic_model_has_one_ranks_bits_through_each_backend(peers, wide, name, wanted, described):
    """With EPLB and overlap. The first steps are too large for DeepEP's low-latency kernels, and the last is not."""
    scripts = [[script for each in SCRIPTS for script in each]]
    expected = logprobs_of([serve(wide[0], PLAIN, Layout(), scripts, "bfloat16", None, True)])
    options, machines = EVERYTHING._replace(all_to_all=wanted), LIBRARIES[name][0]
    ranks = peers.run(serve, wide[0], options, FOUR, SCRIPTS, "bfloat16", machines, True)
    assert re.match(described, ranks[0].description)
    assert torch.equal(logprobs_of(ranks), expected)
