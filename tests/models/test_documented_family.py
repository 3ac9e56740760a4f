"""The family that docs/models.md gives as its example really works."""

import re
from pathlib import Path

from crossfeed.models import families
from tests.support.cases import cases_for
from tests.support.one_process import OneProcess
from tests.support.oracle import Oracle
from tests.support.tiny import write_checkpoint

PAGE = Path(__file__).parents[2] / "docs" / "models.md"


def test_the_example_family_gives_transformers_outputs(tmp_path, monkeypatch):
    example = {}
    exec(re.search(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1], example)
    monkeypatch.setattr(families, "FAMILIES", [example["FAMILY"]])
    folder = write_checkpoint("qwen3", tmp_path)

    OneProcess(folder).check(cases_for(Oracle(folder)).medium)
