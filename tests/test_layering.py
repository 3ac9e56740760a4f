"""Each folder imports only from those below it."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDERS = ["proto", "sdk", "core", "models", "workers", "cluster"]  # lowest first
NEVER = {
    "core": {"torch", "ray", "grpc", "nixl", "time"},
    "models": {"ray", "grpc", "nixl", "transformers"},
    "workers": {"transformers"},
    "cluster": {"transformers", "nixl"},
}


def imported_by(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.split(".") for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_folder_imports_only_what_it_may(folder):
    imports = list(imported_by(folder))
    ours = {part for name in imports if name[0] == "crossfeed" for part in name[1:2]}
    others = {name[0] for name in imports} - {"crossfeed", *sys.stdlib_module_names - {"time"}}

    assert not ours & set(FOLDERS[FOLDERS.index(folder) + 1 :])
    assert not others & NEVER.get(folder, set())
    if folder in ("proto", "sdk"):
        assert others <= {"grpc", "google", "time"}


def test_the_router_loads_neither_torch_nor_ray():
    program = "import sys, crossfeed.cluster.router.__main__; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "crossfeed.cluster.router.dispatch.dispatcher" in loaded
    assert not {"torch", "ray", "transformers"} & set(loaded)
