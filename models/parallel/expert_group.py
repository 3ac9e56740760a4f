"""The engine's view of the ranks that share experts: their all-to-all, their load and its balancing."""

import threading
from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np
import torch
import torch.distributed as dist

from crossfeed.core.eplb import ExpertTally, LayerLoad, rank_work, slots_per_rank
from crossfeed.core.model_options import ExpertOptions
from crossfeed.models.config import ExpertsConfig, ModelConfig
from crossfeed.models.model import LoadedModel
from crossfeed.models.parallel import two_batch_overlap
from crossfeed.models.parallel.all_to_all import AllToAll, DispatchConfig, SingleRank
from crossfeed.models.parallel.choice import choose
from crossfeed.models.parallel.eplb import EPLB
from crossfeed.models.parallel.expert_layer import ExpertLayer
from crossfeed.models.parallel.node_capabilities import gather_node_capabilities, node_numbers, survey
from crossfeed.models.platform import Platform


class ExpertGroup:
    """Join it, load the model on its `all_to_all`, and attach that model."""

    def __init__(self) -> None:
        """A rank that is alone."""
        self.all_to_all: AllToAll = SingleRank()
        self.description = ""
        self.allows_graphs = True
        self._settings = ExpertOptions()
        self._group: dist.ProcessGroup | None = None
        self._traffic: DispatchConfig | None = None
        self._nodes, self._expert_groups = [0], 1
        self._rebalancer: EPLB | None = None
        self._meter: _Meter | None = None

    @classmethod
    def join(
        cls,
        settings: ExpertOptions,
        group: dist.ProcessGroup | None,
        platform: Platform,
        *,
        config: ModelConfig,
        dtype: str,
        max_tokens: int,
        max_decodes: int,
    ) -> "ExpertGroup":
        """Every rank of `group` calls this together. The limits are on what one rank dispatches in a step."""
        self = cls()
        if group is None:
            return self
        assert isinstance(config, ExpertsConfig)
        traffic = dispatch_config(settings, group.size(), config, dtype, max_tokens, max_decodes)
        sites = gather_node_capabilities(survey(platform, settings.all_to_all), group, platform.device)
        choice = choose(settings.all_to_all, traffic, sites)
        self.all_to_all = choice.open(group, traffic, sites, platform.device)
        if settings.two_batch_overlap:
            self.all_to_all = two_batch_overlap.TBOAllToAll(self.all_to_all)
        self.description, self.allows_graphs = choice.description, choice.allows_graphs
        self._settings, self._group, self._traffic = settings, group, traffic
        self._nodes, self._expert_groups = node_numbers(sites), config.n_group
        return self

    def attach(self, model: LoadedModel) -> LoadedModel:
        """Returns the model to run."""
        layers, every = model.expert_layers, self._settings.rebalance_every
        if not layers:  # a dense model, or a stage of dense layers
            return model
        self._meter = _Meter(layers)
        if self._traffic and layers[0].counts.is_cuda:
            for layer in layers:
                layer.dummy_run(self._traffic)
        if self._group is not None and every is not None:
            self._rebalancer = EPLB(layers, self._group, self._nodes, self._expert_groups, every)
        return two_batch_overlap.overlapped(model) if self._settings.two_batch_overlap else model

    def after_step(self) -> None:
        """Every rank calls this after launching each of the group's steps."""
        if self._rebalancer:
            self._rebalancer.after_step()

    def tally(self) -> ExpertTally | None:
        """The tokens that this rank has routed since it was last asked. For any thread; waits for no step."""
        return self._meter.read() if self._meter else None


def dispatch_config(
    settings: ExpertOptions,
    ranks: int,
    config: ExpertsConfig,
    dtype: str,
    max_tokens: int,
    max_decodes: int,
) -> DispatchConfig:
    traffic = DispatchConfig(
        config.hidden_size,
        config.num_experts_per_tok,
        slots_per_rank(config.experts, settings.redundant, ranks),
        getattr(torch, dtype),
        max(max_tokens, max_decodes),
        max_decodes,
        settings.fp8_dispatch,
    )
    return two_batch_overlap.halved(traffic) if settings.two_batch_overlap else traffic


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
            layer.number: LayerLoad(new, rank_work(layer.placement, new))
            for layer, new in zip(self._layers, news, strict=True)
        }
