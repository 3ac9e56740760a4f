"""Where a router listens, and how it authenticates clients."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict

from crossfeed.core.errors import SetupError
from crossfeed.core.protocol.channels import LOOPBACK, is_loopback


class ApiServerSettings(BaseModel):
    """Each field is a flag of the same name. It holds the paths of secrets, never the secrets."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    host: str = LOOPBACK
    port: int = 50051  # 0: the system picks one
    http_port: int = 8000
    api_key_file: Path | None = None
    admin_key_file: Path | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None
    allow_unauthenticated: bool = False

    @property
    def authenticates(self) -> bool:
        """Whether a caller must show a key or a certificate to use the model."""
        return bool(self.api_key_file or self.tls_client_ca)

    def check(self) -> None:
        """Raises SetupError if the flags do not go together. It reads no file."""
        if bool(self.tls_cert) != bool(self.tls_key):
            raise SetupError("--tls-cert and --tls-key go together")
        if self.tls_client_ca and not self.tls_cert:
            raise SetupError("--tls-client-ca needs --tls-cert and --tls-key")
        if not (self.authenticates or self.allow_unauthenticated or is_loopback(self.host)):
            raise SetupError(
                f"anyone who can reach {self.host or 'this machine'} could use the cluster: "
                "give --api-key-file or --tls-client-ca, or else --allow-unauthenticated"
            )
