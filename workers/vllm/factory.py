"""Builds a rank's VllmWorker, once its environment is set."""

import importlib.util
import os

from crossfeed.core.errors import SetupError
from crossfeed.workers.vllm.settings import VllmSettings
from crossfeed.workers.worker import Worker

_DEFAULTS = {
    "VLLM_LOGGING_LEVEL": "ERROR",  # at WARNING each rank prints a screenful as it starts
    "NIXL_LOG_LEVEL": "WARN",
    "UCX_RCACHE_MAX_UNRELEASED": "1024",  # vLLM sets this too, but only if it is the first to import NIXL
}


def check_installed() -> None:
    if importlib.util.find_spec("vllm") is None:
        raise SetupError(
            "--engine vllm needs vLLM, which is not installed: "
            "install Crossfeed with its `vllm` extra (pip install '.[vllm]')"
        )


class VllmWorkerFactory(VllmSettings):
    def build(self, host: str) -> Worker:
        check_installed()
        os.environ.update(_DEFAULTS | os.environ, VLLM_HOST_IP=host, VLLM_NIXL_SIDE_CHANNEL_HOST=host)
        from crossfeed.workers.vllm.worker import VllmWorker  # vLLM reads its settings as it is imported

        return VllmWorker(self, host)
