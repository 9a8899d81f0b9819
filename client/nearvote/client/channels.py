"""Opening a channel: credentials and reconnection."""

import re
from dataclasses import dataclass
from os import PathLike
from typing import Any

import grpc

from nearvote.contract import InvalidInputError, wire

_OPTIONS = {
    "grpc.lb_policy_name": "round_robin",
    "grpc.enable_retries": 0,  # `retries.py` says why
    "grpc.max_receive_message_length": -1,  # the request bounds the reply
    "grpc.enable_channelz": 0,  # bookkeeping on every call, which nothing reads
    # gRPC's own pause between attempts to connect grows to two minutes, and is shared with other channels.
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 500,
    # While a call is in progress, notice a server whose machine has vanished.
    "grpc.keepalive_time_ms": wire.PING_SECONDS * 1000,
    "grpc.keepalive_timeout_ms": 10_000,
    "grpc.http2.ping_timeout_ms": 10_000,
    "grpc.http2.max_pings_without_data": 0,
    "grpc.dns_min_time_between_resolutions_ms": 1000,
    "grpc.use_local_subchannel_pool": 1,
}


@dataclass(frozen=True, slots=True)
class Tls:
    """PEM files: the authority to trust in place of the public ones, and a certificate and key for mutual TLS."""

    ca: str | PathLike[str] | None = None
    cert: str | PathLike[str] | None = None
    key: str | PathLike[str] | None = None

    def credentials(self) -> grpc.ChannelCredentials:
        """Read the files."""
        if (self.cert is None) != (self.key is None):
            raise InvalidInputError("Mutual TLS needs both a certificate and its key.")
        files = ((self.ca, "CERTIFICATE"), (self.key, "PRIVATE KEY"), (self.cert, "CERTIFICATE"))
        return grpc.ssl_channel_credentials(
            *(None if path is None else wire.read_credential(path, what) for path, what in files)
        )


def open_channel(api: Any, address: str, tls: Tls | bool, has_token: bool) -> Any:
    """A channel of `grpc` or of `grpc.aio`, which connects on first use."""
    parts = re.fullmatch(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+):(\d{1,5})", address)
    if not parts or not 0 < int(parts[2]) < 1 << 16:
        raise InvalidInputError(f"The address must be HOST:PORT, such as localhost:50051, not {address!r}.")
    is_local = wire.is_loopback(parts[1])
    if has_token and not tls and not is_local:
        raise InvalidInputError(f"The token would travel to {address} in the clear. Turn TLS on.")
    # gRPC would send even a loopback call, and its token, through the environment's proxy.
    options = [*_OPTIONS.items(), ("grpc.enable_http_proxy", int(not is_local))]
    target = f"dns:///{address}"
    if not tls:
        return api.insecure_channel(target, options)
    return api.secure_channel(target, (Tls() if tls is True else tls).credentials(), options)
