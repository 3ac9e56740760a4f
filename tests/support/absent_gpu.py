"""The GPU path without a GPU: tensors have shapes only, and a kernel is compiled for a card but not run.

Use it in a process of its own, in which Triton's interpreter is off.
"""

import functools
import hashlib
import re
import subprocess
import tempfile
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from crossfeed.models.platform import CUDA, Platform
from crossfeed.workers.native.runner.copies import Copier, Download

META = torch.device("meta")


class Card(NamedTuple):
    target: GPUTarget
    shared_bytes: int  # the most that one program may have


CARDS = {
    "hopper": Card(GPUTarget("cuda", 90, 32), 227 * 1024),
    "blackwell": Card(GPUTarget("cuda", 100, 32), 227 * 1024),
    "ampere": Card(GPUTarget("cuda", 80, 32), 163 * 1024),
    "ada": Card(GPUTarget("cuda", 89, 32), 99 * 1024),
    "gfx942": Card(GPUTarget("hip", "gfx942", 64), 64 * 1024),
    "gfx950": Card(GPUTarget("hip", "gfx950", 64), 160 * 1024),
}


class _Absent(Platform):
    device = META


ABSENT = _Absent(**vars(CUDA))


class Resources(NamedTuple):
    registers: int
    stack_bytes: int  # spilled registers, but a sine or cosine takes 32 by itself
    shared_bytes: int
    products: str  # the matrix instruction and its operands' type, such as wgmma.e4m3
    code: str  # a digest of the machine code


@dataclass(frozen=True)
class Variant:
    """What Triton compiles once: a kernel, with its constants, types and alignments."""

    kernel: JITFunction
    arguments: tuple
    keywords: dict

    @property
    def name(self):
        return f"{self.kernel.module.partition('.triton.')[2]}.{self.kernel.__name__}"

    def __str__(self):
        arguments = [a.dtype if torch.is_tensor(a) else a for a in self.arguments]
        return f"{self.name} with {arguments} and {self.keywords}"

    @functools.cached_property
    def compiled(self):
        with triton.knobs.runtime.scope():
            triton.knobs.runtime.jit_cache_hook = None
            compiled = _run(self.kernel, *self.arguments, grid=None, warmup=True, **self.keywords)
        self.kernel.device_caches.clear()  # or its next launch would go unnoticed
        return compiled

    def resources(self):
        if "cubin" not in self.compiled.asm:  # the other figures take NVIDIA's tools
            return Resources(None, None, self.compiled.metadata.shared, None, None)
        usage, code = self._dump("--dump-resource-usage"), self._dump("--dump-sass")
        registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
        products = re.findall(r"\b(wgmma|mma)\.\S*?\.f32\.(\w+)\.", self.compiled.asm["ptx"])
        return Resources(
            int(registers),
            int(stack),
            self.compiled.metadata.shared,
            " ".join(sorted({".".join(product) for product in products})),
            hashlib.sha256("".join(re.findall(r"/\* 0x(\w+) \*/", code)).encode()).hexdigest()[:8],
        )

    def _dump(self, what):
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(self.compiled.asm["cubin"])
            file.flush()
            return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, what, file.name], text=True)


_run = JITFunction.run


def install(card=CARDS["hopper"]):
    """From now on, meta tensors take the GPU's path. Returns a dict, which gathers each variant that is launched."""
    variants, keys = {}, []

    def note_key(key, **_):
        keys.append(key)
        return True  # which tells Triton not to compile

    def run(kernel, *arguments, grid, warmup, **keywords):
        assert all(0 < count < limit for count, limit in zip(grid, (2**31, 2**16, 2**16), strict=False)), grid
        _run(kernel, *arguments, grid=grid, warmup=True, **keywords)
        variants.setdefault((kernel, keys.pop()), Variant(kernel, arguments, keywords))

    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: card.target,
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )
    if card.target.backend == "hip":
        torch.version.hip = "7.0"
    triton.knobs.runtime.jit_cache_hook = note_key
    JITFunction.run = run
    torch.Tensor.is_cuda = torch.Tensor.is_meta
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.Tensor.pin_memory = lambda tensor: tensor
    Copier.download = lambda copier, *tensors: Download([], None)
    return variants
