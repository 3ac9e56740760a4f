"""Python's garbage collector, which large imports keep busy for nothing."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def freeze_gc_after() -> Iterator[None]:
    """What the block makes lives as long as the process, so it is not searched for garbage, now or later."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
