"""Compiles kernels in parallel before the warm-up. JIT compilation at first launch would be serial."""

import os
import threading
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch
import triton
from torch import Tensor
from triton.runtime.jit import JITCallable

_MAX_THREADS = 8  # part of a compilation holds the GIL, and the node's other ranks compile too
_PLAIN = {int, float, bool, str, type(None)}


@contextmanager
def compiling_only() -> Iterator[None]:
    """Turns kernel launches into asynchronous compilations, and waits for all of them on exit.

    What a kernel should have written is zero, so torch can still index with it. No other thread may launch one.
    Each is loaded at its first real launch: in Triton 3.6, threads that load kernels get each other's launchers.
    """
    launches: set[Hashable] = set()

    def start(kernel: triton.JITFunction, grid: object, /, *arguments: object, **keywords: object) -> None:
        # Asking Triton about a kernel that it is still compiling is slow, and every layer would ask again.
        launch = id(kernel), _launch_key((*arguments, *keywords, *keywords.values()))
        if launch not in launches:
            launches.add(launch)
            kernel.run(*arguments, grid=grid, warmup=True, **keywords)

    with (
        ThreadPoolExecutor(min(_MAX_THREADS, len(os.sched_getaffinity(0)))) as threads,
        mock.patch.object(JITCallable, "parse", _with_lock(JITCallable.parse)),
        triton.AsyncCompileMode(threads),
        mock.patch.object(triton.JITFunction, "__getitem__", lambda *launch: partial(start, *launch)),
        mock.patch.multiple(torch, empty=_zeroing(torch.empty), empty_like=_zeroing(torch.empty_like)),
        mock.patch.object(Tensor, "new_empty", _zeroing(Tensor.new_empty)),
    ):
        yield


def _with_lock(parse: Callable[[JITCallable], object]) -> Callable[[JITCallable], object]:
    """Serialises `parse`: in some releases of Python, two threads that parse at once can raise a SystemError."""
    lock = threading.Lock()

    def locked(function: JITCallable) -> object:
        with lock:
            return parse(function)

    return locked


def _launch_key(argument: object) -> Hashable:
    """A cheap key for a launch. A collision does no harm: the second variant compiles when it really runs."""
    if isinstance(argument, tuple):
        return tuple([each if type(each) in _PLAIN else _launch_key(each) for each in argument])
    if isinstance(argument, Tensor):
        return argument.dtype
    return argument if isinstance(argument, Hashable) else type(argument)


def _zeroing(allocate: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A patch, since a TorchFunctionMode would slow every other call of torch."""
    return lambda *arguments, **keywords: allocate(*arguments, **keywords).zero_()
