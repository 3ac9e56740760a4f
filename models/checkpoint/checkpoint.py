"""A checkpoint folder, and the model that it holds."""

import logging
from copy import copy
from functools import cache, cached_property
from pathlib import Path

import torch

from crossfeed.core.errors import SetupError
from crossfeed.core.files import read_json
from crossfeed.core.layout import Layout, RankCoords
from crossfeed.core.model_options import NO_FP8, ExpertOptions, Fp8Options
from crossfeed.core.scheduler.limits import AttentionType
from crossfeed.core.scheduler.speculation import NO_SPECULATION, SpeculativeConfig
from crossfeed.core.tokenizer_files import read_eos_token_ids
from crossfeed.models.builder import Builder, Declarations
from crossfeed.models.checkpoint.draft import DraftCheckpoint, draft_model_errors
from crossfeed.models.checkpoint.files import (
    CONFIG,
    Manifest,
    ShardHeader,
    ShardReader,
    TensorIndex,
    read_headers,
)
from crossfeed.models.checkpoint.read_ahead import PIECE_BYTES, ReadAhead
from crossfeed.models.checkpoint.upload import Uploader
from crossfeed.models.config import ExpertsConfig
from crossfeed.models.families import FAMILIES, recognise
from crossfeed.models.kernels.batch_invariance import batch_invariant_mode, require_invariant_kernels
from crossfeed.models.model import Drafter, DraftNetwork, LoadedModel
from crossfeed.models.parallel import AllToAll, Unconnected
from crossfeed.models.parallel.batch_invariant import with_batch_invariance
from crossfeed.models.parallel.context_parallel import with_cp
from crossfeed.models.parallel.expert_layer import IdleForward
from crossfeed.models.parallel.parallel_state import UNSHARDED, ParallelState
from crossfeed.models.quantization.config import describe_unused_scales
from crossfeed.models.quantization.config_files import with_quantization_config
from crossfeed.models.quantization.storage import TensorSource

log = logging.getLogger(__name__)

Headers = dict[Path, ShardHeader]

_META = torch.device("meta")
_DRIVER = RankCoords()
_DEFAULT_EXPERTS = ExpertOptions()
_OWN_DRAFTERS = {"mtp": "an MTP layer", "dspark": "a DSpark drafter"}


@cache  # a checkpoint is verified before and after its download
def _log_once(folder: Path, notice: str) -> None:
    log.info("The checkpoint's %s", notice)


class Checkpoint:
    def __init__(
        self,
        folder: Path,
        fp8: Fp8Options = NO_FP8,
        speculation: SpeculativeConfig = NO_SPECULATION,
        draft: Path | None = None,
        deterministic: bool = False,
    ) -> None:
        """Reads only the config, so the weights need not be there yet. The settings hold for every model built here."""
        self.folder, self.fp8 = folder, fp8
        self.speculation, self.deterministic = speculation, deterministic
        keys = with_quantization_config(folder, read_json(folder / CONFIG))
        self.family, self.config = recognise(keys)
        self.draft_folder = draft
        self._draft = DraftCheckpoint(draft, self.config, speculation.method) if draft else None

    def with_fp8(self, fp8: Fp8Options) -> "Checkpoint":
        if fp8 == self.fp8:
            return self
        return Checkpoint(self.folder, fp8, self.speculation, self.draft_folder, self.deterministic)

    @property
    def natural_dtype(self) -> str:
        """The dtype for `dtype: auto`. float16 overflows in these models' activations, so it becomes bfloat16."""
        return "float32" if self.config.dtype == "float32" else "bfloat16"

    @cached_property
    def eos_token_ids(self) -> list[int]:
        return read_eos_token_ids(self.folder, self.config.eos_token_id, self.config.vocab_size)

    @property
    def has_experts(self) -> bool:
        return isinstance(self.config, ExpertsConfig)

    @property
    def attention_type(self) -> AttentionType:
        own = self.family.attention_type
        if own == "gqa" and self.fp8.cache:  # its prefill dequantizes the prefix first
            return "other"
        if own == "sparse" and self._draft:  # which has GQA
            return "other"
        return own

    @property
    def has_w8a8_experts(self) -> bool:
        stored = self.config.quantization_config
        if not (self.has_experts and self.fp8.products and stored):
            return False
        return all(
            map(stored.can_run_w8a8, stored.formats)
        )  # where formats are mixed, experts get the smaller

    def outline(
        self,
        dtype: str,
        layout: Layout,
        coords: RankCoords = _DRIVER,
        experts: ExpertOptions = _DEFAULT_EXPERTS,
    ) -> LoadedModel:
        """Builds one rank's model on the meta device, from the config alone, for its weight bytes and states.

        If the model cannot take the layout, the error begins with the key of the group's section to change.
        """
        peers = Unconnected(layout.ep_rank(coords), layout.ep_size)
        return self._build(
            Manifest(None), dtype, _META, peers, Declarations(), ParallelState.at(layout, coords), experts
        )

    def outline_stages(
        self, dtype: str, layout: Layout, experts: ExpertOptions = _DEFAULT_EXPERTS
    ) -> list[LoadedModel]:
        """Builds TP rank 0 of each PP rank on the meta device. No other TP rank is larger."""
        return [self.outline(dtype, layout, RankCoords(pp_rank=n), experts) for n in range(layout.pp_size)]

    def outline_replica(self, dtype: str, headers: Headers | None = None) -> LoadedModel:
        """A replica without TP, PP or CP, with one expert in each layer. Given `headers`, their formats count."""
        experts = self.config.experts if isinstance(self.config, ExpertsConfig) else 1
        manifest = Manifest(TensorIndex(headers, self.family.renames) if headers else None)
        return self._build(manifest, dtype, _META, Unconnected(0, experts), Declarations())

    def verify(self) -> None:
        """Checks the shards in the folders against the configs. No weight is read."""
        headers = read_headers(self.folder)
        with draft_model_errors():
            draft_headers = read_headers(self.draft_folder) if self.draft_folder else None
        self.verify_headers(headers, draft_headers)

    def verify_headers(self, headers: Headers | None, draft_headers: Headers | None = None) -> None:
        """Checks the model's and the draft model's headers, where given, in one dry build."""
        checkpoint, index = copy(self), TensorIndex(headers, self.family.renames) if headers else None
        if self._draft and draft_headers:
            checkpoint._draft = self._draft.with_headers(draft_headers)
        manifest, declared = Manifest(index), Declarations()
        checkpoint._build(manifest, "float32", _META, Unconnected(0, 1), declared)
        if index:
            manifest.check(declared.skipped_prefixes, self.config.quantization_config)
            for notice in describe_unused_scales(index.tensors):
                _log_once(self.folder, notice)

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor that the config calls for."""
        manifest = Manifest(None)
        self._build(manifest, "float32", _META, Unconnected(0, 1), Declarations())
        return {name: shape for name, (shape, _) in manifest.asked.items()}

    def matrix_shapes(self) -> dict[str, tuple[int, ...]]:
        """The matrices' shapes before any quantization, with one routed expert of each layer, or their stack."""
        unquantized, manifest = copy(self), Manifest(None)
        unquantized.config = self.config.model_copy(update={"quantization_config": None})
        experts = self.config.experts if isinstance(self.config, ExpertsConfig) else 1
        unquantized._build(manifest, "float32", _META, Unconnected(0, experts), Declarations())
        return {name: shape for name, (shape, _) in manifest.asked.items() if len(shape) > 1}

    def load(
        self,
        dtype: str,
        device: torch.device,
        all_to_all: AllToAll,
        declared: Declarations | None = None,
        parallel: ParallelState = UNSHARDED,
        experts: ExpertOptions = _DEFAULT_EXPERTS,
    ) -> LoadedModel:
        """Reads one rank's weights from a verified checkpoint. Another thread may watch `declared` grow."""
        shards = ShardReader(self.folder, self.family.renames)
        plan, peers = Manifest(shards), Unconnected(all_to_all.rank, all_to_all.ranks)
        on_cpu = device.type == "cpu"
        if shards.file_bytes > PIECE_BYTES or not on_cpu:  # a dry build lists the reads
            self._build(plan, dtype, _META, peers, Declarations(), parallel, experts)
        with ReadAhead(shards, plan.reads) if on_cpu else Uploader(shards, plan.reads, device) as source:
            return self._build(
                source, dtype, device, all_to_all, declared or Declarations(), parallel, experts
            )

    def _check_supports_cp(self) -> None:
        if not self.family.supports_cp:
            able = ", ".join(family.model_types[0] for family in FAMILIES if family.supports_cp)
            raise SetupError(
                f"context_parallel: needs a model with MLA ({able}), and this is "
                f"{self.family.model_types[0]}. Use tensor_parallel to shorten its long prompts"
            )

    def _build(
        self,
        source: TensorSource,
        dtype: str,
        device: torch.device,
        all_to_all: AllToAll,
        declared: Declarations,
        parallel: ParallelState = UNSHARDED,
        experts: ExpertOptions = _DEFAULT_EXPERTS,
    ) -> LoadedModel:
        if self.deterministic:
            require_invariant_kernels(device)
            all_to_all, parallel = with_batch_invariance(all_to_all, parallel, device)
        build = Builder(
            source,
            self.config.quantization_config,
            getattr(torch, dtype),
            device,
            all_to_all,
            declared,
            parallel,
            experts,
            self.fp8,
            self.speculation,
            self._draft.aux_hidden_layers if self._draft else (),
            self.deterministic,
        )
        if parallel.cp.size > 1:
            self._check_supports_cp()
        with batch_invariant_mode(self.deterministic):
            network = with_cp(self.family.build(build, self.config), parallel.cp)
            target_layers, draft_network = len(declared.idle_moe_forwards), self._build_draft_network(build)

        def per_ep_rank(forward: IdleForward) -> IdleForward:
            return lambda num_tokens_across_dp: forward(parallel.token_counts(num_tokens_across_dp))

        idle_forwards = tuple(map(per_ep_rank, declared.idle_moe_forwards))
        drafter = None
        if draft_network:
            drafter = Drafter(
                with_cp(draft_network, parallel.cp),
                draft_network.first_state,
                idle_forwards[target_layers:],
                draft_network.block,
            )
        return LoadedModel(
            network,
            parallel,
            build.dtype,
            self.config.vocab_size,
            tuple(declared.states.values()),
            declared.weight_bytes,
            idle_forwards[:target_layers],
            tuple(declared.expert_layers),
            drafter,
            self.deterministic,
        )

    def _build_draft_network(self, build: Builder) -> DraftNetwork | None:
        method = self.speculation.method
        if method not in _OWN_DRAFTERS:
            return self._draft.build(build) if self._draft else None
        if (build_drafter := self.family.drafter_builder(method)) is None:
            raise SetupError(
                f"speculation.method: {method} needs {_OWN_DRAFTERS[method]}, which no "
                f"{self.family.model_types[0]} checkpoint has. Use auto, ngram, eagle3 or dflash"
            )
        return build_drafter(build, self.config)
