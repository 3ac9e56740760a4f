"""Chooses between a plain torch function and its Triton twin."""

import functools
import importlib
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar, cast

from torch import Tensor

P = ParamSpec("P")
R = TypeVar("R")


def triton_on_gpu(plain: Callable[Concatenate[Tensor, P], R]) -> Callable[Concatenate[Tensor, P], R]:
    """Calls `triton.<module>.<name>` in place of `<module>.<name>` when the first argument is on a GPU."""
    package, _, module = plain.__module__.rpartition(".")

    @functools.cache
    def fast() -> Callable[Concatenate[Tensor, P], R]:
        twin = getattr(importlib.import_module(f"{package}.triton.{module}"), plain.__name__)
        return cast(Callable[Concatenate[Tensor, P], R], twin)

    @functools.wraps(plain)
    def choose(first: Tensor, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return (fast() if first.is_cuda else plain)(first, *args, **kwargs)

    return choose
