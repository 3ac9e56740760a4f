"""The two ends of a model: from token ids, and to logits."""

import torch.nn.functional as F
from torch import Tensor

from crossfeed.models.builder import Builder
from crossfeed.models.config import ModelConfig
from crossfeed.models.layers.linear import Linear


class Vocabulary:
    def __init__(self, build: Builder, config: ModelConfig, embedding: str, head: str) -> None:
        shape = (config.vocab_size, config.hidden_size)
        self._table = build.tensor(f"{embedding}.weight", *shape)
        tied = config.tie_word_embeddings and not build.stored_shape(f"{head}.weight")
        self.head = Linear(self._table if tied else build.tensor(f"{head}.weight", *shape))

    def embed(self, token_ids: Tensor) -> Tensor:
        return F.embedding(token_ids, self._table)
