"""Compiles the C kernels for this machine's vector instructions, and calls them."""

import ctypes
import functools
import hashlib
import logging
import os
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

log = logging.getLogger(__name__)

_COMPILE = ["cc", "-O3", "-march=native", "-ffp-contract=off", "-fno-trapping-math", "-fopenmp", "-fPIC"]
_SOURCES = sorted(Path(__file__).parent.glob("*.[ch]"))
_IS_BF16 = {torch.float32: 0, torch.bfloat16: 1}


class _Floats(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("is_bf16", ctypes.c_int64))


def takes(*tensors: Tensor) -> bool:
    """Whether the kernels can read these floating-point tensors."""
    return all(tensor.dtype in _IS_BF16 for tensor in tensors)


def call(name: str, *arguments: Tensor | int | float | None) -> None:
    """Passes a floating-point tensor or None as `Floats`, another as a pointer, and numbers in 64 bits.

    The number of threads follows as the last argument.
    """
    getattr(load_library(), name)(*map(_to_c, arguments), ctypes.c_int64(torch.get_num_threads()))


def can_use_amx() -> bool:
    """Whether the kernels have AMX code, and Linux lets this process run it."""
    library = load_library()
    return bool(library and library.built_for_amx() and torch.cpu._init_amx())


def instruction_set() -> str:
    """Names the instructions that decide how the kernels round."""
    library = load_library()
    assert library
    library.instruction_set.restype = ctypes.c_char_p
    return str(library.instruction_set().decode()) + " and AMX" * can_use_amx()


def _to_c(value: Tensor | int | float | None) -> object:
    if isinstance(value, int):
        return ctypes.c_int64(value)
    if isinstance(value, float):
        return ctypes.c_double(value)
    if value is None:
        return _Floats()
    is_bf16 = _IS_BF16.get(value.dtype)
    return ctypes.c_void_p(value.data_ptr()) if is_bf16 is None else _Floats(value.data_ptr(), is_bf16)


@functools.cache
def load_library() -> ctypes.CDLL | None:
    """None without a compiler. Compiling takes seconds, so the result is cached where that is possible."""
    try:
        macros = _run_compiler("-dM", "-E", "-xc", os.devnull)  # these name the compiler and the instructions
        key = hashlib.sha256(b"".join([macros, str(_COMPILE).encode(), *map(Path.read_bytes, _SOURCES)]))
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 (never raises)
        cached = Path(home, "crossfeed", f"cpu_kernels-{key.hexdigest()[:16]}.so")
        with suppress(OSError):
            return ctypes.CDLL(str(cached))
        with suppress(OSError):
            cached.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=cached.parent) as folder:
                return ctypes.CDLL(str(_build(folder).replace(cached)))
        with tempfile.TemporaryDirectory() as folder:
            return ctypes.CDLL(str(_build(folder)))
    except (OSError, subprocess.CalledProcessError) as error:
        log.warning("the CPU will be slower, since its kernels could not be built with `cc`: %s", error)
        return None


def _build(folder: str) -> Path:
    built = Path(folder, "cpu_kernels.so")
    # As one translation unit, since the intrinsics' header takes longer to parse than a kernel to compile.
    includes = (word for path in _SOURCES if path.suffix == ".c" for word in ("-include", path))
    _run_compiler("-shared", *includes, "-xc", os.devnull, "-lm", "-o", built)
    return built


def _run_compiler(*arguments: str | Path) -> bytes:
    return subprocess.run([*_COMPILE, *arguments], check=True, capture_output=True).stdout
