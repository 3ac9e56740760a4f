"""The memory behind a model's declared state."""

import torch
from torch import Tensor

from crossfeed.core.state import ITEM_BYTES, PagedState, PageLayout
from crossfeed.models.batch import StateKey


class StatePool:
    """One buffer of pages, with a view for each layer. A scratch page follows the last, for padding."""

    def __init__(self, layout: PageLayout, pages: int, device: torch.device) -> None:
        self.layout = layout
        self.pages = pages
        # Left uninitialised: host memory then costs nothing until a page is first used.
        self.memory = torch.empty((pages + 1) * layout.page_bytes, dtype=torch.uint8, device=device)
        self.memory[pages * layout.page_bytes :].zero_()
        self.views = {
            StateKey(state.name, layer): view
            for state in layout.states
            for layer, view in enumerate(self._view(state))
        }

    @property
    def scratch_page(self) -> int:
        return self.pages

    def _view(self, state: PagedState) -> Tensor:
        """[layers, pages + 1, heads, page_size, width]"""
        layout, item = self.layout, ITEM_BYTES[state.dtype]
        head_stride = layout.head_bytes // item if state.heads else 0
        return self.memory.view(getattr(torch, state.dtype)).as_strided(
            size=(state.layers, self.pages + 1, state.heads or 1, layout.page_size, state.width),
            stride=(layout.page_size * state.width, layout.page_bytes // item, head_stride, state.width, 1),
            storage_offset=layout.offset(state) // item,
        )
