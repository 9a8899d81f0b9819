"""How a server runs."""

import math
import sys
from dataclasses import dataclass, field
from os import PathLike

from nearvote.contract import LIMITS, InvalidInputError, wire
from nearvote.images import MAX_PIXELS

_POSITIVE = (
    *("workers", "replicas", "queue_calls", "queue_megabytes", "max_megapixels"),
    *("upload_seconds", "connection_seconds", "reload_seconds", "drain_seconds"),
)


@dataclass(frozen=True, slots=True)
class ServerOptions:
    """The options of `nearvote serve`, which docs/service.md explains. Port 0 stands for any free port."""

    host: str = "127.0.0.1"
    port: int = 50051
    http_port: int | None = None
    health_port: int | None = None
    metrics_port: int | None = None

    workers: int = 1
    threads: int | None = None
    mmap: bool = False
    ray: str | None = None
    replicas: int = 1

    tls_cert: str | PathLike[str] | None = None
    tls_key: str | PathLike[str] | None = None
    tls_client_ca: str | PathLike[str] | None = None
    token: str | None = field(default=None, repr=False)
    insecure: bool = False
    writable: bool = False
    write_token: str | None = field(default=None, repr=False)
    allow_origin: tuple[str, ...] = ()

    queue_calls: int = 512
    queue_megabytes: int = 256
    max_megapixels: float = LIMITS.picture_pixels / 1e6
    upload_seconds: float = 60.0
    connection_seconds: float = 300.0
    reload_seconds: float = 1.0
    drain_seconds: float = 20.0

    def __post_init__(self) -> None:
        for name in ("port", "http_port", "health_port", "metrics_port"):
            if not 0 <= (getattr(self, name) or 0) < 1 << 16:
                raise InvalidInputError(f"{name} must be from 0 to 65535, not {getattr(self, name)}.")
        for name in _POSITIVE:
            if not 0 < getattr(self, name) < math.inf:
                raise InvalidInputError(f"{name} must be a number above 0, not {getattr(self, name)}.")
        if self.replicas > 1 and self.ray is None:
            raise InvalidInputError("--replicas are Ray actors, so it needs --ray.")
        if self.mmap and self.ray is not None:
            raise InvalidInputError("--mmap is for an index in this process, and can't go with --ray.")
        if self.workers > 1 and self.ray is not None:
            raise InvalidInputError("Each of --workers would load the shards again. With --ray, use --replicas.")
        if self.workers > 1 and sys.platform != "linux":
            raise InvalidInputError("--workers needs Linux, which spreads one port's connections over processes.")
        if self.max_megapixels * 1e6 > MAX_PIXELS:
            raise InvalidInputError(f"max_megapixels may be {MAX_PIXELS / 1e6:g} at most, not {self.max_megapixels}.")
        self._check_security()

    @property
    def address(self) -> str:
        """The host to bind. gRPC would take whichever of localhost's addresses is free, beside another server."""
        return "127.0.0.1" if self.host.lower() == "localhost" else self.host.strip("[]")

    def _check_security(self) -> None:
        if (self.tls_cert is None) != (self.tls_key is None) or (self.tls_client_ca and not self.tls_cert):
            raise InvalidInputError("TLS needs both --tls-cert and --tls-key.")
        is_guarded = self.tls_cert and (self.token is not None or self.tls_client_ca)
        if not (wire.is_loopback(self.host) or is_guarded or self.insecure):
            raise InvalidInputError(
                f"Listening on {self.host!r} needs TLS (--tls-cert, --tls-key) and either a token (--token-file) or "
                "client certificates (--tls-client-ca). Where a service mesh provides those, give --insecure."
            )
        if self.write_token is None:
            if self.writable and not wire.is_loopback(self.host):
                raise InvalidInputError(f"Writes on {self.host!r} need a token of their own: give --write-token-file.")
        elif not self.writable:
            raise InvalidInputError("A write token is for a server that takes writes. Give --writable too.")
        elif self.token is not None and wire.bearer(self.token) == wire.bearer(self.write_token):
            raise InvalidInputError("The write token must differ from the token, or every reader could write.")
