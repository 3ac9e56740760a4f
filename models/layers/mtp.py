"""Multi-token prediction (MTP): a layer, stored with the model, that guesses the token after the next."""

import torch
from torch import Tensor

from crossfeed.core.errors import SetupError
from crossfeed.models.batch import Batch
from crossfeed.models.builder import Builder
from crossfeed.models.config import ModelConfig
from crossfeed.models.layers.decoder import Block
from crossfeed.models.layers.linear import Linear
from crossfeed.models.layers.norm import RMSNorm


def require_prediction_layer(build: Builder, key: str, count: int) -> None:
    """`build` is at the first such layer, and `key` gives their `count` in config.json."""
    if not count:
        cause = f"{key} is 0 or missing in its config.json"
    elif build.source.shapes is not None and not build.stored_shape("enorm.weight"):
        cause = f"its config.json has {key}: {count}, but the tensors {build.prefix}* were left out"
    else:
        return
    raise SetupError(f"speculation.method: mtp needs the checkpoint's prediction layer, but {cause}")


class MTPLayer:
    """x = project(norm(embed(next token)) | norm(hidden state)); then a decoder layer, a norm and the model's head."""

    def __init__(
        self,
        build: Builder,
        config: ModelConfig,
        layer: Builder,
        block: Block,
        final_norm: str,
        feeds_on_normed: bool,
        gains_minus_one: bool = False,
    ) -> None:
        """`block` was built at `layer`. The next draft takes this one's state, after the final norm or before."""

        def norm(at: Builder) -> RMSNorm:
            return RMSNorm(at, config.hidden_size, config.rms_norm_eps, gains_minus_one)

        self._vocabulary, self._shards = build.vocabulary, build.shards
        self._token_norm, self._state_norm = norm(build / "enorm"), norm(build / "hnorm")
        self._project = Linear.load(build, 2 * config.hidden_size, eh_proj=config.hidden_size)
        self._block, self._feeds_on_normed = block, feeds_on_normed
        self._norms = norm(layer / "input_layernorm"), norm(layer / "post_attention_layernorm")
        self._final_norm = norm(build / final_norm)
        self.residual_shape = (config.hidden_size,)

    def first_state(self, output: Tensor) -> Tensor:
        return output

    def hidden_states(self, batch: Batch, residual: Tensor | None = None) -> Tensor:
        assert residual is not None
        both = [self._token_norm(self._vocabulary.embed(batch.token_ids)), self._state_norm(residual)]
        state = self._project(torch.cat(both, dim=1)).contiguous()
        attended = self._shards.sum(self._block.attention(self._norms[0](state), batch))
        state += self._shards.sum(
            self._block.feed_forward(self._norms[1].after_adding(state, attended, 1), batch)
        )
        return self._final_norm(state) if self._feeds_on_normed else state

    def logits(self, hidden: Tensor) -> Tensor:
        return self._vocabulary.head(hidden if self._feeds_on_normed else self._final_norm(hidden))
