"""Faults that make a kernel wrong only now and then, which are therefore sought in its source."""

import ast
from pathlib import Path

KERNELS = Path(__file__).parents[3] / "models/kernels/triton"
HARMLESS = {
    "prefetch_l2",
    "prefetch_first_tile",
    "_tile",
    "triton.next_power_of_2",
    "tl.zeros",
    "tl.arange",
    "tl.minimum",
    "tl.program_id",
    "tl.program_id(0).to",
}


def calls_before_waiting(kernel):
    statements = [ast.unparse(statement) for statement in kernel.body]
    earlier = kernel.body[: statements.index("pdl_wait()")]
    nodes = [node for statement in earlier for node in ast.walk(statement)]
    assert not any(isinstance(node, ast.Return) for node in nodes), kernel.name
    return {ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call)}


def functions_with(*decorators):
    functions = [
        node
        for file in KERNELS.rglob("*.py")
        for node in ast.parse(file.read_text()).body
        if any(ast.unparse(each).startswith(decorators) for each in getattr(node, "decorator_list", ()))
    ]
    assert functions
    return functions


def test_every_pdl_kernel_waits_before_it_reads_writes_or_ends():
    for kernel in functions_with("pdl_kernel"):
        assert calls_before_waiting(kernel) <= HARMLESS, kernel.name


def test_no_annotated_assignment_makes_a_call():
    """Triton evaluates its value twice. A spare mbarrier overwrites its reused memory when the GPU switches context."""
    for function in functions_with("triton.jit", "gluon.jit"):
        for node in ast.walk(function):
            if isinstance(node, ast.AnnAssign) and not ast.unparse(node.annotation).endswith("constexpr"):
                assert not any(isinstance(each, ast.Call) for each in ast.walk(node.value)), function.name
