"""The source's structure: the order of its folders, no import cycles, and no I/O or clock in the pure folders."""

import ast
import subprocess
import sys
from collections import Counter
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# The subfolders of each folder, lowest first. One may import only from those before it.
ORDER = {
    "": "proto sdk core models workers cluster",
    "core": "protocol kv_cache scheduler",
    "models": "quantization kernels parallel layers drafters families checkpoint",
    "workers": "transfer native vllm",
    "workers/native": "kv runner weights",
    "cluster": "deployment traces tokenizer router planning autoscaler controller simulator capacity bench "
    "batch doctor launch cli",
    "cluster/controller": "state groups",
    "cluster/router": "policy dispatch frontend api",
}
_IMPURE = {"asyncio", "grpc", "nixl", "queue", "ray", "socket", "subprocess", "threading", "time", "torch"}
NEVER = {
    "core": _IMPURE,
    "cluster/autoscaler": _IMPURE,
    "cluster/controller/state": _IMPURE,
    "cluster/router/policy": _IMPURE,
    "models": {"ray", "grpc", "nixl", "transformers"},
    "workers": {"transformers"},
    "cluster": {"transformers", "nixl"},
}


@cache
def modules():
    paths = (path for folder in ORDER[""].split() for path in (ROOT / folder).rglob("*.py"))
    return {path.relative_to(ROOT): ast.parse(path.read_text()) for path in paths}


def imported_names(node):
    """What a module imports at run time, inside its functions too."""
    if isinstance(node, ast.Import):
        yield from (alias.name.split(".") for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield from ([*node.module.split("."), alias.name] for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imported_names(child)


def module_of(name):
    parts = name[1:] if name[1:] and name[1] in ORDER[""].split() else ["sdk", *name[1:]]
    for end in range(len(parts), 0, -1):
        for path in (Path(*parts[:end]).with_suffix(".py"), Path(*parts[:end], "__init__.py")):
            if path in modules():
                return path


@cache
def our_imports():
    return {
        path: {module_of(name) for name in imported_names(tree) if name[0] == "crossfeed"} - {path}
        for path, tree in modules().items()
    }


def libraries_of(folder):
    trees = (tree for path, tree in modules().items() if path.is_relative_to(folder))
    return {name[0] for tree in trees for name in imported_names(tree)} - {"crossfeed"}


@pytest.mark.parametrize("parent", ORDER)
def test_a_folder_imports_only_from_those_below_it(parent):
    order = ORDER[parent].split()

    def level(path):
        return next((n for n, name in enumerate(order) if path.is_relative_to(Path(parent, name))), None)

    upwards = [
        f"{path} imports {other}"
        for path, others in our_imports().items()
        for other in others
        if None not in (level(path), level(other)) and level(other) > level(path)
    ]
    assert not upwards
    if parent:
        assert {path.parent.name for path in (ROOT / parent).glob("*/__init__.py")} == set(order)


def test_no_modules_import_each_other():
    assert set(TopologicalSorter(our_imports()).static_order()) == set(modules())


@pytest.mark.parametrize("folder", NEVER)
def test_a_folder_avoids_the_libraries_that_it_must(folder):
    assert libraries_of(folder) and not libraries_of(folder) & NEVER[folder]


@pytest.mark.parametrize("folder", ["proto", "sdk"])
def test_the_client_needs_only_grpc(folder):
    assert libraries_of(folder) - sys.stdlib_module_names <= {"grpc", "google"}


def test_a_class_name_means_one_thing():
    trees = (tree for path, tree in modules().items() if path.parts[0] != "proto")
    names = Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_the_router_loads_no_torch_ray_simulator_or_cli():
    program = "import sys, crossfeed.cluster.router.__main__; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "crossfeed.cluster.router.dispatch.dispatcher" in loaded
    unwanted = {"torch", "ray", "transformers", "crossfeed.cluster.simulator", "crossfeed.cluster.cli"}
    assert not unwanted & set(loaded)
