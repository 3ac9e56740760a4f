"""Dispatches to a kernel's torch reference implementation, or to its Triton, C or batch-invariant version."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Concatenate, ParamSpec, Protocol, TypeVar, cast

from torch import Tensor

from crossfeed.models.kernels.batch_invariance import MODE
from crossfeed.models.kernels.cpu.library import load_library


class OnDevice(Protocol):
    @property
    def is_cuda(self) -> bool: ...


X = TypeVar("X", bound=OnDevice)
P = ParamSpec("P")
R = TypeVar("R")


def dispatch_by_device(reference: Callable[Concatenate[X, P], R]) -> Callable[Concatenate[X, P], R]:
    """Calls `triton.<module>.<name>` in place of `<module>.<name>` when the first argument is on a GPU.

    On a CPU it first tries `cpu.<module>.<name>`, and in batch-invariant mode, `invariant.<module>.<name>` before that.
    """
    package, _, module = reference.__module__.rpartition(".")

    @functools.cache
    def load_triton() -> Callable[Concatenate[X, P], R]:
        kernel = getattr(importlib.import_module(f"{package}.triton.{module}"), reference.__name__)
        return cast(Callable[Concatenate[X, P], R], kernel)

    load_c, load_invariant = _loader("cpu", reference), _loader("invariant", reference)

    @functools.wraps(reference)
    def dispatch(first: X, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if first.is_cuda:
            return load_triton()(first, *args, **kwargs)
        if MODE.is_on and (invariant := load_invariant()):
            return invariant(first, *args, **kwargs)
        kernel = load_c() if isinstance(first, Tensor) and first.is_cpu else None
        result = kernel(first, *args, **kwargs) if kernel and load_library() else None
        return reference(first, *args, **kwargs) if result is None else result

    return dispatch


def dispatch_by_mode(default: Callable[P, R]) -> Callable[P, R]:
    """Calls `invariant.<module>.<name>` in place of `<module>.<name>` in batch-invariant mode.

    When the first argument is on a GPU, it first tries `triton.<module>.<name>`.
    """
    load_invariant, load_triton = _loader("invariant", default), _loader("triton", default)

    @functools.wraps(default)
    def dispatch(*args: P.args, **kwargs: P.kwargs) -> R:
        if not MODE.is_on:
            return default(*args, **kwargs)
        is_cuda = isinstance(args[0], Tensor) and args[0].is_cuda
        chosen = (load_triton() if is_cuda else None) or load_invariant()
        assert chosen, f"{default.__name__} has no batch-invariant version"
        return chosen(*args, **kwargs)

    return dispatch


def _loader(folder: str, function: Callable[P, R]) -> Callable[[], Callable[P, R] | None]:
    """Returns a cached look-up of the function's version in `folder`, if it has one."""
    package, _, module = function.__module__.rpartition(".")

    @functools.cache
    def load() -> Callable[P, R] | None:
        if importlib.util.find_spec(path := f"{package}.{folder}.{module}") is None:
            return None
        found = getattr(importlib.import_module(path), function.__name__, None)
        # The module may only have imported the dispatcher, to call it.
        return None if getattr(found, "__wrapped__", None) is function else found

    return load
