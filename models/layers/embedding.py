"""The embedding and the LM head. Each TP rank holds a range of the vocabulary."""

import torch.nn.functional as F
from torch import Tensor

from crossfeed.models.builder import Builder
from crossfeed.models.config import ModelConfig
from crossfeed.models.layers.linear import Linear


class VocabParallelEmbedAndHead:
    def __init__(self, build: Builder, config: ModelConfig, embedding: str, head: str) -> None:
        self._tp, self._tokens = build.tp, build.tp.channels(config.vocab_size)
        tied = config.tie_word_embeddings and not build.has_matrix(head)

        def table(name: str) -> Tensor:
            return build.tensor(f"{name}.weight", self._tokens, config.hidden_size)

        build.declared.embed_and_head = self.embed, self.head
        if build.parallel.is_first:
            self._table = table(embedding)
        if build.parallel.is_last:
            shares_table = tied and build.parallel.is_first
            # In bfloat16, logits near 16 are 0.125 apart, so the best two often tie.
            self._head = Linear(
                self._table if shares_table else table(embedding if tied else head)
            ).keep_float32()

    def embed(self, token_ids: Tensor) -> Tensor:
        if self._tp.size == 1:
            return self._table[token_ids]  # F.embedding copies up to 16 rows one after another
        rows = token_ids - self._tokens.first
        held = rows.clamp(0, len(self._table) - 1)
        return self._tp.all_reduce(F.embedding(held, self._table) * (held == rows)[:, None])

    def head(self, hidden: Tensor) -> Tensor:
        return self._tp.all_gather(self._head(hidden), self._tokens.total)
