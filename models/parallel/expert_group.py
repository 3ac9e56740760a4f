"""The engine's view of the ranks that share experts: their all-to-all, their load and its balancing."""

import threading
from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np
import torch
import torch.distributed as dist

from crossfeed.core.expert_load import ExpertTally, LayerTally
from crossfeed.core.expert_placement import rank_work, slots_per_rank
from crossfeed.core.expert_settings import ExpertSettings
from crossfeed.models.config import ExpertsConfig, ModelConfig
from crossfeed.models.model import Model
from crossfeed.models.parallel import overlap
from crossfeed.models.parallel.all_to_all import AllToAll, SingleRank, Traffic
from crossfeed.models.parallel.choice import choose
from crossfeed.models.parallel.expert_layer import ExpertLayer
from crossfeed.models.parallel.rebalancer import Rebalancer
from crossfeed.models.parallel.site import gather_sites, node_numbers, survey
from crossfeed.models.platform import Platform


class ExpertGroup:
    """Join it, load the model on its `all_to_all`, and attach that model."""

    def __init__(self) -> None:
        """A rank that is alone."""
        self.all_to_all: AllToAll = SingleRank()
        self.description = ""
        self.allows_graphs = True
        self._settings = ExpertSettings()
        self._group: dist.ProcessGroup | None = None
        self._traffic: Traffic | None = None
        self._nodes, self._expert_groups = [0], 1
        self._rebalancer: Rebalancer | None = None
        self._meter: _Meter | None = None

    @classmethod
    def join(
        cls,
        settings: ExpertSettings,
        group: dist.ProcessGroup | None,
        platform: Platform,
        *,
        config: ModelConfig,
        dtype: str,
        most_tokens: int,
        most_decodes: int,
    ) -> "ExpertGroup":
        """Every rank of `group` calls this together. The limits are on what one rank dispatches in a step."""
        self = cls()
        if group is None:
            return self
        assert isinstance(config, ExpertsConfig)
        traffic = group_traffic(settings, group.size(), config, dtype, most_tokens, most_decodes)
        sites = gather_sites(survey(platform, settings.all_to_all), group, platform.device)
        choice = choose(settings.all_to_all, traffic, sites)
        self.all_to_all = choice.open(group, traffic, sites, platform.device)
        if settings.two_batch_overlap:
            self.all_to_all = overlap.GivesWay(self.all_to_all)
        self.description, self.allows_graphs = choice.description, choice.allows_graphs
        self._settings, self._group, self._traffic = settings, group, traffic
        self._nodes, self._expert_groups = node_numbers(sites), config.n_group
        return self

    def attach(self, model: Model) -> Model:
        """Returns the model to run."""
        layers, every = model.expert_layers, self._settings.rebalance_every
        if not layers:  # a dense model, or a stage of dense layers
            return model
        self._meter = _Meter(layers)
        if self._traffic and layers[0].counts.is_cuda:
            for layer in layers:
                layer.rehearse(self._traffic)
        if self._group is not None and every is not None:
            self._rebalancer = Rebalancer(layers, self._group, self._nodes, self._expert_groups, every)
        return overlap.overlapped(model) if self._settings.two_batch_overlap else model

    def after_step(self) -> None:
        """Every rank calls this after launching each of the group's steps."""
        if self._rebalancer:
            self._rebalancer.after_step()

    def tally(self) -> ExpertTally | None:
        """The tokens that this rank has routed since it was last asked. For any thread; waits for no step."""
        return self._meter.read() if self._meter else None


def group_traffic(
    settings: ExpertSettings,
    ranks: int,
    config: ExpertsConfig,
    dtype: str,
    most_tokens: int,
    most_decodes: int,
) -> Traffic:
    traffic = Traffic(
        config.hidden_size,
        config.num_experts_per_tok,
        slots_per_rank(config.experts, settings.redundant, ranks),
        getattr(torch, dtype),
        max(most_tokens, most_decodes),
        most_decodes,
        settings.fp8_dispatch,
    )
    return overlap.halved(traffic) if settings.two_batch_overlap else traffic


class _Meter:
    def __init__(self, layers: Sequence[ExpertLayer]) -> None:
        self._layers = layers
        self._counted = np.zeros((len(layers), layers[0].counts.shape[1]))
        self._lock = threading.Lock()
        device = layers[0].counts.device
        # The counts only grow, so it does no harm to read them in the middle of a step.
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None  # type: ignore[no-untyped-call]

    def read(self) -> ExpertTally:
        with self._lock, torch.cuda.stream(self._stream) if self._stream else nullcontext():
            counted = np.stack([layer.counts.cpu().numpy().sum(0) for layer in self._layers]).astype(float)
            news, self._counted = counted - self._counted, counted
        return {
            layer.number: LayerTally(new, rank_work(layer.placement, new))
            for layer, new in zip(self._layers, news, strict=True)
        }
