"""The server's address, API key and limits. Does not import torch."""

import ipaddress
from dataclasses import dataclass, field

from sonant.errors import SonantError

API_KEY_VARIABLE = "SONANT_API_KEY"


@dataclass(frozen=True)
class ServerSettings:
    host: str = "127.0.0.1"
    port: int = 5001
    api_key: str = field(default="", repr=False)
    max_body_mb: float = 1000
    max_duration_s: float = 4 * 3600
    max_queue: int = 64
    """Requests and streams in progress, whether uploading, waiting or running."""
    idle_timeout_s: float = 60
    """For a client that sends nothing during an upload or a stream."""

    def __post_init__(self) -> None:
        for name in "max_body_mb", "max_duration_s", "max_queue", "idle_timeout_s":
            if not getattr(self, name) > 0:
                raise SonantError(f"--{name.replace('_', '-')} must be positive; got {getattr(self, name)}")
        if not (self.api_key or is_loopback(self.host)):
            raise SonantError(
                f"--host {self.host} is not loopback, so it requires an API key: set {API_KEY_VARIABLE}"
            )


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False
