"""What docker/install-packages does to a base image's Python, with empty wheels. No image is built."""

import os
import subprocess
import sys
import zipfile

import pytest

from tests.helm.kubernetes import ROOT


@pytest.fixture
def install(tmp_path):
    """install(*left_out) returns what is then installed, on a base whose NCCL is newer than its torch's pin."""

    def wheel(name, version, *requirements):
        path = tmp_path / f"{name}-{version}-py3-none-any.whl"
        metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
        files = {
            "METADATA": "\n".join([*metadata, *(f"Requires-Dist: {each}" for each in requirements)]),
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any",
            "RECORD": "",
        }
        with zipfile.ZipFile(path, "w") as archive:
            for file, text in files.items():
                archive.writestr(f"{name}-{version}.dist-info/{file}", text)
        return path

    def run(*command):
        env = {"PATH": f"{tmp_path}/base/bin:{os.environ['PATH']}", "UV_OFFLINE": "1"}
        return subprocess.check_output(command, env=env | {"UV_FIND_LINKS": str(tmp_path)}, text=True)

    def install(*left_out):
        run(ROOT / "docker/install-packages", source, *left_out)
        return set(run("python3", "-m", "pip", "list", "--format=freeze").replace("_", "-").split())

    base = wheel("torch", "2.13", "nvidia-nccl-cu13==2.30.7"), wheel("nvidia_nccl_cu13", "2.31.2")
    wheel("torch", "2.14"), wheel("nvidia_nccl_cu13", "2.30.7"), wheel("nixl", "1.5", "torch")
    source = wheel("crossfeed", "0.1", "torch", "nixl")
    run(sys.executable, "-m", "venv", tmp_path / "base")
    run("uv", "pip", "install", "--no-cache", "--no-deps", f"--python={tmp_path}/base/bin/python3", *base)
    return install


def test_the_bases_torch_and_nccl_stay_and_a_named_package_is_left_out(install):
    kept = {"crossfeed==0.1", "torch==2.13", "nvidia-nccl-cu13==2.31.2"}
    without = install("nixl")
    assert kept <= without and "nixl==1.5" not in without
    assert install() == without | {"nixl==1.5"}
