"""What EAGLE-3 and DFlash share: the checks against the target, the embedding, the LM head and the KV cache."""

from collections.abc import Callable
from typing import Any, ClassVar, Literal, Self

import torch
from pydantic import NonNegativeInt, PositiveInt, ValidationError, model_validator
from torch import Tensor

from crossfeed.core.errors import SetupError
from crossfeed.models.batch import Batch
from crossfeed.models.builder import Builder
from crossfeed.models.config import GroupedQueryConfig, ModelConfig, describe_problems
from crossfeed.models.layers.linear import Linear


class DraftModelConfig(GroupedQueryConfig):
    title: ClassVar[str]
    renames: ClassVar[tuple[tuple[str, str], ...]] = ((r"^model\.", ""),)

    intermediate_size: PositiveInt
    draft_vocab_size: PositiveInt | None = None
    target_hidden_size: PositiveInt | None = None
    aux_hidden_layers: list[NonNegativeInt] | None = None  # the target's layers whose inputs it takes
    use_aux_hidden_state: Literal[True] = True
    use_sliding_window: Literal[False] = False

    @property
    def aux_width(self) -> int:
        """The last columns of the target's output, which hold the aux hidden states."""
        return len(self.aux_hidden_layers or ()) * (self.target_hidden_size or self.hidden_size)

    @property
    def has_targets_width(self) -> bool:
        return self.target_hidden_size in (None, self.hidden_size)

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
            raise SetupError(
                f"config.json cannot be served as {cls.title}: {describe_problems(error)}"
            ) from None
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


def draft_embedding(build: Builder, config: DraftModelConfig) -> Callable[[Tensor], Tensor]:
    """The draft model's own embedding, or the target's if it has none."""
    if config.has_targets_width and not build.stored_shape("embed_tokens.weight"):
        return build.embed_and_head[0]
    table = build.tensor("embed_tokens.weight", config.vocab_size, config.hidden_size)
    return lambda token_ids: table.index_select(0, token_ids)


class DraftHead:
    """A draft model's own LM head. Its logits are over the target's vocabulary, with -inf for tokens that it lacks."""

    def __init__(self, build: Builder, config: DraftModelConfig) -> None:
        self._vocab_size, size = config.vocab_size, config.draft_vocab_size or config.vocab_size
        self._head, self._token_ids = Linear.load(build, config.hidden_size, lm_head=size), None
        if size < config.vocab_size or build.stored_shape("d2t"):
            self._token_ids = _token_ids(build.indices("d2t", size), config.vocab_size)

    def __call__(self, hidden: Tensor) -> Tensor:
        logits = self._head(hidden)
        if self._token_ids is None:
            return logits
        whole = logits.new_full((len(logits), self._vocab_size), -torch.inf)
        return whole.index_copy_(1, self._token_ids, logits)


class DraftKVCache:
    """One layer's KV, as one block in each page, since its heads need not be as many as the target's."""

    def __init__(self, build: Builder, config: DraftModelConfig) -> None:
        self._heads, self._width = config.kv_heads, 2 * config.head_size
        self._key = build.paged_state("draft_kv", None, self._heads * self._width)

    def of(self, batch: Batch) -> Tensor:
        """[pages, kv heads, page_size, key | value]"""
        block = batch.state[self._key]
        return block.view(len(block), self._heads, block.shape[2], self._width)


def _token_ids(offsets: Tensor, vocab_size: int) -> Tensor:
    """Maps each draft token id to the target's. `offsets` is the checkpoint's d2t."""
    token_ids = offsets + torch.arange(len(offsets), device=offsets.device)
    if not token_ids.is_meta and not 0 <= token_ids.min() <= token_ids.max() < vocab_size:
        raise SetupError("its tensor d2t leads outside the vocabulary")
    return token_ids
