"""A loaded model as a list of buffers and the structure around them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from crossfeed.core.errors import SetupError
from crossfeed.models.builder import Declarations
from crossfeed.models.model import LoadedModel
from crossfeed.models.parallel import AllToAll
from crossfeed.models.parallel.parallel_state import ParallelState
from crossfeed.workers.native.weights.pickling import (
    Flattened,
    TensorView,
    address_of,
    as_bytes,
    flatten,
    unflatten,
)

Load = Callable[[Declarations], LoadedModel]


class Communicators(NamedTuple):
    """What a model is built on besides its weights. It belongs to one process and one set of process groups."""

    all_to_all: AllToAll
    parallel: ParallelState

    @property
    def by_name(self) -> Mapping[str, object]:
        return {"all_to_all": self.all_to_all, "tp": self.parallel.tp.group, "cp": self.parallel.cp.group}


class ModelPart(NamedTuple):
    """A decoder layer or, last, all that is outside them."""

    buffers: list[int]  # indices into the model's
    views: list[TensorView]


@dataclass(frozen=True)
class FlatModel:
    structure: bytes  # as it was after loading
    buffers: list[Tensor]
    parts: list[ModelPart]
    counters: frozenset[int]  # the buffers that steps write: the expert counts

    @property
    def weights(self) -> dict[int, Tensor]:
        """The buffers that have bytes and that no step writes, by index."""
        return {
            index: buffer
            for index, buffer in enumerate(self.buffers)
            if buffer.numel() and index not in self.counters
        }

    def build(self, communicators: Communicators) -> LoadedModel:
        """Returns a model on these same buffers."""
        for index in self.counters:
            self.buffers[index].zero_()
        model: LoadedModel = unflatten(self.structure, self.buffers, communicators.by_name)
        return model

    def overwrite(self, load: Load, declared: Declarations, communicators: Communicators) -> None:
        """Loads other weights into the same buffers, so CUDA graphs stay valid.

        Each layer is built as at a start, copied and dropped, so the device needs no room for a second model.
        """
        parts = iter(self.parts)

        def copy_layer(sublayers: Sequence[Any]) -> list[Any]:
            self._copy(next(parts), flatten(sublayers, communicators.by_name))
            declared.expert_layers.clear()
            declared.idle_moe_forwards.clear()
            return []

        declared.on_layer = copy_layer
        rest = _outside_layers(load(declared))
        self._copy(next(parts), flatten(rest, communicators.by_name))

    def _copy(self, part: ModelPart, new: Flattened) -> None:
        targets = [as_bytes(self.buffers[index]) for index in part.buffers]
        sources = [as_bytes(buffer) for buffer in new.buffers]
        if new.views != part.views or [*map(len, sources)] != [*map(len, targets)]:
            raise SetupError(
                "the new weights do not fit the old ones' tensors, as they are stored in another format or precision"
            )
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)


def load_flat(
    load: Load, declared: Declarations, communicators: Communicators
) -> tuple[LoadedModel, FlatModel | str]:
    """Returns the model, and its flat form or why it has none. It serves either way."""
    layers: list[Sequence[Any]] = []

    def note_layer(sublayers: Sequence[Any]) -> list[Any]:
        layers.append(sublayers)
        return list(sublayers)

    declared.on_layer = note_layer
    model, named = load(declared), communicators.by_name
    try:
        whole = flatten(model, named)
        parts = [flatten(layer, named) for layer in layers]
        parts.append(flatten(_outside_layers(model), named, (each for layer in layers for each in layer)))
    except Exception as error:  # a library's object may raise anything
        return model, f"the model's layers cannot be pickled: {error}"
    indices = {address_of(buffer): index for index, buffer in enumerate(whole.buffers)}
    if {address_of(buffer) for part in parts for buffer in part.buffers} != indices.keys():
        return model, "the model has tensors that its network does not hold"
    return model, FlatModel(
        whole.structure,
        whole.buffers,
        [ModelPart([indices[address_of(buffer)] for buffer in part.buffers], part.views) for part in parts],
        frozenset(indices[address_of(layer.counts)] for layer in model.expert_layers),
    )


def _outside_layers(model: LoadedModel) -> tuple[object, ...]:
    drafter = model.drafter
    return (
        (model.network, drafter.network, drafter.first_state, drafter.block) if drafter else (model.network,)
    )
