"""What a rank of a wide group tells its MoE kernels."""

from types import SimpleNamespace
from unittest.mock import Mock

import torch

from crossfeed.core.model_options import ExpertOptions
from crossfeed.models.kernels.activation import SILU
from crossfeed.models.parallel import expert_layer
from crossfeed.models.parallel.all_to_all import ReceivedTokens, RoutedTokens

RANKS, BATCH, TOP_K, HIDDEN = 32, 128, 8, 16


def test_tiles_follow_the_ranks_share_of_the_ids_and_not_the_rows_that_arrive(monkeypatch):
    def rows(kind, count):
        return kind(torch.zeros(count, HIDDEN), *torch.zeros(2, count, TOP_K, dtype=torch.int32))

    arrived = rows(ReceivedTokens, RANKS * BATCH)
    all_to_all = SimpleNamespace(
        rank=0, ranks=RANKS, dispatch=lambda *_: lambda: (arrived, None), combine=lambda *_: lambda: None
    )
    weights = torch.zeros(8, 8, HIDDEN), torch.zeros(8, HIDDEN, 4)
    layer = expert_layer.ExpertLayer(0, 256, weights, SILU, all_to_all, ExpertOptions(), torch.device("cpu"))
    monkeypatch.setattr(expert_layer, "fused_experts", kernel := Mock())
    layer.send(rows(RoutedTokens, BATCH), (BATCH,) * RANKS)()
    assert kernel.call_args.args[-1] == BATCH * TOP_K
