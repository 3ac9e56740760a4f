"""The pre-norm transformer that most families are."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.builder import Builder
from crossfeed.models.config import ModelConfig
from crossfeed.models.layers.linear import Linear
from crossfeed.models.layers.norm import RMSNorm

Sublayer = Callable[[Tensor, Batch], Tensor]  # [tokens, hidden] -> [tokens, hidden]


class Block(NamedTuple):
    attention: Sublayer
    feed_forward: Sublayer


class Scales(NamedTuple):
    embedding: float = 1.0
    residual: float = 1.0  # of each sublayer's output
    logits: float = 1.0


UNSCALED = Scales()


class Decoder:
    """x = embed(token); x += sublayer(norm(x)) for each sublayer; logits = head(norm(x))"""

    def __init__(
        self, build: Builder, config: ModelConfig, blocks: Sequence[Block], scales: Scales = UNSCALED
    ) -> None:
        def norm(at: Builder) -> RMSNorm:
            return RMSNorm(at, config.hidden_size, config.rms_norm_eps)

        self._sublayers = [sublayer for block in blocks for sublayer in block]
        self._norms = [
            norm(build / "model.layers" / layer / name)
            for layer in range(len(blocks))
            for name in ("input_layernorm", "post_attention_layernorm")
        ] + [norm(build / "model.norm")]
        self._embedding = build.tensor("model.embed_tokens.weight", config.vocab_size, config.hidden_size)
        if config.tie_word_embeddings and not build.has("lm_head.weight"):
            self._head = Linear(self._embedding)
        else:
            self._head = Linear.load(build, config.hidden_size, lm_head=config.vocab_size)
        self._scales = scales

    def hidden_states(self, batch: Batch) -> Tensor:
        residual = F.embedding(batch.token_ids, self._embedding) * self._scales.embedding
        hidden = self._norms[0](residual)
        # Each addition is fused with the norm that follows it.
        for sublayer, next_norm in zip(self._sublayers, self._norms[1:], strict=True):
            hidden = next_norm.after_adding(residual, sublayer(hidden, batch), self._scales.residual)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(hidden * self._scales.logits)
