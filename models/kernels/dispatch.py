"""Dispatches to a kernel's torch reference implementation, or to its Triton or C version."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Concatenate, ParamSpec, Protocol, TypeVar, cast

from torch import Tensor

from crossfeed.models.kernels.cpu.library import load_library


class OnDevice(Protocol):
    @property
    def is_cuda(self) -> bool: ...


X = TypeVar("X", bound=OnDevice)
P = ParamSpec("P")
R = TypeVar("R")


def dispatch_by_device(reference: Callable[Concatenate[X, P], R]) -> Callable[Concatenate[X, P], R]:
    """Calls `triton.<module>.<name>` in place of `<module>.<name>` when the first argument is on a GPU.

    On a CPU it first tries `cpu.<module>.<name>`, if there is one.
    """
    package, _, module = reference.__module__.rpartition(".")

    @functools.cache
    def load_triton() -> Callable[Concatenate[X, P], R]:
        kernel = getattr(importlib.import_module(f"{package}.triton.{module}"), reference.__name__)
        return cast(Callable[Concatenate[X, P], R], kernel)

    @functools.cache
    def load_c() -> Callable[Concatenate[X, P], R | None] | None:
        if importlib.util.find_spec(path := f"{package}.cpu.{module}") is None:
            return None
        return getattr(importlib.import_module(path), reference.__name__, None)

    @functools.wraps(reference)
    def dispatch(first: X, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if first.is_cuda:
            return load_triton()(first, *args, **kwargs)
        kernel = load_c() if isinstance(first, Tensor) and first.is_cpu else None
        result = kernel(first, *args, **kwargs) if kernel and load_library() else None
        return reference(first, *args, **kwargs) if result is None else result

    return dispatch
