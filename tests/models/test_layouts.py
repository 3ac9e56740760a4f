"""TP and PP change no output: each layout gives what one process and transformers give."""

import itertools

import pytest
import torch

from crossfeed.core.errors import SetupError
from crossfeed.core.layout import Layout, RankCoords
from crossfeed.models.checkpoint import Checkpoint
from crossfeed.models.kernels.dequantize import dequantize
from crossfeed.models.quantization.quantized import Encoding, Quantized
from crossfeed.models.split import Split
from tests.support.cases import cases_for, clear_case
from tests.support.oracle import Oracle
from tests.support.published import PUBLISHED
from tests.support.sharded import Work, answering, check_answer
from tests.support.tiny import CONFIGS, changed, write_checkpoint, write_config

ONE, TENSOR, PIPELINE = Layout(), Layout(tp_size=2), Layout(pp_size=2)


def shortened(case, tokens):
    return case._replace(answer=case.answer[:tokens], logprobs=case.logprobs[:tokens])


@pytest.mark.parametrize("family", CONFIGS)
def test_state_moves_between_any_two_layouts(ranks, tiny, oracle, family):
    """The sequence moves after every step, to other pages and another slot. Two of the steps are its prompt."""
    case = cases_for(oracle(family)).long.advanced(1)
    route = [TENSOR, PIPELINE, ONE, TENSOR, ONE, PIPELINE, TENSOR, TENSOR, PIPELINE, TENSOR]
    steps = itertools.pairwise([0, 131, *answering(case)])
    places = itertools.cycle([((2, 0, 1), 1), ((1, 2, 3), 0)])
    results, logprobs = (), []
    for layout, edges in zip(route, steps, strict=True):
        results = ranks.run(
            tiny(family), layout, [Work(case.prompt + case.answer, edges, *next(places))], results
        )
        logprobs += results[-1].logprobs
    check_answer(case, logprobs[1:])


@pytest.mark.parametrize("family", CONFIGS)
def test_two_replicas_of_two_tp_ranks(ranks, tiny, oracle, family):
    """The second replica ends first, and then only serves its experts."""
    cases = cases_for(oracle(family))
    ranks.check(tiny(family), Layout(2, tp_size=2), shortened(cases.medium, 3), shortened(cases.short, 2))


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("granite", Layout(tp_size=2, pp_size=2)),
        ("deepseek_v4", Layout(tp_size=2, pp_size=2)),
        ("deepseek_v32", Layout(2, pp_size=2)),
        ("deepseek_v3", Layout(pp_size=3)),  # the first PP rank has no experts
        ("deepseek_v3", Layout(tp_size=3)),
    ],
    ids=str,
)
def test_other_layouts(ranks, tiny, oracle, family, layout):
    ranks.check(tiny(family), layout, *[shortened(cases_for(oracle(family)).medium, 2)] * layout.dp_size)


@pytest.mark.parametrize(
    ("family", "changes", "layout"),
    [
        ("sarvam_moe", {"num_attention_heads": 8}, Layout(tp_size=4)),
        ("deepseek_v4", {"num_attention_heads": 8, "o_groups": 2}, Layout(tp_size=4)),
        ("deepseek_v4", {"num_attention_heads": 8, "o_groups": 4}, TENSOR),
        ("deepseek_v4", {"num_hash_layers": 5, "compress_ratios": [4, 128, 4, 0, 0, 0]}, PIPELINE),
    ],
    ids=["repeated-kv-heads", "half-an-output-group", "two-output-groups", "late-hash-layers-without-pages"],
)
def test_other_shapes(ranks, tmp_path, family, changes, layout):
    folder = write_checkpoint(family, tmp_path, **changes)
    ranks.check(folder, layout, clear_case(Oracle(folder), length=30, new_tokens=3))


@pytest.mark.parametrize("runs", [[(0, 96)], [(96, 300)], [(128, 256)], [(32, 64), (200, 300)]], ids=str)
def test_a_cut_through_a_block_keeps_each_values_scale(runs):
    split = Split.of(300, itertools.starmap(range, runs))
    values, scales = torch.randn(300, 300).to(torch.float8_e4m3fn), torch.rand(3, 3)
    blocks, size = split.in_blocks(128)
    cut = dequantize(
        Quantized(split.take(values), blocks.take(scales), (size, 128), Encoding.FP8), torch.float32
    )
    assert torch.equal(
        cut, split.take(dequantize(Quantized(values, scales, (128, 128), Encoding.FP8), torch.float32))
    )


@pytest.mark.parametrize(
    ("family", "changes", "layout", "message"),
    [
        ("llama", {}, Layout(tp_size=3), r"tensor_parallel: 3 does not divide .* num_attention_heads \(4\)"),
        ("granite", {}, Layout(tp_size=3), r"tensor_parallel: 3 neither .* num_key_value_heads \(2\)"),
        ("deepseek_v3", {}, Layout(tp_size=4), r"tensor_parallel: 4 .* num_attention_heads \(6\)"),
        ("deepseek_v4", {"o_groups": 3}, TENSOR, r"tensor_parallel: 2 .* o_groups \(3\)"),
        ("minimax_m3", {}, Layout(pp_size=4), r"pipeline_parallel: 4 .* num_hidden_layers \(3\)"),
        ("deepseek_v3", {}, Layout(4, 2, pp_size=3), r"ranks: 12 experts do not divide among 8 ranks"),
    ],
)
def test_a_layout_is_refused_from_the_config_alone(tmp_path, family, changes, layout, message):
    checkpoint = Checkpoint(write_config(tmp_path, changed(CONFIGS[family], changes)))
    with pytest.raises(SetupError, match=f"^{message}"):
        checkpoint.outline_stages("float32", layout)


@pytest.mark.parametrize("name", ["granite-1b", "deepseek-v2-lite", "sarvam-30b"])
def test_a_replicas_ranks_together_hold_little_more_than_the_model(tmp_path, name):
    checkpoint, layout = Checkpoint(write_config(tmp_path, PUBLISHED[name])), Layout(tp_size=2, pp_size=2)
    held = [checkpoint.outline("bfloat16", layout, layout.coords(rank)).weight_bytes for rank in range(4)]
    whole = checkpoint.outline("bfloat16", ONE, RankCoords()).weight_bytes
    assert whole < sum(held) < 1.05 * whole and max(held) < 0.28 * whole
