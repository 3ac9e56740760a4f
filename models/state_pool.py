"""The memory of the KV cache and the ring buffers."""

import torch
from torch import Tensor

from crossfeed.core.kv_cache.state_layout import ITEM_BYTES, RingState, State, StateLayout
from crossfeed.models.batch import StateKey


class StatePool:
    """One buffer, with a view for each layer: the pages, a scratch page for padding, then the ring buffers."""

    def __init__(self, layout: StateLayout, pages: int, device: torch.device, rings: int = 0) -> None:
        self.layout = layout
        self.pages = self.scratch_page = pages
        self.rings_offset = (pages + 1) * layout.page_bytes
        # Left uninitialised: host memory then costs nothing until it is first used.
        self.memory = torch.empty(
            self.rings_offset + rings * layout.ring_bytes, dtype=torch.uint8, device=device
        )
        self.clear_scratch_page()
        self.rings = self.memory[self.rings_offset :].view(rings, layout.ring_bytes)
        self.views = {
            StateKey(state.name, layer): view
            for state in layout.states
            for layer, view in enumerate(self._view(state))
        }

    def clear_scratch_page(self) -> None:
        self.memory[self.scratch_page * self.layout.page_bytes : self.rings_offset].zero_()

    def _view(self, state: State) -> Tensor:
        """[layers, rings, length, width], or [layers, pages + 1, heads, entries, width]"""
        layout, item, rows = self.layout, ITEM_BYTES[state.dtype], self.layout.rows(state)
        if isinstance(state, RingState):
            start, counts, byte_strides = self.rings_offset, [len(self.rings)], [layout.ring_bytes]
        else:
            start, counts = 0, [self.pages + 1, state.heads or 1]
            byte_strides = [layout.page_bytes, layout.head_bytes if state.heads else 0]
        return self.memory.view(getattr(torch, state.dtype)).as_strided(
            size=(len(state.layers), *counts, rows, state.width),
            stride=(rows * state.width, *(stride // item for stride in byte_strides), state.width, 1),
            storage_offset=(start + layout.offset(state)) // item,
        )
