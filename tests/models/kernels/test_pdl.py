"""A PDL kernel that touched memory too soon would be wrong only now and then, so this reads the source."""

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


def test_every_pdl_kernel_waits_before_it_reads_writes_or_ends():
    kernels = [
        node
        for file in KERNELS.rglob("*.py")
        for node in ast.parse(file.read_text()).body
        if "pdl_kernel" in map(ast.unparse, getattr(node, "decorator_list", ()))
    ]
    assert kernels
    for kernel in kernels:
        assert calls_before_waiting(kernel) <= HARMLESS, kernel.name
