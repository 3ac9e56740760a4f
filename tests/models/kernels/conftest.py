"""Each test runs on the GPU if there is one, and otherwise under Triton's interpreter."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.models.kernels.harness import KernelHarness

ON_GPU = torch.cuda.is_available()

_GPU = [
    pytest.param(KernelHarness("cuda", torch.float32), id="gpu-float32", marks=pytest.mark.gpu),
    pytest.param(KernelHarness("cuda", torch.bfloat16), id="gpu-bfloat16", marks=pytest.mark.gpu),
]
# The interpreter cannot multiply bfloat16. float16 takes the same tiles.
_INTERPRETED = [
    pytest.param(KernelHarness("cpu", torch.float32), id="interpreted-float32"),
    pytest.param(KernelHarness("cpu", torch.float16), id="interpreted-float16"),
]


@pytest.fixture(params=_GPU if ON_GPU else _GPU + _INTERPRETED)
def harness(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture(params=_GPU)
def gpu_harness(request):
    """For sizes that would take the interpreter too long."""
    torch.manual_seed(0)
    return request.param


@pytest.fixture(autouse=True)
def _loop_bounds_in_the_interpreter(monkeypatch):
    """Triton 3.6 reads a loop's bound with `int(array)`, which numpy 2.4 refuses."""
    import triton
    from triton.runtime import interpreter

    def patch_tensor(tensor, scope):
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    if triton.__version__.startswith(("3.6.", "3.7.", "3.8.")):
        original = interpreter._patch_lang_tensor
        monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_tensor)


@pytest.fixture(autouse=True)
def _fp8_in_the_interpreter(monkeypatch):
    """The interpreter rounds to FP8 wrongly, and knows no NaN. A GPU rounds to even, and saturates."""
    import triton.language as tl
    from triton.runtime import interpreter

    def convert(numbers, source, target, rounding):
        if source == tl.float8e4nv and target in (tl.float16, tl.float32):
            wide = torch.float16 if target == tl.float16 else torch.float32
            return torch.from_numpy(np.array(numbers)).view(torch.float8_e4m3fn).to(wide).numpy()
        if target == tl.float8e4nv and source in (tl.float16, tl.float32):
            saturated = torch.from_numpy(np.array(numbers)).clamp(-448, 448)
            return saturated.to(torch.float8_e4m3fn).view(torch.uint8).numpy()
        return original(numbers, source, target, rounding)

    original = interpreter._convert_float
    monkeypatch.setattr(interpreter, "_convert_float", convert)


@pytest.fixture(autouse=True)
def _masks_in_the_interpreter(monkeypatch):
    """Triton 3.9 gives a scalar comparison the type of its operands, and then refuses the mask made from it."""
    from triton.runtime import interpreter

    memory = interpreter._interpreter
    with_boolean_masks = {
        "load": lambda pointers, mask, *rest: memory.load(pointers, mask.astype(bool), *rest),
        "store": lambda pointers, values, mask: memory.store(pointers, values, mask.astype(bool)),
    }
    monkeypatch.setattr(interpreter, "_interpreter", SimpleNamespace(**vars(memory) | with_boolean_masks))


@pytest.fixture(autouse=True)
def _one_patch_for_each_launch(monkeypatch):
    """The interpreter patches the whole language again at every call of a helper, which takes much of its time."""
    from triton.runtime import interpreter

    def launch(*arguments, **options):
        patched.clear()
        return original_launch(*arguments, **options)

    def patch(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return original_patch(function)

    patched, original_launch, original_patch = (
        set(),
        interpreter.GridExecutor.__call__,
        interpreter._patch_lang,
    )
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch)
    monkeypatch.setattr(interpreter, "_patch_lang", patch)
