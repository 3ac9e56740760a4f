"""What a router's process is started with."""

from pathlib import Path

from pydantic import BaseModel

from crossfeed.cluster.router.api.settings import ApiServerSettings
from crossfeed.core.protocol.channels import join_address


class RouterSettings(BaseModel, frozen=True):
    door: ApiServerSettings
    drain_seconds: float
    log_format: str
    trace_file: Path | None = None

    def ready_line(self, port: int, http_port: int) -> str:
        host, scheme = self.door.host, "https" if self.door.tls_cert else "http"
        return (
            f"Ready: gRPC on {join_address(host, port)}, HTTP on {scheme}://{join_address(host, http_port)}"
        )
