"""Where a router listens, and how it authenticates clients."""

from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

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
    allow_origin: tuple[str, ...] = ()
    share_prefix_cache: bool = False

    @property
    def authenticates(self) -> bool:
        """Whether a caller must show a key or a certificate to use the model."""
        return bool(self.api_key_file or self.tls_client_ca)

    def check(self) -> None:
        """Raises SetupError if the flags do not go together. It reads no file."""
        for origin in self.allow_origin:
            parse_origin(origin)
        if bool(self.tls_cert) != bool(self.tls_key):
            raise SetupError("--tls-cert and --tls-key go together")
        if self.tls_client_ca and not self.tls_cert:
            raise SetupError("--tls-client-ca needs --tls-cert and --tls-key")
        if not (self.authenticates or self.allow_unauthenticated or is_loopback(self.host)):
            raise SetupError(
                f"anyone who can reach {self.host or 'this machine'} could use the cluster: "
                "give --api-key-file or --tls-client-ca, or else --allow-unauthenticated"
            )


def parse_origin(text: str) -> str:
    """Spells an origin as browsers send it, or raises SetupError."""
    if text == "*":
        return text
    with suppress(ValueError):
        url = urlsplit(text.strip().lower())
        if url.scheme and url.hostname and url.path in ("", "/") and not set(text) & set("*?#@,"):
            is_default = (url.scheme, url.port) in (("http", 80), ("https", 443))
            return f"{url.scheme}://{url.netloc.rpartition(':')[0] if is_default else url.netloc}"
    raise SetupError(
        f"--allow-origin must be an origin, such as https://chat.example:8443, or *, not {text!r}"
    )
