"""`crossfeed-client`, built and installed where there is nothing else."""

import json
import sys
import tomllib

from tests.sdk.routers import WHOLE, router  # noqa: F401
from tests.system.test_install import ROOT, run, source  # noqa: F401


def test_the_client_alone_needs_only_grpcio_and_protobuf(source, router, tmp_path):  # noqa: F811
    run(sys.executable, "-m", "build", "--outdir", tmp_path, cwd=source / "client")
    run(sys.executable, "-m", "venv", "--without-pip", "environment", cwd=tmp_path)
    python = tmp_path / "environment/bin/python"
    pip = [sys.executable, "-m", "pip", "--python", python]
    run(*pip, "install", *tmp_path.glob("*.whl"), cwd=tmp_path)

    installed = {
        each["name"].replace("_", "-")
        for each in json.loads(run(*pip, "list", "--format=json", cwd=tmp_path))
    }
    assert installed == {
        "crossfeed-client",
        "grpcio",
        "protobuf",
        "typing-extensions",
    }  # the last is grpcio's
    (package,) = tmp_path.glob("environment/lib/*/site-packages/crossfeed")
    assert (package / "py.typed").exists() and (package / "proto/crossfeed/v1/inference.proto").exists()
    assert {path.name for path in package.iterdir() if path.is_dir()} - {"__pycache__"} == {"proto"}
    program = f"from crossfeed import *; print(Client({router(WHOLE).address!r}).generate('x').text)"
    assert run(python, "-I", "-c", program, cwd=tmp_path) == "<1>\n"


def test_both_packages_ask_for_the_same_versions():
    full, client = (
        tomllib.loads((ROOT / name / "pyproject.toml").read_text())["project"] for name in (".", "client")
    )
    assert client["version"] == full["version"]
    assert set(client["dependencies"]) <= set(full["dependencies"])
