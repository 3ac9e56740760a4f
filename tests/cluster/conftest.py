import io
import logging
import sys

import grpc
import openai
import pytest

from crossfeed.cluster.cli import main
from crossfeed.proto.inference_pb2_grpc import InferenceServiceStub
from tests.support.scripted import backend, front  # noqa: F401


@pytest.fixture
def client(front, backend):  # noqa: F811
    direct = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(
        base_url=f"{front.url}/v1", api_key="none", max_retries=0, http_client=direct
    ) as client:
        yield client


@pytest.fixture
def stub(front, backend):  # noqa: F811
    with grpc.insecure_channel(front.address, [("grpc.enable_http_proxy", 0)]) as channel:
        yield InferenceServiceStub(channel)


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
