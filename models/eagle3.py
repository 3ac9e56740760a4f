"""EAGLE-3: a one-layer draft model with a checkpoint of its own, fed by the target's aux hidden states."""

from typing import Any, Literal, Self

import torch
from pydantic import NonNegativeInt, PositiveInt, ValidationError, model_validator
from torch import Tensor

from crossfeed.core.errors import SetupError
from crossfeed.models.batch import Batch
from crossfeed.models.builder import Builder
from crossfeed.models.config import GroupedQueryConfig, ModelConfig, describe_problems
from crossfeed.models.kernels.attention import paged_attention
from crossfeed.models.kernels.rope import rotate_and_store
from crossfeed.models.layers.linear import Linear
from crossfeed.models.layers.mlp import GatedMLP
from crossfeed.models.layers.norm import RMSNorm
from crossfeed.models.layers.rotary import build_rotary

RENAMES = ((r"^model\.", ""), (r"^layers\.0\.", "midlayer."))
UNUSED = ("t2d",)  # the inverse of d2t
_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"


class Eagle3Config(GroupedQueryConfig):
    model_type: Literal["llama"] = "llama"
    num_hidden_layers: Literal[1]
    intermediate_size: PositiveInt
    draft_vocab_size: PositiveInt | None = None
    target_hidden_size: PositiveInt | None = None
    aux_hidden_layers: list[NonNegativeInt] | None = None  # the target's layers whose inputs it takes
    norm_before_residual: bool = False
    use_aux_hidden_state: Literal[True] = True
    norm_before_fc: Literal[False] = False
    norm_output: Literal[False] = False
    fc_norm: Literal[False] = False
    use_sliding_window: Literal[False] = False

    @classmethod
    def normalize_keys(cls, keys: dict[str, Any]) -> dict[str, Any]:
        """The `speculators` format nests the layer's keys. SpecForge's `eagle_config` names layers by their outputs."""
        nested = keys.get("eagle_config") or {}
        aux = keys.get(_LAYER_IDS) or [layer + 1 for layer in nested.get(_LAYER_IDS) or ()]
        keys |= nested | (keys.get("transformer_layer_config") or {}) | {"aux_hidden_layers": aux or None}
        return {name: value for name, value in keys.items() if value is not None}

    @model_validator(mode="after")
    def _check_vocabulary(self) -> Self:
        if (self.draft_vocab_size or 0) > self.vocab_size:
            raise ValueError("draft_vocab_size is more than vocab_size")
        return self

    @classmethod
    def for_target(cls, keys: dict[str, Any], target: ModelConfig) -> Self:
        """Validates a draft's config against its target's, and fills in `aux_hidden_layers`."""
        try:
            config = cls.model_validate(keys)
        except ValidationError as error:
            raise SetupError(f"config.json is not EAGLE-3's: {describe_problems(error)}") from None
        except (TypeError, AttributeError) as error:  # from `normalize_keys`, which comes before validation
            raise SetupError(f"config.json has a value of the wrong type: {error}") from None
        layers, hidden = target.num_hidden_layers, config.target_hidden_size or config.hidden_size
        if (config.vocab_size, hidden) != (target.vocab_size, target.hidden_size):
            raise SetupError(
                f"it was made for a vocabulary of {config.vocab_size} and a hidden size of {hidden}, "
                f"but the model's are {target.vocab_size} and {target.hidden_size}"
            )
        aux = config.aux_hidden_layers or [2, layers // 2, layers - 3]
        if not 0 <= min(aux) <= max(aux) <= layers:
            raise SetupError(f"it takes the inputs of layers {aux}, but the model has {layers} layers")
        return config.model_copy(update={"aux_hidden_layers": sorted(aux)})


class Eagle3:
    """A Llama layer that attends over norm(embed(next token)) | norm(state). Replicated across TP ranks."""

    block = None

    def __init__(self, build: Builder, config: Eagle3Config) -> None:
        def norm(at: Builder) -> RMSNorm:
            return RMSNorm(at, hidden, config.rms_norm_eps)

        assert config.aux_hidden_layers is not None
        self._config, hidden, layer = config, config.hidden_size, build / "midlayer"
        self._aux_width = len(config.aux_hidden_layers) * (config.target_hidden_size or hidden)
        self._fuse = Linear.load(build, self._aux_width, fc=hidden)
        self._embed, _ = build.embed_and_head
        if build.stored_shape("embed_tokens.weight") or hidden != (config.target_hidden_size or hidden):
            table = build.tensor("embed_tokens.weight", config.vocab_size, hidden)
            self._embed = lambda token_ids: table.index_select(0, token_ids)
        self._token_norm, self._state_norm = norm(layer / "input_layernorm"), norm(layer / "hidden_norm")

        queries, keys = (heads * config.head_size for heads in (config.num_attention_heads, config.kv_heads))
        self._qkv = Linear.load(layer / "self_attn", 2 * hidden, q_proj=queries, k_proj=keys, v_proj=keys)
        self._output = Linear.load(layer / "self_attn", queries, o_proj=hidden)
        self._rotary = build_rotary(build, config.rope_parameters, config.rotary_channels)
        # As one block in each page, since its heads need not be as many as the target's.
        self._cache = build.paged_state("draft_kv", None, 2 * keys)

        self._mlp_norm, self._final_norm = norm(layer / "post_attention_layernorm"), norm(build / "norm")
        self._mlp = GatedMLP(layer / "mlp", hidden, config.intermediate_size)
        draft_vocab_size = config.draft_vocab_size or config.vocab_size
        self._head, self._token_ids = Linear.load(build, hidden, lm_head=draft_vocab_size), None
        if draft_vocab_size < config.vocab_size or build.stored_shape("d2t"):
            self._token_ids = _token_ids(build.indices("d2t", draft_vocab_size), config.vocab_size)
        self.residual_shape = (hidden,)

    def first_state(self, output: Tensor) -> Tensor:
        return self._fuse(output[:, -self._aux_width :].contiguous()).contiguous()

    def hidden_states(self, batch: Batch, residual: Tensor | None = None) -> Tensor:
        assert residual is not None
        config, normed = self._config, self._state_norm(residual)
        qkv = self._qkv(torch.cat([self._token_norm(self._embed(batch.token_ids)), normed], dim=1))
        block = batch.state[self._cache]
        cache = block.view(len(block), config.kv_heads, block.shape[2], 2 * config.head_size)
        queries = rotate_and_store(qkv.view(len(qkv), -1, config.head_size), self._rotary, cache, batch, None)
        attended = self._output(paged_attention(queries, cache, batch, config.head_size**-0.5).flatten(1))
        state = normed if config.norm_before_residual else residual
        return state.add_(self._mlp(self._mlp_norm.fused_add(state, attended, 1), batch))

    def logits(self, hidden: Tensor) -> Tensor:
        """Logits over the target's vocabulary, with -inf for the tokens that the draft's lacks."""
        logits = self._head(self._final_norm(hidden))
        if self._token_ids is None:
            return logits
        whole = logits.new_full((len(logits), self._config.vocab_size), -torch.inf)
        return whole.index_copy_(1, self._token_ids, logits)


def _token_ids(offsets: Tensor, vocab_size: int) -> Tensor:
    """Maps each draft token id to the target's. `offsets` is the checkpoint's d2t."""
    token_ids = offsets + torch.arange(len(offsets), device=offsets.device)
    if not token_ids.is_meta and not 0 <= token_ids.min() <= token_ids.max() < vocab_size:
        raise SetupError("its tensor d2t leads outside the vocabulary")
    return token_ids
