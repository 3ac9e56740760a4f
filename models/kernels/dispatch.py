"""Dispatches to a kernel's torch reference implementation or to its Triton version."""

import functools
import importlib
from collections.abc import Callable
from typing import Concatenate, ParamSpec, Protocol, TypeVar, cast


class OnDevice(Protocol):
    @property
    def is_cuda(self) -> bool: ...


X = TypeVar("X", bound=OnDevice)
P = ParamSpec("P")
R = TypeVar("R")


def triton_on_gpu(reference: Callable[Concatenate[X, P], R]) -> Callable[Concatenate[X, P], R]:
    """Calls `triton.<module>.<name>` in place of `<module>.<name>` when the first argument is on a GPU."""
    package, _, module = reference.__module__.rpartition(".")

    @functools.cache
    def load_triton() -> Callable[Concatenate[X, P], R]:
        kernel = getattr(importlib.import_module(f"{package}.triton.{module}"), reference.__name__)
        return cast(Callable[Concatenate[X, P], R], kernel)

    @functools.wraps(reference)
    def dispatch(first: X, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return (load_triton() if first.is_cuda else reference)(first, *args, **kwargs)

    return dispatch
