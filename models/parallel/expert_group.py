"""The EP group, as the engine sees it: its all-to-all backend, two-batch overlap and EPLB."""

import sys
from collections.abc import Sequence

import torch
import torch.distributed as dist

from crossfeed.core.eplb import ExpertLoadCounts, first_placement, slots_per_rank
from crossfeed.core.model_options import ExpertOptions
from crossfeed.models.config import ExpertsConfig, ModelConfig
from crossfeed.models.model import LoadedModel
from crossfeed.models.parallel import two_batch_overlap
from crossfeed.models.parallel.all_to_all import AllToAll, DispatchConfig, SingleRank
from crossfeed.models.parallel.batch_invariant import row_dispatch_config
from crossfeed.models.parallel.choice import open_all_to_all
from crossfeed.models.parallel.eplb import EPLB, ExpertLoadMeter
from crossfeed.models.parallel.expert_layer import ExpertLayer
from crossfeed.models.parallel.node_capabilities import (
    detect_node_capabilities,
    gather_node_capabilities,
    node_numbers,
)
from crossfeed.models.platform import Platform


class ExpertGroup:
    """The EP ranks of a model. `join` the group, load the model on its `all_to_all`, and `attach` that model."""

    def __init__(self) -> None:
        """A group of one rank."""
        self.all_to_all: AllToAll = SingleRank()
        self.description = self.warning = ""
        self.is_abortable = True
        self.max_graph_tokens = sys.maxsize  # that a rank may dispatch in a step that a CUDA graph captures
        self._options = ExpertOptions()
        self._group: dist.ProcessGroup | None = None
        self._dispatch_config: DispatchConfig | None = None
        self._nodes, self._expert_groups = [0], 1
        self._eplb: EPLB | None = None
        self._meter: ExpertLoadMeter | None = None

    @classmethod
    def join(
        cls,
        options: ExpertOptions,
        group: dist.ProcessGroup | None,
        platform: Platform,
        *,
        config: ModelConfig,
        dtype: str,
        max_tokens: int,
        max_decodes: int,
        max_bucket: int = 0,
        deterministic: bool = False,
    ) -> "ExpertGroup":
        """Every rank of `group` calls this together. The limits are on what one rank dispatches in a step."""
        self = cls()
        if group is None:
            return self
        assert isinstance(config, ExpertsConfig)
        limits, wanted = (max_tokens, max_decodes, max_bucket), options.all_to_all
        dispatch = dispatch_config(options, group.size(), config, dtype, *limits, deterministic=deterministic)
        nodes = gather_node_capabilities(detect_node_capabilities(platform, wanted), group, platform.device)
        choice, self.all_to_all = open_all_to_all(wanted, dispatch, nodes, group, platform.device)
        self.description = choice.description + ", with FP8 dispatch" * dispatch.fp8
        self.warning = choice.warning
        self.is_abortable, self.max_graph_tokens = choice.is_abortable, choice.max_graph_tokens
        if options.two_batch_overlap:
            self.all_to_all = two_batch_overlap.TBOAllToAll(self.all_to_all)
            self.max_graph_tokens = two_batch_overlap.max_step_tokens(self.max_graph_tokens)
        self._options, self._group = options, group
        self._dispatch_config = row_dispatch_config(dispatch) if deterministic else dispatch
        self._nodes, self._expert_groups = node_numbers(nodes), config.n_group
        return self

    def attach(self, model: LoadedModel) -> LoadedModel:
        """Starts EPLB and warms up the MoE kernels. Returns the model to run."""
        if not (layers := model.expert_layers):  # a dense model, or a PP rank with only dense layers
            return model
        self._start_counting(layers)
        if self._dispatch_config and layers[0].counts.is_cuda:
            for layer in layers:
                layer.dummy_run(self._dispatch_config)
        return two_batch_overlap.with_two_batch_overlap(model) if self._options.two_batch_overlap else model

    def restart(self, model: LoadedModel) -> None:
        """Starts EPLB anew, after an update in place has put every expert in its first slot and zeroed the counts."""
        if layers := model.expert_layers:
            experts, ranks = layers[0].counts.shape[1], self.all_to_all.ranks
            for layer in layers if self._eplb else ():
                layer.place(first_placement(experts, self._options.redundant, ranks))
            self._start_counting(layers)

    def _start_counting(self, layers: Sequence[ExpertLayer]) -> None:
        self._meter = ExpertLoadMeter(layers)
        if self._group is not None and (every := self._options.rebalance_every) is not None:
            self._eplb = EPLB(layers, self._group, self._nodes, self._expert_groups, every)

    def after_step(self) -> None:
        """Every rank calls this after launching each of the group's steps."""
        if self._eplb:
            self._eplb.after_step()

    def take_load(self) -> ExpertLoadCounts | None:
        """The tokens that this rank has routed since it was last asked. For any thread; waits for no step."""
        return self._meter.read() if self._meter else None


def dispatch_config(
    options: ExpertOptions,
    ranks: int,
    config: ExpertsConfig,
    dtype: str,
    max_tokens: int,
    max_decodes: int,
    max_bucket: int = 0,
    *,
    deterministic: bool,
) -> DispatchConfig:
    dispatch = DispatchConfig(
        config.hidden_size,
        config.num_experts_per_tok,
        slots_per_rank(config.experts, options.redundant, ranks),
        getattr(torch, dtype),
        max(max_tokens, max_decodes),
        max_decodes,
        options.fp8_dispatch,
        pow2_scales=bool(config.quantization_config and config.quantization_config.has_power_of_two_scales),
        max_bucket=max_bucket,
        deterministic=deterministic,
    )
    return two_batch_overlap.microbatch_config(dispatch) if options.two_batch_overlap else dispatch
