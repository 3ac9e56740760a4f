"""GLM-5 to 5.3: DeepSeek V3.2's network. From 5.2, most layers reuse the top-k of the last layer with an indexer."""

from functools import partial
from typing import Any, Literal, Self

from pydantic import NonNegativeInt, PositiveInt, model_validator
from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.builder import Builder
from crossfeed.models.families.deepseek_v3 import build_deepseek, build_mtp
from crossfeed.models.families.deepseek_v32 import DeepseekV32Config, SparseMLAttention
from crossfeed.models.families.glm4_moe import GlmConfig
from crossfeed.models.family import Family
from crossfeed.models.kernels.act_quant import LinearInput
from crossfeed.models.layers.decoder import Decoder, Sublayer
from crossfeed.models.layers.mla import MLAttention


class GlmMoeDsaConfig(GlmConfig, DeepseekV32Config):
    first_k_dense_replace: NonNegativeInt = 3
    indexer_rope_interleave: bool = True
    indexer_types: list[Literal["full", "shared"]] | None = None  # by layer; it overrides the next two
    index_topk_freq: PositiveInt = 1  # type: ignore[assignment]
    index_skip_topk_offset: NonNegativeInt = 2

    @classmethod
    def normalize_keys(cls, keys: dict[str, Any]) -> dict[str, Any]:
        """`index_topk_pattern`, such as "FSSF", is another spelling of `indexer_types`."""
        pattern = [
            {"F": "full", "S": "shared"}.get(kind, kind)
            for kind in keys.pop("index_topk_pattern", None) or ()
        ]
        return keys | {"indexer_types": keys.get("indexer_types") or pattern or None}

    def reuses_topk(self, layer: int) -> bool:
        if layer >= self.num_hidden_layers:
            return False
        if self.indexer_types:
            return self.indexer_types[layer] == "shared"
        return max(layer + 1 - self.index_skip_topk_offset, 0) % self.index_topk_freq > 0

    @model_validator(mode="after")
    def _check_sharing(self) -> Self:
        self.check_per_layer("indexer_types")
        if self.reuses_topk(0):
            raise ValueError(
                "indexer_types or index_skip_topk_offset leaves the first layer without an indexer"
            )
        return self


class TopKSharingMLAttention(SparseMLAttention):
    """Sparse MLA that leaves its indexer's top-k for the next layers."""

    def select(self, hidden: LinearInput, keys: Tensor, queries: Tensor, batch: Batch) -> Tensor:
        batch.shared_topk.append(selected := super().select(hidden, keys, queries, batch))
        return selected


class TopKReusingMLAttention(MLAttention):
    """Sparse MLA without an indexer. The last of a run frees the top-k."""

    def __init__(self, build: Builder, config: GlmMoeDsaConfig) -> None:
        super().__init__(build, config)
        self._is_last = not config.reuses_topk(build.layer + 1)
        build.skip("indexer")

    def __call__(self, hidden: LinearInput, batch: Batch) -> Tensor:
        queries, _, _ = self.project_and_store(hidden, batch)
        selected = batch.shared_topk.pop() if self._is_last else batch.shared_topk[-1]
        return self.attend_sparsely(queries, selected, batch)


def attention(build: Builder, config: GlmMoeDsaConfig) -> Sublayer:
    if config.reuses_topk(build.layer):
        return TopKReusingMLAttention(build, config)
    return (TopKSharingMLAttention if config.reuses_topk(build.layer + 1) else SparseMLAttention)(
        build, config
    )


def build_glm_moe_dsa(build: Builder, config: GlmMoeDsaConfig) -> Decoder:
    """A top-k does not cross PP ranks, so each begins at an indexer."""
    indexed = [layer for layer in range(config.num_hidden_layers) if not config.reuses_topk(layer)]
    return build_deepseek(build, config, attention, pp_starts=indexed)


FAMILY = Family(
    ("glm_moe_dsa",),
    ("GlmMoeDsaForCausalLM",),
    GlmMoeDsaConfig,
    build_glm_moe_dsa,
    build_mtp=partial(build_mtp, attention=SparseMLAttention),
    supports_cp=True,
    attention_type="sparse",
)
