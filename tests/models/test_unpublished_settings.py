"""Settings that no published config uses and transformers ignores, against the naive references."""

import re
from typing import NamedTuple

import pytest
import torch

from crossfeed.core.layout import Layout
from tests.support.cases import cases_for, clear_case
from tests.support.one_process import OneProcess
from tests.support.oracle import TOLERANCE
from tests.support.reference import Reference
from tests.support.tiny import changed, draw, read_checkpoint, write_tensors


class Variant(NamedTuple):
    family: str
    changes: dict
    tensors: dict = {}  # noqa: RUF012 (never changed) the shape of each that is new or differs; None removes


def in_layers(prefix, layers, shapes):
    return {f"{prefix}.{layer}.{name}": shape for layer in layers for name, shape in shapes.items()}


def m3_attention(layers, **shapes):
    named = {f"self_attn.{name}.weight": shape for name, shape in shapes.items()}
    return in_layers("language_model.model.layers", layers, named)


def v4_shared_experts(width):
    shapes = {"w1": (width, 160), "w2": (160, width), "w3": (width, 160)}
    named = {f"ffn.shared_experts.{name}.weight": shape if width else None for name, shape in shapes.items()}
    return in_layers("layers", range(5), named)


GROWING_QUERIES = {"llama_4_scaling": {"original_max_position_embeddings": 29, "beta": 0.3}}
DENSE_MLP = {"gate_proj.weight": (176, 144), "up_proj.weight": (176, 144), "down_proj.weight": (144, 176)}
INDEX_VALUES = {"index_v_proj": (32, 160), "index_o_proj": (160, 64)}
NO_INDEX = {"index_.*": None}
M3_DENSE = {"sparse_attention_freq": [0, 0, 0]}

VARIANTS = {
    "v2-lite-llama_4_scaling": Variant("deepseek_v2_lite", GROWING_QUERIES),
    "v3-llama_4_scaling": Variant("deepseek_v3", GROWING_QUERIES),
    "v32-llama_4_scaling": Variant("deepseek_v32", GROWING_QUERIES),
    "v2-norm_topk_prob": Variant("deepseek_v2", {"norm_topk_prob": True}),
    "v3-softmax-scores": Variant("deepseek_v3", {"scoring_func": "softmax"}),
    "v3-moe_layer_freq": Variant(
        "deepseek_v3",
        {"moe_layer_freq": 2},
        {"model.layers.1.mlp.*": None}
        | {f"model.layers.1.mlp.{name}": DENSE_MLP[name] for name in DENSE_MLP},
    ),
    "v3-rope_interleave": Variant("deepseek_v3", {"rope_interleave": False}),
    "v32-rope_interleave": Variant("deepseek_v32", {"rope_interleave": False}),
    "v32-indexer_rope_interleave": Variant("deepseek_v32", {"indexer_rope_interleave": True}),
    "v4-norm_topk_prob": Variant("deepseek_v4", {"norm_topk_prob": False}),
    "v4-two-shared-experts": Variant("deepseek_v4", {"n_shared_experts": 2}, v4_shared_experts(192)),
    "v4-no-shared-expert": Variant("deepseek_v4", {"n_shared_experts": 0}, v4_shared_experts(0)),
    "m3-index-values-in-one-layer": Variant(
        "minimax_m3", {"sparse_disable_index_value": [0, 1, 0]}, m3_attention([2], **INDEX_VALUES)
    ),
    "m3-index-values-by-default": Variant(
        "minimax_m3", {"sparse_disable_index_value": ...}, m3_attention([1, 2], **INDEX_VALUES)
    ),
    "m3-index-values-and-one-kv-head": Variant(
        "minimax_m3",
        {"sparse_disable_index_value": ..., "num_key_value_heads": 1},
        m3_attention([1, 2], **INDEX_VALUES) | m3_attention(range(3), k_proj=(32, 160), v_proj=(32, 160)),
    ),
    "m3-initial-block": Variant("minimax_m3", {"sparse_init_block": 1}),
    "m3-initial-and-local-blocks": Variant(
        "minimax_m3", {"sparse_init_block": 2, "sparse_local_block": 2, "sparse_topk_blocks": 5}
    ),
    "m3-lse": Variant("minimax_m3", {"sparse_score_type": "lse"}),
    "m3-more-index-heads": Variant(
        "minimax_m3", {"sparse_num_index_heads": 6}, m3_attention([1, 2], index_q_proj=(192, 160))
    ),
    "m3-per_layer-norm": Variant(
        "minimax_m3",
        M3_DENSE | {"qk_norm_type": "per_layer"},
        m3_attention(range(3), q_norm=(192,), k_norm=(64,), **NO_INDEX),
    ),
    "m3-multi_head-norm": Variant(
        "minimax_m3",
        M3_DENSE | {"qk_norm_type": "multi_head"},
        m3_attention(range(3), q_norm=(6, 32), k_norm=(2, 32), **NO_INDEX),
    ),
    "m3-silu": Variant("minimax_m3", {"hidden_act": "silu"}),
    "m3-plain-norms": Variant("minimax_m3", {"use_gemma_norm": False}),
    "m3-no-routing-bias": Variant("minimax_m3", {"use_routing_bias": False}, {".*correction_bias": None}),
}
# These have tensors that are split in a way of their own.
ALSO_UNDER_TP = re.compile("m3-(index-values-(by|and)|more-index|per_layer|multi_head)")


def write_variant(variant, source, folder):
    config, tensors = read_checkpoint(source)
    config, generator = changed(config, variant.changes), torch.Generator().manual_seed(0)
    for name, shape in variant.tensors.items():
        if shape is None:
            tensors = {key: tensors[key] for key in tensors if not re.fullmatch(name, key)}
        else:
            tensors[name] = draw(name, shape, config, generator)
    return write_tensors(folder, config, tensors)


@pytest.mark.parametrize("family", sorted({variant.family for variant in VARIANTS.values()}))
def test_the_reference_equals_transformers_at_the_published_settings(tiny, oracle, family):
    prompt = cases_for(oracle(family)).long.prompt
    expected = oracle(family).logits(prompt)
    torch.testing.assert_close(Reference(tiny(family)).logits(prompt), expected, atol=TOLERANCE / 5, rtol=0)


@pytest.mark.parametrize("name", VARIANTS)
def test_a_setting_gives_the_references_output(ranks, tiny, tmp_path, name):
    source = tiny(VARIANTS[name].family)
    folder = write_variant(VARIANTS[name], source, tmp_path)
    case = clear_case(Reference(folder), length=126, new_tokens=5)

    OneProcess(folder, max_step_tokens=53).check(case)
    if ALSO_UNDER_TP.match(name):
        ranks.check(folder, Layout(tp_size=2), case)

    without_setting = Reference(source).logprobs(case.prompt, case.answer).amax(-1)
    assert (without_setting - torch.tensor(case.logprobs)).abs().max() > 10 * TOLERANCE
