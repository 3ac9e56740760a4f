"""The native engine's spec: its checkpoint, scheduler limits and KV cache size."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from crossfeed.cluster.deployment import Deployment
from crossfeed.cluster.deployment.layout import GroupLayout
from crossfeed.cluster.planning.engine_spec import DraftFacts, ModelFacts, Sharing
from crossfeed.cluster.planning.memory_budget import DeviceBudget, rank_buffers
from crossfeed.cluster.planning.speculation import resolve_speculation
from crossfeed.cluster.planning.working_memory import graph_bytes
from crossfeed.cluster.tokenizer.tokenizer import Tokenizer
from crossfeed.core.errors import SetupError
from crossfeed.core.kv_cache.cpu_offload import HostSize, size_host_tier
from crossfeed.core.kv_cache.state_layout import StateLayout, choose_page_size
from crossfeed.core.layout import Layout
from crossfeed.core.model_options import ExpertOptions, Fp8Options
from crossfeed.core.protocol.roles import Capability, Role
from crossfeed.core.scheduler.limits import SchedulerLimits
from crossfeed.models.checkpoint import Checkpoint, Location, fetch_config, fetch_weights
from crossfeed.models.checkpoint.download import HubUnavailableError
from crossfeed.models.checkpoint.draft import draft_model_errors
from crossfeed.models.checkpoint.files import ShardHeader, read_headers
from crossfeed.models.checkpoint.hub import fetch_headers, has_weights, remember_revision
from crossfeed.models.kernels.fp8_gemm import why_not_w8a8
from crossfeed.models.model import LoadedModel
from crossfeed.models.platform import PLATFORMS, Platform
from crossfeed.workers.native.worker import NativeSettings

log = logging.getLogger(__name__)

_SNAPSHOT_INTERVAL = 4096  # tokens; a multiple of every page size


@dataclass(frozen=True)
class NativeEngineSpec:
    deployment: Deployment
    location: Location
    checkpoint: Checkpoint  # with the FP8 options for a GPU, unless the device is `cpu`
    dtype: str
    whole_state: StateLayout  # of a replica of one rank
    max_context: int  # a small KV cache may lower it
    draft: Location | None  # of `speculation.model`
    all_experts_are_w8a8: bool  # by the config. A rank also checks the stored tensors
    _outlines: dict[tuple[Role, Fp8Options], list[LoadedModel]] = field(default_factory=dict, compare=False)

    @property
    def facts(self) -> ModelFacts:
        draft, draft_folder = None, self.checkpoint.draft_folder
        if self.draft and draft_folder:
            draft = DraftFacts(model=self.draft.model, commit=self.draft.commit, folder=draft_folder)
        return ModelFacts(
            engine="native",
            model=self.location.model,
            commit=self.location.commit,
            dtype=self.dtype,
            folder=self.checkpoint.folder,
            vocab_size=self.checkpoint.config.vocab_size,
            eos_token_ids=tuple(self.checkpoint.eos_token_ids),
            max_context=self.max_context,
            capabilities=tuple(Capability),
            draft=draft,
            has_ring_buffers=bool(self.whole_state.ring_bytes),
        )

    @property
    def has_experts(self) -> bool:
        return self.checkpoint.has_experts

    def verify_headers(self) -> None:
        try:
            verify_headers(self.checkpoint, self.location, self.draft)
        except HubUnavailableError as error:
            log.warning("The tensors were not checked (%s)", error)

    def fetch(self) -> None:
        complete_checkpoint(self.checkpoint, self.location, self.draft, self.deployment)

    def worker_settings(self, role: Role, kind: str) -> NativeSettings:
        limits = self.scheduler_limits(role, PLATFORMS[kind])
        timeout = self.deployment.failures.transfer_timeout
        return NativeSettings(
            self.location,
            kind,
            self.dtype,
            limits,
            self.expert_options(self.deployment.section(role), kind),
            timeout,
            self._fp8_options(kind),
            self.draft,
            host_tier=self.cpu_offload_size(role, kind),
            deterministic=self.deployment.deterministic,
            fp8_dispatch_needs_w8a8=self.deployment.section(role).fp8_dispatch == "auto",
        )

    def _fp8_options(self, kind: str) -> Fp8Options:
        """With `device: auto`, the ranks may turn out to be on the CPU, where `fp8_products: auto` is off."""
        is_off = kind == "cpu" and self.deployment.fp8_products == "auto"
        return self.checkpoint.fp8._replace(products=False) if is_off else self.checkpoint.fp8

    def rank_weight_bytes(self, role: Role) -> int:
        return max(stage.weight_bytes for stage in self.stages(role))

    def check_fit(self, sharing: Sharing) -> None:
        self._budget(sharing).check_weights_fit()

    def size_pool(self, sharing: Sharing, free_when_loaded: int, free_under_ulimit: int | None = None) -> int:
        """Returns each rank's number of KV pages. Raises SetupError if they are too few."""
        page_size, cap = self.whole_state.page_size, self.deployment.cache.max_tokens
        page_bytes = max(layout.page_bytes for layout in self._state_layouts(sharing.roles, sharing.kind))
        context = self.deployment.limits.max_context
        budget = self._budget(sharing)
        pages = budget.pages_per_rank(free_when_loaded, page_bytes, page_size, context)
        if sharing.kind == "cpu" and free_under_ulimit is not None:
            pages = min(pages, budget.pages_under_ulimit(free_under_ulimit, page_bytes, page_size, context))
        return min(pages, cap // page_size) if cap else pages

    def scheduler_limits(
        self, role: Role, platform: Platform, layout: Layout | None = None
    ) -> SchedulerLimits:
        """The limits of a group that is built for `role`, with that role's layout or another."""
        deployment, cache = self.deployment, self.deployment.cache
        replicas = (layout or deployment.section(role).layout).dp_size if self.has_experts else 1
        return SchedulerLimits(
            page_size=self.whole_state.page_size,
            max_context=self.max_context,
            max_running=deployment.limits_for(role).max_running or platform.default_max_running,
            max_step_tokens=deployment.step_tokens(role, platform.default_max_step_tokens, replicas),
            prefix_caching=cache.prefix_caching,
            snapshot_interval=_SNAPSHOT_INTERVAL if self.whole_state.ring_bytes else None,
            speculation=self.checkpoint.speculation,
            attention_type=self.checkpoint.attention_type,
        )

    def cpu_offload_size(self, role: Role, kind: str = "cuda") -> HostSize:
        """Sizes the CPU offload cache. Raises SetupError if it is too small."""
        layouts = [StateLayout(stage.states, self.whole_state.page_size) for stage in self.stages(role, kind)]
        return size_host_tier(self.deployment.cache.host_memory, layouts)

    def stages(self, role: Role, kind: str = "cuda") -> list[LoadedModel]:
        """Returns the largest rank of each PP stage, without weights. Refuses a layout that the model cannot take."""
        fp8 = self._fp8_options(kind)
        if (role, fp8) not in self._outlines:
            section = self.deployment.section(role)
            experts = self.expert_options(section, kind)
            if not self.checkpoint.has_experts:
                _refuse_expert_settings(role, experts)
            if self.deployment.deterministic and (obstacle := self.deployment.why_not_deterministic(role)):
                raise SetupError(": ".join(obstacle))  # for a role to which `scale` gives its first group
            try:
                checkpoint = self.checkpoint.with_fp8(fp8)
                self._outlines[role, fp8] = checkpoint.outline_stages(self.dtype, section.layout, experts)
            except SetupError as error:
                raise SetupError(f"{role}.{error}") from None
        return self._outlines[role, fp8]

    def expert_options(self, section: GroupLayout, kind: str = "cuda") -> ExpertOptions:
        """`fp8_dispatch: auto` is on if the experts would quantize the rows on arrival anyway."""
        is_w8a8 = self.all_experts_are_w8a8 and self._fp8_options(kind).products
        return section.expert_options(self.deployment.experts, is_w8a8 and not self.deployment.deterministic)

    def _budget(self, sharing: Sharing) -> DeviceBudget:
        platform, vocab_size = PLATFORMS[sharing.kind], self.checkpoint.config.vocab_size
        buffers = max(
            rank_buffers(self.scheduler_limits(role, platform), layout, vocab_size)
            for role in set(sharing.roles)
            for layout in self._state_layouts([role], sharing.kind)
        )
        if platform.asynchronous:
            graphs = (
                graph_bytes(
                    self.checkpoint.config,
                    stage,
                    self.deployment.section(role).layout,
                    self.scheduler_limits(role, platform),
                    self.deployment.deterministic,
                )
                for role in set(sharing.roles)
                for stage in self.stages(role)
            )
            buffers = buffers._replace(graphs=max(graphs))
        else:
            buffers = buffers._replace(cpu_offload=self.deployment.cache.host_memory)
        fraction = self.deployment.limits.memory_fraction
        return DeviceBudget(sharing.device, sharing.free_bytes, fraction, sharing.weight_bytes, buffers)

    def _state_layouts(self, roles: Iterable[Role], kind: str) -> list[StateLayout]:
        """Returns the state layouts of those roles' ranks."""
        return [
            StateLayout(stage.states, self.whole_state.page_size)
            for role in set(roles)
            for stage in self.stages(role, kind)
        ]


def verify_headers(checkpoint: Checkpoint, location: Location, draft: Location | None) -> None:
    """Checks the tensors of the model and its draft model without fetching them. A folder without shards passes."""
    headers, draft_headers = _find_headers(location, checkpoint.folder), None
    if draft and checkpoint.draft_folder:
        with draft_model_errors():
            draft_headers = _find_headers(draft, checkpoint.draft_folder)
    if headers or draft_headers:
        checkpoint.verify_headers(headers, draft_headers)


def _find_headers(location: Location, folder: Path) -> dict[Path, ShardHeader] | None:
    if has_weights(location):
        return read_headers(folder)
    return fetch_headers(location) if location.commit else None


def complete_checkpoint(
    checkpoint: Checkpoint,
    location: Location,
    draft: Location | None,
    deployment: Deployment,
    recheck: bool = False,
) -> None:
    """Checks the tokenizer and the headers, then fetches the weights. With `recheck`, cached ones are hashed too."""
    Tokenizer(checkpoint.folder)
    if any(each and each.commit and not has_weights(each) for each in (location, draft)):
        verify_headers(checkpoint, location, draft)
    if draft:
        with draft_model_errors():
            fetch_weights(draft, recheck)
        remember_revision(draft, deployment.speculation.revision)
    fetch_weights(location, recheck)
    checkpoint.verify()
    remember_revision(location, deployment.revision)


def find_draft(deployment: Deployment, recheck: bool = False) -> tuple[Location, Path] | tuple[None, None]:
    """Fetches the config of the draft model's own checkpoint, if it has one."""
    if not deployment.speculation.model:
        return None, None
    with draft_model_errors():
        return fetch_config(deployment.speculation.model, deployment.speculation.revision, recheck)


def resolve_spec(deployment: Deployment) -> NativeEngineSpec:
    location, folder = fetch_config(deployment.model, deployment.revision)
    draft, draft_folder = find_draft(deployment)
    fp8 = Fp8Options(deployment.cache.dtype == "fp8", deployment.fp8_products is True, deployment.moe_backend)
    speculation = resolve_speculation(deployment.speculation, location, folder, draft_folder)
    checkpoint = Checkpoint(folder, fp8, speculation, draft_folder)
    obstacle = why_not_w8a8(stored := checkpoint.config.quantization_config)
    if fp8.products and obstacle:
        raise SetupError(obstacle)
    dtype = checkpoint.natural_dtype if deployment.dtype == "auto" else deployment.dtype
    # Whoever asks for float32 wants exact products.
    if (
        deployment.fp8_products == "auto"
        and stored
        and not (obstacle or stored.is_weight_only)
        and deployment.device != "cpu"
        and dtype != "float32"
    ):
        checkpoint = checkpoint.with_fp8(fp8._replace(products=True))
    outline = checkpoint.outline_replica(dtype)
    states, is_w8a8 = outline.states, outline.all_experts_are_w8a8
    page_size = choose_page_size(states, deployment.cache.page_size)
    max_context = _max_context(deployment, checkpoint.config.max_position_embeddings, page_size)
    spec = NativeEngineSpec(
        deployment, location, checkpoint, dtype, StateLayout(states, page_size), max_context, draft, is_w8a8
    )
    for role in Role:
        if deployment.section(role).groups:  # a role without groups is checked when it gets one
            spec.stages(role)
            spec.cpu_offload_size(role)
        step_tokens = deployment.limits_for(role).max_step_tokens
        if role is Role.DECODE and step_tokens and step_tokens < (rows := speculation.draft_rows(1)):
            raise SetupError(
                f"max_step_tokens ({step_tokens}) is less than {speculation.method}'s smallest pass ({rows}). "
                "Raise it, or lower speculation.tokens"
            )
    return spec


def _refuse_expert_settings(role: Role, settings: ExpertOptions) -> None:
    asked = {
        f"{role}.all_to_all": settings.all_to_all not in ("auto", "torch"),
        f"{role}.fp8_dispatch": settings.fp8_dispatch,
        f"{role}.two_batch_overlap": settings.two_batch_overlap,
        "experts.redundant": settings.redundant,
        "experts.rebalance_every": settings.rebalance_every,
    }
    for key, is_set in asked.items():
        if is_set:
            raise SetupError(f"{key}: the model has no experts")


def _max_context(deployment: Deployment, trained_context: int, page_size: int) -> int:
    asked, cache = deployment.limits.max_context, deployment.cache
    bounds = {"the model's max_position_embeddings": trained_context}
    if cache.max_tokens is not None:
        if cache.max_tokens < page_size:
            raise SetupError(f"cache.max_tokens ({cache.max_tokens}) is less than one page ({page_size})")
        bounds["cache.max_tokens, in whole pages"] = cache.max_tokens // page_size * page_size
    for name, bound in bounds.items():
        if asked and asked > bound:
            raise SetupError(f"limits.max_context ({asked}) is more than {name} ({bound})")
    return asked or min(bounds.values())
