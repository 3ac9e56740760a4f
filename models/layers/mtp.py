"""Multi-token prediction (MTP): a layer, stored with the model, that drafts the token after the next."""

import torch
from torch import Tensor

from crossfeed.core.errors import SetupError
from crossfeed.models.batch import Batch
from crossfeed.models.builder import Builder
from crossfeed.models.config import ModelConfig
from crossfeed.models.layers.decoder import Block
from crossfeed.models.layers.linear import Linear
from crossfeed.models.layers.norm import RMSNorm


def require_mtp_layer(build: Builder, key: str, count: int) -> None:
    """Refuses a checkpoint without MTP. `build` is at the first MTP layer, and config.json has `key`: `count`."""
    if not count:
        cause = f"{key} is 0 or missing in its config.json"
    elif build.source.shapes is not None and not build.stored_shape("enorm.weight"):
        cause = f"its config.json has {key}: {count}, but the tensors {build.prefix}* were left out"
    else:
        return
    raise SetupError(f"speculation.method: mtp needs the checkpoint's MTP layer, but {cause}")


class MTPLayer:
    """x = project(norm(embed(next token)) | norm(hidden state)); then a decoder layer, a norm and the model's head."""

    block = None

    def __init__(
        self,
        build: Builder,
        config: ModelConfig,
        layer: Builder,
        block: Block,
        final_norm: str,
        feeds_on_normed: bool,
        gemma_norm: bool = False,
    ) -> None:
        """`block` was built at `layer`. With `feeds_on_normed`, the next draft takes the state after the final norm."""

        def norm(at: Builder) -> RMSNorm:
            return RMSNorm(at, config.hidden_size, config.rms_norm_eps, gemma_norm)

        (self._embed, self._head), self._tp = build.embed_and_head, build.tp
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
        both = [self._token_norm(self._embed(batch.token_ids)), self._state_norm(residual)]
        state = self._project(torch.cat(both, dim=1)).contiguous()
        attended = self._tp.all_reduce(self._block.attention(self._norms[0].before_linear(state), batch))
        state += self._tp.all_reduce(
            self._block.feed_forward(self._norms[1].fused_add(state, attended, 1), batch)
        )
        return self._final_norm(state) if self._feeds_on_normed else state

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(hidden if self._feeds_on_normed else self._final_norm(hidden))
