import io
import logging
import sys

import pytest

from crossfeed.cluster.cli import main
from tests.support.scripted import backend, front  # noqa: F401


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs the command in this process, and gives its exit status, stdout and stderr."""
    logger = logging.getLogger("crossfeed")
    for setting in ("handlers", "propagate"):  # put back afterwards
        monkeypatch.setattr(logger, setting, getattr(logger, setting))

    def cli(*arguments, stdin=""):
        monkeypatch.setattr(sys, "argv", ["crossfeed", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.StringIO(stdin))
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code or 0, *capsys.readouterr()

    return cli
