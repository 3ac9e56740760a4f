"""Installed outside the checkout, Crossfeed serves. The dependencies are borrowed from this environment."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.marks import exhaustive
from tests.support.serving import serving
from tests.support.tiny import random_prompt

ROOT = Path(__file__).parents[2]


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.fixture
def source(tmp_path):
    """A repository of the working tree as it is now."""
    listed = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines()
    for name in filter(lambda name: (ROOT / name).exists(), listed):
        (tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / "source" / name, follow_symlinks=False)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "test"]):
        run("git", *command, cwd=tmp_path / "source")
    return tmp_path / "source"


@pytest.mark.parametrize("how", ["wheel", exhaustive("git")])
def test_an_installed_copy_serves(how, source, tmp_path, tiny, oracle):
    requirement = f"git+file://{source}"
    if how == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, cwd=source)  # by way of the sdist
        (requirement,) = tmp_path.glob("*.whl")
    environment = tmp_path / "environment"
    run(sys.executable, "-m", "venv", "--without-pip", environment, cwd=tmp_path)
    pip = [sys.executable, "-m", "pip", "--python", environment / "bin/python"]
    run(*pip, "install", "--no-deps", requirement, cwd=tmp_path)
    shutil.rmtree(source)
    (packages,) = environment.glob("lib/*/site-packages")
    assert not {"models", "core", "workers", "tests"} & {path.name for path in packages.iterdir()}
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    program = "import crossfeed.workers as workers; print(workers.__file__)"
    assert run(environment / "bin/python", "-c", program, cwd=tmp_path).startswith(str(packages))

    prompt, command = random_prompt(40), [environment / "bin/crossfeed"]
    with serving(tiny("granite"), "--device", "cpu", "--prefill", "0", command=command) as server:
        answer = server.client.generate(prompt, max_tokens=5, temperature=0, logprobs=0)
    oracle("granite").check_answer(prompt, answer)
