"""The pre-norm decoder that most families use."""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.builder import Builder
from crossfeed.models.config import ModelConfig
from crossfeed.models.kernels import ops
from crossfeed.models.kernels.act_quant import LinearInput, unquantized
from crossfeed.models.layers.embedding import VocabParallelEmbedAndHead
from crossfeed.models.layers.norm import RMSNorm

Sublayer = Callable[[LinearInput, Batch], Tensor]  # [tokens, hidden] -> a TP partial sum of [tokens, hidden]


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
        self,
        build: Builder,
        config: ModelConfig,
        block: Callable[[Builder, int], Block],
        scales: Scales = UNSCALED,
        embedding: str = "model.embed_tokens",
        gemma_norm: bool = False,
        pp_starts: Sequence[int] = (),
    ) -> None:
        """`block` builds one layer, given its prefix in the checkpoint and its number."""

        def norm(at: Builder) -> RMSNorm:
            return RMSNorm(at, config.hidden_size, config.rms_norm_eps, gemma_norm)

        self._embed_and_head = VocabParallelEmbedAndHead(build, config, embedding, "lm_head")
        self._sublayers: list[Sublayer] = []
        self._norms = []
        for layer in (build / "model.layers").layers(config.num_hidden_layers, pp_starts):
            self._sublayers += layer.finish_layer(block(layer, layer.layer))
            self._norms += [norm(layer / "input_layernorm"), norm(layer / "post_attention_layernorm")]
        if build.parallel.is_last:
            self._norms.append(norm(build / "model.norm"))
        self._scales, self._tp = scales, build.tp
        self._aux_sublayers = [2 * layer for layer in build.aux_hidden_layers]
        self.residual_shape = (config.hidden_size,)

    def hidden_states(self, batch: Batch, residual: Tensor | None = None) -> Tensor:
        if residual is None:
            residual = self._embed_and_head.embed(batch.token_ids) * self._scales.embedding
        hidden, aux_states = self._norms[0].before_linear(residual), []
        # Each addition is fused with the norm that follows it, unless that is on the next PP rank.
        for index, (sublayer, next_norm) in enumerate(zip_longest(self._sublayers, self._norms[1:])):
            if index in self._aux_sublayers:
                aux_states += [residual.clone()] * self._aux_sublayers.count(index)
            update = self._tp.all_reduce(sublayer(hidden, batch))
            if next_norm is None:
                return ops.add_scaled_(residual, update, self._scales.residual)
            hidden = next_norm.fused_add(residual, update, self._scales.residual)
        aux_states += [residual] * self._aux_sublayers.count(len(self._sublayers))
        return torch.cat([unquantized(hidden), *aux_states], dim=1) if aux_states else unquantized(hidden)

    def logits(self, hidden: Tensor) -> Tensor:
        if self._aux_sublayers:
            hidden = hidden[:, : self.residual_shape[0]]
        return self._embed_and_head.head(hidden * self._scales.logits)
