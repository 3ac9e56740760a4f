"""Keeps Python's garbage collector from scanning large imports."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def freeze_gc_after() -> Iterator[None]:
    """Disables the collector in the block, then freezes what the block made, which must live as long as the process."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
