"""DSpark: a block drafter of window-only V4 layers, stored with the model, and a Markov head.

Each row of a block predicts the token after it. The Markov head then biases its logits by the draft before.
"""

from dataclasses import replace

from torch import Tensor

from crossfeed.core.errors import SetupError
from crossfeed.models.batch import Batch
from crossfeed.models.builder import Builder
from crossfeed.models.families.deepseek_v4.attention import DeepseekV4Attention
from crossfeed.models.families.deepseek_v4.config import DeepseekV4Config
from crossfeed.models.families.deepseek_v4.layer import decoder_layer, load_hc, run_sublayers
from crossfeed.models.kernels.act_quant import LinearInput
from crossfeed.models.kernels.hyper_connections import hc_head
from crossfeed.models.kernels.norm import rms_norm
from crossfeed.models.kernels.rope import rotate
from crossfeed.models.kernels.sliding_window import push, sliding_window_attention
from crossfeed.models.layers.linear import Linear
from crossfeed.models.layers.norm import RMSNorm
from crossfeed.models.model import BlockDrafting


class DSparkAttention(DeepseekV4Attention):
    """Every row of a block attends to the window of context before the block, and to the whole block."""

    def __init__(self, build: Builder, config: DeepseekV4Config) -> None:
        super().__init__(build, config, ratio=0)
        self._block_size = build.speculation.block_size
        self._block_sinks = self._sinks.repeat(self._block_size)

    def store_context(self, states: Tensor, batch: Batch) -> None:
        kv = self._input(states)[:, self._config.q_lora_rank :].contiguous()
        kv = rms_norm(kv, self._kv_norm_weight, self._config.rms_norm_eps)
        rotate(kv[:, None, -self._rotary.channels :], self._rotary, batch.positions)
        push(kv, batch.state[self._window], batch)

    def __call__(self, hidden: LinearInput, batch: Batch) -> Tensor:
        size, ring = self._block_size, batch.state[self._window]
        queries, kv = self._queries_and_kv(*self._project_down(hidden), batch)
        push(kv, ring, batch)
        # The rows see the same keys, so they become more heads of the last row, whose window grows by the block.
        attended = sliding_window_attention(
            queries.reshape(len(kv) // size, -1, kv.shape[1]),
            kv[size - 1 :: size].contiguous(),
            ring,
            batch.block_ends(size),
            self._scale,
            self._config.sliding_window + size,
            self._block_sinks,
            None,
        )
        return self._project_output(attended.view(queries.shape), batch)


class DSpark:
    """The first layer's tensors include the context's projection, and the last layer's the heads."""

    def __init__(self, build: Builder, config: DeepseekV4Config) -> None:
        hidden, vocab_size = config.hidden_size, config.vocab_size
        layers = [
            replace(build / "mtp" / number, layer=config.num_hidden_layers + number)
            for number in range(config.dspark_layers)
        ]
        first, last = layers[0], layers[-1]
        noise_token_id, markov_rank = _check_checkpoint(first, config)
        (self._embed, self._head), self._tp = build.embed_and_head, build.tp
        self._project = Linear.load(first, len(config.dspark_target_layer_ids) * hidden, main_proj=hidden)
        self._context_norm = RMSNorm(first / "main_norm", hidden, config.rms_norm_eps)
        self._attentions = [DSparkAttention(layer / "attn", config) for layer in layers]
        self._sublayers = [
            sublayer
            for layer, attention in zip(layers, self._attentions, strict=True)
            for sublayer in decoder_layer(layer, config, attention)
        ]
        self._head_hc_weights = load_hc(last, config, "head", final=True)
        self._final_norm_weight = last.tensor("norm.weight", hidden)
        self._markov_table = last.tensor("markov_head.markov_w1.weight", vocab_size, markov_rank)
        self._markov_head = Linear(last.tensor("markov_head.markov_w2.weight", vocab_size, markov_rank))
        self.residual_shape = (config.hc_mult, hidden)
        self.block = BlockDrafting(
            config.dspark_layers, noise_token_id, hidden, self._store_context, self._markov_bias
        )

    def first_state(self, output: Tensor) -> Tensor:
        return self._context_norm(self._project(output[:, self.residual_shape[1] :].contiguous()))

    def hidden_states(self, batch: Batch, residual: Tensor | None = None) -> Tensor:
        streams = self._embed(batch.token_ids)[:, None].repeat(1, self.residual_shape[0], 1)
        streams = run_sublayers(self._sublayers, streams, batch, self._tp)
        return hc_head(streams, self._head_hc_weights, self._final_norm_weight)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(hidden)

    def _store_context(self, batch: Batch, states: Tensor) -> None:
        for attention in self._attentions:
            attention.store_context(states, batch)

    def _markov_bias(self, token_ids: Tensor) -> Tensor:
        return self._markov_head(self._markov_table[token_ids])


def _check_checkpoint(first: Builder, config: DeepseekV4Config) -> tuple[int, int]:
    """Refuses a checkpoint without a usable drafter. Returns the noise token and the Markov head's rank."""
    token, rank, layers = (
        config.dspark_noise_token_id,
        config.dspark_markov_rank,
        config.dspark_target_layer_ids,
    )
    if not config.dspark_block_size:
        cause = "dspark_block_size is 0 or missing in its config.json"
    elif token is None or not 0 <= token < config.vocab_size:
        cause = f"its dspark_noise_token_id, {token}, is not in the vocabulary"
    elif rank is None or rank < 1:
        cause = f"its dspark_markov_rank is {rank}"
    elif not layers or layers != sorted(set(layers) & set(range(config.num_hidden_layers))):
        cause = f"its dspark_target_layer_ids, {layers}, are not layers of the model in rising order"
    elif first.source.shapes is not None and not first.stored_shape("main_norm.weight"):
        cause = f"the tensors {first.prefix}* were left out"
    else:
        return token, rank
    raise SetupError(f"speculation.method: dspark needs the checkpoint's DSpark drafter, but {cause}")
