import socket

import pytest

from tests.cluster.conftest import cli  # noqa: F401
from tests.sdk.clients import connect  # noqa: F401
from tests.sdk.controller import admin  # noqa: F401
from tests.sdk.routers import router  # noqa: F401
from tests.support.scripted import backend, front  # noqa: F401


@pytest.fixture
def closed_address():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{unused.getsockname()[1]}"


@pytest.fixture(autouse=True)
def _brief_pauses(monkeypatch):
    monkeypatch.setattr("crossfeed._retries._INITIAL_BACKOFF_SECONDS", 0.001)
    monkeypatch.setattr("crossfeed._session._POLL_SECONDS", 0.005)
