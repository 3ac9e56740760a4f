"""Programmatic dependent launch (PDL): from Hopper on, a kernel launches while its predecessor still runs.

A small decode step is hundreds of kernels of a few microseconds, so the gaps between them count.
"""

import functools

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

_SUPPORTED = tl.constexpr(not triton.knobs.runtime.interpret and cuda_capability_geq(9))
_LINE_BYTES = tl.constexpr(128)


def pdl_kernel(kernel: triton.JITFunction) -> triton.JITFunction:
    """Launches the kernel with PDL. It may only `prefetch_l2` until it has called `pdl_wait`."""
    if _SUPPORTED:
        kernel.run = functools.partial(kernel.run, launch_pdl=True)
    return kernel


@triton.jit
def pdl_wait() -> None:
    """Waits until all earlier kernels have ended (griddepcontrol.wait), then lets the next kernel launch."""
    if _SUPPORTED:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()  # any sooner, and waiting kernels would crowd out the running one


@triton.jit
def prefetch_l2(rows: tl.tensor, LENGTH: tl.constexpr) -> None:
    """Starts to bring weights into the L2 cache. rows: [count, 1] pointers to LENGTH values each."""
    if _SUPPORTED:
        STEP: tl.constexpr = _LINE_BYTES * 8 // rows.dtype.element_ty.primitive_bitwidth
        steps = tl.arange(0, triton.next_power_of_2((LENGTH + STEP - 1) // STEP))[None, :] * STEP
        lines = (rows + tl.minimum(steps, LENGTH - 1)).to(tl.int64)
        tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [lines], tl.int32, False, 1)
