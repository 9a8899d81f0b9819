"""How a server runs."""

from dataclasses import dataclass, field
from os import PathLike

from nearvote.contract import InvalidInputError, wire


@dataclass(frozen=True, slots=True)
class ServerOptions:
    """The options of `nearvote serve`, which docs/service.md explains. Port 0 stands for any free port."""

    host: str = "127.0.0.1"
    port: int = 50051
    health_port: int | None = None
    metrics_port: int | None = None

    threads: int | None = None
    mmap: bool = False
    ray: str | None = None
    replicas: int = 1

    tls_cert: str | PathLike[str] | None = None
    tls_key: str | PathLike[str] | None = None
    tls_client_ca: str | PathLike[str] | None = None
    token: str | None = field(default=None, repr=False)
    insecure: bool = False

    queue_calls: int = 512
    queue_megabytes: int = 256
    reload_seconds: float = 1.0
    drain_seconds: float = 20.0

    def __post_init__(self) -> None:
        for name in ("port", "health_port", "metrics_port"):
            if not 0 <= (getattr(self, name) or 0) < 1 << 16:
                raise InvalidInputError(f"{name} must be from 0 to 65535, not {getattr(self, name)}.")
        for name in ("replicas", "queue_calls", "queue_megabytes", "reload_seconds", "drain_seconds"):
            if not getattr(self, name) > 0:
                raise InvalidInputError(f"{name} must be above 0, not {getattr(self, name)}.")
        if self.replicas > 1 and self.ray is None:
            raise InvalidInputError("--replicas are Ray actors, so it needs --ray.")
        if self.mmap and self.ray is not None:
            raise InvalidInputError("--mmap is for an index in this process, and can't go with --ray.")
        if (self.tls_cert is None) != (self.tls_key is None) or (self.tls_client_ca and not self.tls_cert):
            raise InvalidInputError("TLS needs both --tls-cert and --tls-key.")
        is_guarded = self.tls_cert and (self.token is not None or self.tls_client_ca)
        if not (wire.is_loopback(self.host) or is_guarded or self.insecure):
            raise InvalidInputError(
                f"Listening on {self.host!r} needs TLS (--tls-cert, --tls-key) and either a token (--token-file) or "
                "client certificates (--tls-client-ca). Where a service mesh provides those, give --insecure."
            )
