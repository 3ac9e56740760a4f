"""A checkpoint folder, and the model that it holds."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import torch

from crossfeed.core.errors import SetupError
from crossfeed.core.files import read_json
from crossfeed.core.kv_cache.state_layout import State
from crossfeed.core.layout import Layout, RankCoords
from crossfeed.core.model_options import NO_FP8, ExpertOptions, Fp8Options
from crossfeed.core.scheduler.speculation import NO_SPECULATION, SpeculativeConfig
from crossfeed.models.builder import Builder, Declarations
from crossfeed.models.checkpoint.draft import DraftCheckpoint
from crossfeed.models.checkpoint.files import CONFIG, GENERATION_CONFIG
from crossfeed.models.checkpoint.manifest import Manifest
from crossfeed.models.checkpoint.shards import Shards
from crossfeed.models.config import ExpertsConfig
from crossfeed.models.families import FAMILIES, recognise
from crossfeed.models.model import Drafter, DraftNetwork, LoadedModel
from crossfeed.models.parallel import AllToAll, Unconnected
from crossfeed.models.parallel.context_parallel import in_strands
from crossfeed.models.parallel.parallel_state import WHOLE, ParallelState
from crossfeed.models.quantization.storage import TensorSource

_META = torch.device("meta")
_LEADER = RankCoords()
_PLAIN_EXPERTS = ExpertOptions()


class Checkpoint:
    def __init__(
        self,
        folder: Path,
        fp8: Fp8Options = NO_FP8,
        speculation: SpeculativeConfig = NO_SPECULATION,
        draft: Path | None = None,
    ) -> None:
        """Reads only the config, so the weights need not be there yet. The settings hold for every model built here."""
        self.folder, self.fp8 = folder, fp8
        self.speculation = speculation
        self.family, self.config = recognise(read_json(folder / CONFIG))
        self.draft_folder = draft
        self._draft = DraftCheckpoint(draft, self.config) if draft else None

    @property
    def natural_dtype(self) -> str:
        """float16 overflows in these models' activations, so it is served as bfloat16."""
        return "float32" if self.config.dtype in ("float32", None) else "bfloat16"

    @cached_property
    def eos_token_ids(self) -> list[int]:
        generation = self.folder / GENERATION_CONFIG
        stated = read_json(generation, optional=True).get("eos_token_id")
        stated = self.config.eos_token_id if stated is None else stated
        ids = [] if stated is None else stated if isinstance(stated, list) else [stated]
        if not all(isinstance(token, int) and 0 <= token < self.config.vocab_size for token in ids):
            raise SetupError(f"the checkpoint's eos_token_id {stated!r} is not in its vocabulary")
        return ids

    @property
    def has_experts(self) -> bool:
        return isinstance(self.config, ExpertsConfig)

    def outline(
        self,
        dtype: str,
        layout: Layout,
        place: RankCoords = _LEADER,
        experts: ExpertOptions = _PLAIN_EXPERTS,
    ) -> LoadedModel:
        """One rank's model without its weights, from the config alone. It has their size, and the state.

        If the model cannot take the layout, the error begins with the key of the group's section to change.
        """
        peers = Unconnected(layout.ep_rank(place), layout.ep_size)
        return self._build(
            Manifest(None), dtype, _META, peers, Declarations(), ParallelState.at(layout, place), experts
        )

    def outline_stages(
        self, dtype: str, layout: Layout, experts: ExpertOptions = _PLAIN_EXPERTS
    ) -> list[LoadedModel]:
        """The first shard of each stage. No other is larger."""
        return [
            self.outline(dtype, layout, RankCoords(pp_rank=stage), experts) for stage in range(layout.pp_size)
        ]

    def whole_states(self, dtype: str) -> tuple[State, ...]:
        """The state of a replica of one rank."""
        experts = self.config.experts if isinstance(self.config, ExpertsConfig) else 1
        return self.outline(dtype, Layout(dp_size=experts)).states  # the widest group is the quickest

    def verify(self) -> None:
        """Checks the shards' headers against the config. No weight is read."""
        manifest, declared = Manifest(Shards(self.folder, self.family.renames)), Declarations()
        self._build(manifest, "float32", _META, Unconnected(0, 1), declared)
        manifest.check(declared.skipped_prefixes)

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor that the config calls for."""
        manifest = Manifest(None)
        self._build(manifest, "float32", _META, Unconnected(0, 1), Declarations())
        return {name: shape for name, (shape, _) in manifest.asked.items()}

    def load(
        self,
        dtype: str,
        device: torch.device,
        all_to_all: AllToAll,
        declared: Declarations | None = None,
        part: ParallelState = WHOLE,
        experts: ExpertOptions = _PLAIN_EXPERTS,
    ) -> LoadedModel:
        """Reads one rank's weights from a verified checkpoint. Another thread may watch `declared` grow."""
        shards = Shards(self.folder, self.family.renames)
        return self._build(shards, dtype, device, all_to_all, declared or Declarations(), part, experts)

    def _check_splits_context(self) -> None:
        if not self.family.splits_context:
            able = ", ".join(family.model_types[0] for family in FAMILIES if family.splits_context)
            raise SetupError(
                f"context_parallel: needs a model with latent attention ({able}), and this is "
                f"{self.family.model_types[0]}. Use tensor_parallel to shorten its long prompts"
            )

    def _build(
        self,
        source: TensorSource,
        dtype: str,
        device: torch.device,
        all_to_all: AllToAll,
        declared: Declarations,
        part: ParallelState = WHOLE,
        experts: ExpertOptions = _PLAIN_EXPERTS,
    ) -> LoadedModel:
        build = Builder(
            source,
            self.config.quantization_config,
            getattr(torch, dtype),
            device,
            all_to_all,
            declared,
            part,
            experts,
            self.fp8,
            self.speculation,
            self._draft.taps if self._draft else (),
        )
        if part.cp.size > 1:
            self._check_splits_context()
        network = in_strands(self.family.build(build, self.config), part.cp)

        def by_replica(serve: Callable[[tuple[int, ...]], None]) -> Callable[[tuple[int, ...]], None]:
            return lambda num_tokens_across_dp: serve(part.spread(num_tokens_across_dp))

        own_services, draft_network = len(declared.idle_moe_forwards), self._build_draft_network(build)
        services = tuple(map(by_replica, declared.idle_moe_forwards))
        drafter = None
        if draft_network:
            drafter = Drafter(
                in_strands(draft_network, part.cp), draft_network.first_state, services[own_services:]
            )
        return LoadedModel(
            network,
            part,
            build.dtype,
            self.config.vocab_size,
            tuple(declared.states.values()),
            declared.weight_bytes,
            services[:own_services],
            tuple(declared.expert_layers),
            drafter,
        )

    def _build_draft_network(self, build: Builder) -> DraftNetwork | None:
        if self.speculation.method != "mtp":
            return self._draft.build(build) if self._draft else None
        if self.family.predictor is None:
            raise SetupError(
                f"speculation.method: mtp needs a prediction layer, which no {self.family.model_types[0]} "
                "checkpoint has. Use ngram or eagle3"
            )
        return self.family.predictor(build, self.config)
