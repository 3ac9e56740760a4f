"""How layers get their weights and declare their state.

A layer asks for each tensor by its published name as it is built. Building on the meta device
therefore lists what a checkpoint must hold, and how much memory a rank needs, without reading it.
A size may be a `Split` from `build.tp`, and then only this TP rank's shard of the tensor is kept.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from crossfeed.core.kv_cache.state_layout import PACKED, PagedState, RingState, State
from crossfeed.core.model_options import ExpertOptions, Fp8Options
from crossfeed.core.scheduler.speculation import SpeculativeConfig
from crossfeed.models.batch import StateKey
from crossfeed.models.kernels.dequantize import dense
from crossfeed.models.kernels.fp8_gemm import with_act_quant
from crossfeed.models.kernels.paged_cache import packed_width
from crossfeed.models.parallel import AllToAll
from crossfeed.models.parallel.expert_layer import ExpertLayer, IdleForward
from crossfeed.models.parallel.parallel_state import ParallelState, TPGroup
from crossfeed.models.platform import fp8_dtype, require_fp8
from crossfeed.models.quantization.config import QuantizationConfig, same_but_for_ones
from crossfeed.models.quantization.formats import VALUE_NAMES, WeightFormat
from crossfeed.models.quantization.quantized import (
    ActQuant,
    Encoding,
    Quantized,
    Weight,
    in_fp8_format,
    stack,
)
from crossfeed.models.quantization.storage import Kind, Shape, TensorSource
from crossfeed.models.split import Size, Split, total
from crossfeed.models.weight_copy import copy_shard

T = TypeVar("T")
EmbedAndHead = tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]  # the embedding and the LM head


@dataclass
class Declarations:
    """The weight bytes, states and MoE layers that the layers built so far have declared."""

    weight_bytes: int = 0
    states: dict[str, State] = field(default_factory=dict)
    idle_moe_forwards: list[IdleForward] = field(default_factory=list)
    expert_layers: list[ExpertLayer] = field(default_factory=list)
    skipped_prefixes: list[str] = field(default_factory=list)
    embed_and_head: EmbedAndHead | None = None
    on_layer: Callable[[Sequence[Any]], list[Any]] = list  # see `Builder.finish_layer`


@dataclass(frozen=True)
class Builder:
    """Loads the weights under a prefix of the checkpoint's tensor names: `build / "model" / "norm"`."""

    source: TensorSource
    quantization: QuantizationConfig | None
    dtype: torch.dtype
    device: torch.device
    all_to_all: AllToAll
    declared: Declarations
    parallel: ParallelState
    expert_options: ExpertOptions
    fp8: Fp8Options
    speculation: SpeculativeConfig
    # The layers whose inputs a draft model takes, in order. One past the last layer means its output.
    aux_hidden_layers: tuple[int, ...]
    deterministic: bool  # a layer must then compute a token in one way, in prefill and in decode
    prefix: str = ""
    layer: int = 0

    def __truediv__(self, name: str | int) -> "Builder":
        return replace(self, prefix=f"{self.prefix}{name}.")

    @property
    def tp(self) -> TPGroup:
        return self.parallel.tp

    @property
    def act_quant(self) -> ActQuant | None:
        """How the activations of FP8 matrices are quantized. None if they are not."""
        if not (self.fp8.products and self.quantization and self.quantization.has_w8a8_weights):
            return None
        return ActQuant(fp8_dtype(self.device), self.quantization.has_power_of_two_scales)

    @property
    def embed_and_head(self) -> EmbedAndHead:
        """The target model's, which a draft model shares."""
        assert self.declared.embed_and_head is not None
        return self.declared.embed_and_head

    def layers(self, count: int, pp_starts: Sequence[int] = ()) -> Iterator["Builder"]:
        """Yields a builder for each layer of this PP rank."""
        return (replace(self / number, layer=number) for number in self.parallel.layers(count, pp_starts))

    def finish_layer(self, sublayers: Sequence[T]) -> list[T]:
        """Returns the sublayers to keep: none during an update in place, which has copied their weights by then."""
        return self.declared.on_layer(sublayers)

    def stored_shape(self, name: str) -> tuple[int, ...] | None:
        """A tensor's shape in the checkpoint. None if the tensor is absent, or only the config was read."""
        return (self.source.shapes or {}).get(self.prefix + name)

    def has_matrix(self, name: str) -> bool:
        """Whether the checkpoint has a projection's weight, in any format."""
        return any(self.stored_shape(f"{name}.{values}") for values in VALUE_NAMES)

    def skip(self, *names: str) -> None:
        """Marks tensors, or their prefixes, that text serving does not need. Any other unused tensor is an error."""
        self.declared.skipped_prefixes += [f"{self.prefix}{name}." for name in names]

    def tensor(self, name: str, *shape: Size, rows: range | None = None) -> Tensor:
        if self._is_quantized(name, shape):
            return self.dense_matrix(name.removesuffix(".weight"), *shape)
        return self._read(name, shape, Kind.FLOAT, self.dtype, rows)

    def float32(self, name: str, *shape: Size) -> Tensor:
        return self._read(name, shape, Kind.FLOAT, torch.float32)

    def tensor_or_float32(self, name: str, *shape: int) -> Tensor:
        """Loads a tensor in the model's dtype, or in float32 if it is stored so."""
        if self._is_quantized(name, shape):
            return self.tensor(name, *shape)
        return self._read(name, shape, Kind.FLOAT, None)

    def indices(self, name: str, *shape: int) -> Tensor:
        return self._read(name, shape, Kind.INDEX, torch.int32)

    def matrix(self, name: str, outputs: Size, inputs: Size, routed_expert: bool = False) -> Weight:
        """Loads a projection's weight, which stays quantized if it is stored so."""
        stored = self._format_of(name, outputs, inputs, routed_expert)
        if not stored:
            return self._read(f"{name}.weight", (outputs, inputs), Kind.FLOAT, self.dtype)
        return self._quantized(stored, name, outputs, inputs)

    def expert_stack(self, name: str, experts: int, ids: range, outputs: int, inputs: int) -> Weight:
        """Loads the experts `ids` from one tensor that holds all of a layer's."""
        layer = name.removesuffix(".weight")
        stored = self._format_of(layer, outputs, inputs, True, (experts,)) if layer != name else None
        if not stored:
            return self.tensor(name, experts, outputs, inputs, rows=ids)
        return stack([self._quantized(stored, layer, outputs, inputs, (experts,), expert) for expert in ids])

    def dense_matrix(self, name: str, outputs: Size, inputs: Size) -> Tensor:
        """Loads a projection's weight in the model's dtype, however it is stored."""
        weight = self.matrix(name, outputs, inputs)
        if isinstance(weight, Tensor):
            return weight
        if weight.values.is_meta:
            matrix = torch.empty(weight.shape, dtype=self.dtype, device=self.device)
        else:
            matrix = dense(weight, self.dtype)
        self.declared.weight_bytes += matrix.nbytes - weight.nbytes
        return matrix

    def _is_quantized(self, name: str, shape: Sequence[Size]) -> bool:
        """Some checkpoints quantize the embedding, the LM head or a MoE gate, whose kernels need it dequantized."""
        if not self.source.shapes or len(shape) != 2 or not name.endswith(".weight"):
            return False
        return self._format_of(name.removesuffix(".weight"), shape[0], shape[1]) is not None

    def _format_of(
        self, name: str, outputs: Size, inputs: Size, routed_expert: bool = False, stacked: Shape = ()
    ) -> WeightFormat | None:
        if not self.quantization:
            return None
        shape = *stacked, total(outputs), total(inputs)
        return self.quantization.format_of(self.prefix + name, shape, routed_expert, self.source.shapes)

    def _quantized(
        self,
        stored: WeightFormat,
        name: str,
        outputs: Size,
        inputs: Size,
        stacked: Shape = (),
        expert: int = 0,
    ) -> Quantized:
        """With `stacked`, each tensor has that first dimension, of which `expert` is read."""
        assert self.quantization
        if stored.encoding in (Encoding.FP8, Encoding.FP4):
            require_fp8(self.device, f"a checkpoint with {stored.encoding.name} weights")
        tensors, rows = {}, range(expert, expert + 1) if stacked else None
        for part, (shape, kind) in stored.tensors(total(outputs), total(inputs)).items():
            shape, found = (*stacked, *shape), self.stored_shape(f"{name}.{part}")
            if "scale" in part and found is not None and same_but_for_ones(found, shape):
                shape = found
            tensor = self.source.read(f"{self.prefix}{name}.{part}", shape, kind, rows)
            tensors[part] = tensor[0] if stacked else tensor
        weight = stored.load(tensors, outputs, inputs, self.dtype, self.device)
        if self.act_quant and self.quantization.can_run_w8a8(stored):
            weight = with_act_quant(weight, self.act_quant)
            if self.fp8.moe_backend != "auto":
                weight = replace(weight, moe_backend=self.fp8.moe_backend)
        elif stored.encoding is Encoding.FP4:
            weight = replace(weight, act_quant=self.act_quant)
        self.declared.weight_bytes += weight.nbytes
        return in_fp8_format(weight, fp8_dtype(self.device))

    def paged_state(
        self,
        name: str,
        heads: Split | None,
        width: int,
        tokens_per_entry: int = 1,
        fp8: bool = False,
        rope_dim: int = 0,
    ) -> StateKey:
        """Declares a paged cache, which is replicated across TP ranks without `heads`.

        With `fp8` its entries are packed with their scales, and their last `rope_dim` channels keep 16 bits.
        """
        count, first = (None, 0) if heads is None else (len(heads), heads.first)
        if fp8:
            require_fp8(self.device, "cache.dtype: fp8" if self.fp8.cache else "fp8_products")
        width, dtype = (packed_width(width, rope_dim), PACKED) if fp8 else (width, self._dtype_name)
        return self._add_layer(PagedState(name, (), count, width, dtype, tokens_per_entry, first))

    def ring_state(self, name: str, length: int, width: int) -> StateKey:
        """Declares a ring buffer, with extra rows so that rejected drafts overwrite no row that is still needed."""
        return self._add_layer(
            RingState(name, (), length + self.speculation.ring_slack, width, self._dtype_name)
        )

    @property
    def _dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def _add_layer(self, new: State) -> StateKey:
        state = self.declared.states.get(new.name, new)
        assert replace(state, layers=()) == new, f"layers disagree about the state {new.name}"
        self.declared.states[new.name] = replace(state, layers=(*state.layers, self.layer))
        return StateKey(new.name, len(state.layers))

    def _read(
        self,
        name: str,
        shape: tuple[Size, ...],
        kind: Kind,
        dtype: torch.dtype | None,
        rows: range | None = None,
    ) -> Tensor:
        stored = self.source.read(self.prefix + name, tuple(map(total, shape)), kind, rows)
        dtype = dtype or (torch.float32 if stored.dtype == torch.float32 else self.dtype)
        tensor = copy_shard(stored, shape if rows is None else (len(rows), *shape[1:]), dtype, self.device)
        self.declared.weight_bytes += tensor.nbytes
        return tensor
