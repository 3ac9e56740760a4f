"""How layers get their weights and declare their state.

A layer asks for each tensor by its published name as it is built. Building on the meta device
therefore lists what a checkpoint must hold, and how much memory a rank needs, without reading it.
A size may be a `Split` from `build.shards`, and then only that part of the tensor is read.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch
from torch import Tensor

from crossfeed.core.kv_cache.state_layout import FP8, PagedState, RingState, State
from crossfeed.core.model_options import ExpertOptions, Fp8Options
from crossfeed.core.scheduler.speculation import SpeculativeConfig
from crossfeed.models.batch import StateKey
from crossfeed.models.kernels.fp8_gemm import with_fp8_inputs
from crossfeed.models.parallel import AllToAll
from crossfeed.models.parallel.expert_layer import ExpertLayer
from crossfeed.models.parallel.parallel_state import ParallelState, TPGroup
from crossfeed.models.platform import fp8_dtype, require_fp8
from crossfeed.models.quantization.quantized import Quantized, Weight, in_fp8_format
from crossfeed.models.quantization.storage import SCALE, Kind, QuantizationConfig, TensorSource
from crossfeed.models.split import Size, Split, in_blocks, total
from crossfeed.models.upload import fill

_READ_AS_BYTES = (torch.int8, torch.uint8, torch.float8_e8m0fnu)  # a numeric cast would ruin these


class EmbedAndHead(Protocol):
    """A model's embedding and head."""

    def embed(self, token_ids: Tensor) -> Tensor: ...

    def head(self, hidden: Tensor) -> Tensor: ...


@dataclass
class Declarations:
    """What the layers built so far have said about themselves."""

    weight_bytes: int = 0
    states: dict[str, State] = field(default_factory=dict)
    idle_moe_forwards: list[Callable[[tuple[int, ...]], None]] = field(default_factory=list)
    expert_layers: list[ExpertLayer] = field(default_factory=list)
    skipped_prefixes: list[str] = field(default_factory=list)
    vocabulary: EmbedAndHead | None = None


@dataclass(frozen=True)
class Builder:
    """A position among a checkpoint's names: `build / "model" / "norm"`."""

    source: TensorSource
    quantization: QuantizationConfig | None
    dtype: torch.dtype
    device: torch.device
    all_to_all: AllToAll
    declared: Declarations
    parallel: ParallelState
    expert_settings: ExpertOptions
    fp8: Fp8Options
    speculation: SpeculativeConfig
    taps: tuple[
        int, ...
    ]  # the layers whose inputs a draft model takes, in order. One past the last is its output.
    prefix: str = ""
    layer: int = 0

    def __truediv__(self, name: str | int) -> "Builder":
        return replace(self, prefix=f"{self.prefix}{name}.")

    @property
    def shards(self) -> TPGroup:
        return self.parallel.tp

    @property
    def vocabulary(self) -> EmbedAndHead:
        """For a draft model to share."""
        assert self.declared.vocabulary is not None
        return self.declared.vocabulary

    def layers(self, count: int) -> Iterator["Builder"]:
        """The position of each layer in this rank's stage."""
        return (replace(self / number, layer=number) for number in self.parallel.layers(count))

    def stored_shape(self, name: str) -> tuple[int, ...] | None:
        """None if the checkpoint lacks the tensor, or is not at hand."""
        return (self.source.shapes or {}).get(self.prefix + name)

    def skip(self, *names: str) -> None:
        """Tensors under these names are not needed to serve text. Any other that is not asked for is an error."""
        self.declared.skipped_prefixes += [f"{self.prefix}{name}." for name in names]

    def tensor(self, name: str, *shape: Size, rows: range | None = None) -> Tensor:
        return self._read(name, shape, Kind.FLOAT, self.dtype, rows)

    def float32(self, name: str, *shape: Size) -> Tensor:
        return self._read(name, shape, Kind.FLOAT, torch.float32)

    def unrounded(self, name: str, *shape: int) -> Tensor:
        """In the model's dtype, unless it is stored in float32."""
        return self._read(name, shape, Kind.FLOAT, None)

    def indices(self, name: str, *shape: int) -> Tensor:
        return self._read(name, shape, Kind.INDEX, torch.int32)

    def matrix(self, name: str, outputs: Size, inputs: Size, routed_expert: bool = False) -> Weight:
        """A projection's weight, which stays quantised if it is stored so."""
        stored = self.quantization and self.quantization.format_of(
            self.prefix + name, self.source, routed_expert
        )
        if not stored:
            return self.tensor(f"{name}.weight", outputs, inputs)
        require_fp8(self.device, "a quantised checkpoint")
        # FP4 is for routed experts, whose matrices are not split.
        shape = (outputs, total(inputs) // 2 if stored.values is Kind.FP4_PAIRS else inputs)
        row_blocks, height = in_blocks(outputs, stored.block[0])
        column_blocks, width = in_blocks(inputs, stored.block[1])
        weight = Quantized(
            self._read(f"{name}.weight", shape, stored.values, torch.float8_e4m3fn),
            self._read(f"{name}.{SCALE}", (row_blocks, column_blocks), stored.scales, torch.float32),
            (height, width),
        )
        if self.fp8.products and self.quantization and stored.values is Kind.FP8:
            self.declared.weight_bytes -= weight.scales.nbytes
            weight = with_fp8_inputs(weight, self.quantization.has_power_of_two_scales)
            self.declared.weight_bytes += weight.scales.nbytes
        return in_fp8_format(weight, fp8_dtype(self.device))

    def paged_state(
        self, name: str, heads: Split | None, width: int, tokens_per_entry: int = 1, may_round: bool = False
    ) -> StateKey:
        """Without `heads`, every shard holds all of it. With `may_round`, an FP8 cache holds it in FP8."""
        count, first = (None, 0) if heads is None else (len(heads), heads.first)
        dtype = FP8 if may_round and self.fp8.cache else self._dtype_name
        if dtype == FP8:
            require_fp8(self.device, "cache.dtype: fp8")
        return self._add_layer(PagedState(name, (), count, width, dtype, tokens_per_entry, first))

    def ring_state(self, name: str, length: int, width: int) -> StateKey:
        """It is longer than asked if drafts, which may be rejected, would overwrite rows that are still needed."""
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
        splits = {dim: size for dim, size in enumerate(shape) if isinstance(size, Split)}
        stored = self.source.read(self.prefix + name, tuple(map(total, shape)), kind, rows)
        dtype = dtype or (torch.float32 if stored.dtype == torch.float32 else self.dtype)
        if stored.dtype in _READ_AS_BYTES and kind is not Kind.FLOAT:
            stored, dtype = stored.view(torch.uint8), torch.uint8
        held = [len(splits[dim]) if dim in splits else size for dim, size in enumerate(stored.shape)]
        tensor = torch.empty(held, dtype=dtype, device=self.device)
        self.declared.weight_bytes += tensor.nbytes
        if tensor.is_meta:
            return tensor
        for dim, split in splits.items():
            stored = split.take(stored, dim)
        return fill(tensor, stored)  # a copy, so that no file stays mapped
