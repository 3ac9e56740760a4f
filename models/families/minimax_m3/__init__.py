"""MiniMax M3's language model: block-sparse attention, Gemma-style RMSNorm, and a clamped SwiGLU."""

from dataclasses import replace

from crossfeed.models.builder import Builder
from crossfeed.models.families.minimax_m3.attention import BlockSparseAttention, dense_attention
from crossfeed.models.families.minimax_m3.config import MiniMaxM3Config
from crossfeed.models.family import Family
from crossfeed.models.layers.decoder import Block, Decoder, Sublayer
from crossfeed.models.layers.mlp import W123_NAMES, GatedMLP
from crossfeed.models.layers.moe import LocalExperts, MixtureOfExperts, MoEGate, shared_experts
from crossfeed.models.layers.mtp import MTPLayer, require_mtp_layer


def attention(build: Builder, config: MiniMaxM3Config, number: int) -> Sublayer:
    index = config.sparse_attention_config
    if index and index.is_sparse(number):
        return BlockSparseAttention(build, config, index, index.has_values(number))
    return dense_attention(build, config)


def feed_forward(layer: Builder, config: MiniMaxM3Config, number: int) -> Sublayer:
    if config.moe_layer_freq and not config.moe_layer_freq[number]:
        return GatedMLP(layer / "mlp", config.hidden_size, config.dense_intermediate_size, config.activation)
    return build_moe(layer / "block_sparse_moe", config)


def build_moe(moe: Builder, config: MiniMaxM3Config) -> Sublayer:
    bias = moe.float32("e_score_correction_bias", config.experts) if config.use_routing_bias else None
    return MixtureOfExperts(
        moe,
        config,
        MoEGate(config, moe.tensor_or_float32("gate.weight", config.experts, config.hidden_size), bias),
        LocalExperts.load(moe / "experts", config, config.intermediate_size, W123_NAMES),
        shared_experts(moe, config, config.shared_intermediate_size, config.activation),
        config.activation,
    )


def build_minimax_m3(build: Builder, config: MiniMaxM3Config) -> Decoder:
    def block(layer: Builder, number: int) -> Block:
        return Block(attention(layer / "self_attn", config, number), feed_forward(layer, config, number))

    build.skip("vision_tower", "multi_modal_projector", "patch_merge_mlp", "language_model.model.mtp")
    return Decoder(build / "language_model", config, block, gemma_norm=config.use_gemma_norm)


def build_mtp(build: Builder, config: MiniMaxM3Config) -> MTPLayer:
    """Builds the first MTP module, which makes every draft. Its attention is of the last layer's kind."""
    module = replace(build / "language_model.model.mtp.layers.0", layer=config.num_hidden_layers)
    require_mtp_layer(module, "num_mtp_modules", config.num_mtp_modules)
    layer = module / "transformer_layer"
    block = Block(
        attention(layer / "self_attn", config, config.num_hidden_layers - 1),
        build_moe(layer / "block_sparse_moe", config),
    )
    return MTPLayer(
        module,
        config,
        layer,
        block,
        "final_layernorm",
        feeds_on_normed=False,
        gemma_norm=config.use_gemma_norm,
    )


FAMILY = Family(
    ("minimax_m3_vl", "minimax_m3_vl_text", "minimax_m3"),
    ("MiniMaxM3SparseForConditionalGeneration", "MiniMaxM3SparseForCausalLM", "MiniMaxM3VLForCausalLM"),
    MiniMaxM3Config,
    build_minimax_m3,
    build_mtp=build_mtp,
    attention_type="gqa",
    renames=(
        # As a text-only checkpoint has them, and as transformers saves one.
        (r"^(model|lm_head)\.", r"language_model.\1."),
        (r"\.indexer\.", ".index_"),
        (r"\.mlp\.(gate|experts|shared_experts)\.", r".block_sparse_moe.\1."),
        (r"\.gate\.e_score", ".e_score"),
    ),
)
