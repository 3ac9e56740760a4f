"""The vLLM engine's spec. It needs neither vLLM nor a GPU: vLLM checks the rest in the ranks."""

from dataclasses import dataclass
from typing import Any

from crossfeed.cluster.deployment import Deployment
from crossfeed.cluster.planning.engine_spec import ModelFacts, Sharing
from crossfeed.cluster.tokenizer.tokenizer import Tokenizer
from crossfeed.core.errors import SetupError
from crossfeed.core.files import read_json
from crossfeed.core.protocol.roles import Capability, Role
from crossfeed.core.tokenizer_files import read_eos_token_ids
from crossfeed.models.checkpoint import Location, fetch_config, fetch_weights
from crossfeed.models.checkpoint.files import CONFIG
from crossfeed.models.checkpoint.hub import remember_revision
from crossfeed.workers.vllm import arguments
from crossfeed.workers.vllm.factory import VllmWorkerFactory, check_installed

_AUTO_FIT = -1  # as max_model_len: the model's context, or what the KV cache holds if that is less
_UNBOUNDED = 2**31 - 1


@dataclass(frozen=True)
class VllmEngineSpec:
    deployment: Deployment
    facts: ModelFacts
    has_experts: bool

    def fetch(self, recheck: bool = False) -> None:
        if not recheck:  # `download` may run where nothing is served
            check_installed()
        Tokenizer(self.facts.folder)
        fetch_weights(self._location, recheck)
        remember_revision(self._location, self.deployment.revision)

    def worker_settings(self, role: Role, kind: str) -> VllmWorkerFactory:
        deployment, group = self.deployment, self.deployment.section(role)
        limits, cache = deployment.limits_for(role), deployment.cache
        ours = {
            "dtype": self.facts.dtype,
            "max_model_len": limits.max_context or _AUTO_FIT,
            "max_num_seqs": limits.max_running,
            "max_num_batched_tokens": limits.max_step_tokens,
            "block_size": cache.page_size,
            "enable_prefix_caching": None if cache.prefix_caching else False,  # on, if the model allows it
        }
        return VllmWorkerFactory(
            self._location,
            kind,
            self.facts.eos_token_ids,
            arguments.base_arguments(group.layout, kind)
            | (arguments.connector_arguments(kind) if self._needs_kv_connector() else {})
            | arguments.cache_arguments(cache.dtype, deployment.engine_args, kind)
            | {name: value for name, value in ours.items() if value is not None}
            | arguments.user_arguments(deployment.engine_args),
            arguments.expert_arguments(group.expert_options(deployment.experts), role, kind),
            limits.memory_fraction,
            cache.max_tokens,
            deployment.failures.transfer_timeout,
        )

    def rank_weight_bytes(self, role: Role) -> int:
        return 0

    def check_fit(self, sharing: Sharing) -> None:
        """Only vLLM knows how it will divide the weights."""

    def size_pool(
        self, sharing: Sharing, free_when_loaded: int, free_under_ulimit: int | None = None
    ) -> None:
        return None

    @property
    def _location(self) -> Location:
        return Location(self.facts.model, self.facts.commit)

    def _needs_kv_connector(self) -> bool:
        """Whether to configure the KV connector. True even without a prefill group, since one may be added later."""
        if self.deployment.router.remote_prefill == "never":
            return False
        pipelined = [role for role in Role if self.deployment.section(role).pipeline_parallel > 1]
        if pipelined and self.deployment.prefill.groups:
            raise SetupError(
                f"{pipelined[0]}.pipeline_parallel needs prefill.groups: 0 with engine vllm, "
                "whose connector cannot pull between pipelines"
            )
        return not pipelined


def resolve_spec(deployment: Deployment) -> VllmEngineSpec:
    if deployment.fp8_products is True:
        raise SetupError(
            "fp8_products cannot be set with engine vllm, which follows the model's quantisation"
        )
    if deployment.moe_backend != "auto":
        raise SetupError("moe_backend cannot be set with engine vllm: use engine_args.moe_backend")
    location, folder = fetch_config(deployment.model, deployment.revision)
    config = read_json(folder / CONFIG)
    config |= {key: value for key, value in _text_config(config).items() if value is not None}
    vocab_size = config.get("vocab_size") or config.get("padded_vocab_size")
    if not isinstance(vocab_size, int):
        raise SetupError(f"{folder / CONFIG} has no vocab_size")
    stated_dtype = config.get("dtype") or config.get("torch_dtype") or "float32"
    facts = ModelFacts(
        engine="vllm",
        model=location.model,
        commit=location.commit,
        dtype=stated_dtype if deployment.dtype == "auto" else deployment.dtype,
        folder=folder,
        vocab_size=vocab_size,
        eos_token_ids=tuple(read_eos_token_ids(folder, config.get("eos_token_id"), vocab_size)),
        max_context=deployment.limits.max_context or _UNBOUNDED,  # the ranks report what vLLM derives
        capabilities=_capabilities(deployment),
    )
    spec = VllmEngineSpec(deployment, facts, any("expert" in key and config[key] for key in config))
    for role in Role:
        spec.worker_settings(role, "cpu" if deployment.device == "cpu" else "cuda")
    return spec


def _capabilities(deployment: Deployment) -> tuple[Capability, ...]:
    """Omits RESUME_SEED under vLLM's speculation, whose seeded tokens depend on where each step began."""
    given = arguments.user_arguments(deployment.engine_args)
    speculates = any(given.get(name) for name in ("speculative_config", "spec_method", "spec_model"))
    return tuple(each for each in Capability if not (speculates and each is Capability.RESUME_SEED))


def _text_config(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the language model's config, which a multimodal model nests."""
    parts = (config.get(key) for key in ("text_config", "language_config", "llm_config"))
    return next((part for part in parts if isinstance(part, dict)), {})
