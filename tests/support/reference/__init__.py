"""Naive models for the settings that transformers ignores: whole sequences, full masks, no cache.

They share no code with `models/`. At the published settings, a test holds each to transformers.
"""

import torch

from tests.support.oracle import Judge
from tests.support.reference import deepseek, deepseek_v4, minimax_m3
from tests.support.reference.pieces import Weights
from tests.support.tiny import read_checkpoint

_MODELS = {"deepseek_v4": deepseek_v4, "minimax_m3_vl": minimax_m3}


class Reference(Judge):
    def __init__(self, folder):
        config, tensors = read_checkpoint(folder)
        self._model = _MODELS.get(config["model_type"], deepseek)
        self._config, self._weights = config.get("text_config", config), Weights(tensors)

    def logits(self, tokens):
        return self._model.logits(self._config, self._weights, torch.tensor(tokens))
