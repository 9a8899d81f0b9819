"""Who may call: TLS, client certificates and the bearer token."""

import hashlib
import hmac
import ssl
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from grpc_health.v1 import health

from nearvote.contract import InvalidInputError, UnauthenticatedError, wire
from nearvote.server.metrics import Metrics
from nearvote.server.options import ServerOptions


def tls_credentials(options: ServerOptions) -> grpc.ServerCredentials | None:
    """The server's side of TLS, if it is on."""
    if options.tls_cert is None or options.tls_key is None:
        return None
    pair = wire.read_credential(options.tls_key, "PRIVATE KEY"), wire.read_credential(options.tls_cert, "CERTIFICATE")
    try:  # gRPC would report a mismatch as a port that can't be bound
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(options.tls_cert, options.tls_key)
    except ssl.SSLError as error:
        raise InvalidInputError(
            f"{options.tls_key} is not the key of {options.tls_cert}, or one is damaged."
        ) from error
    authority = wire.read_credential(options.tls_client_ca, "CERTIFICATE") if options.tls_client_ca else None
    return grpc.ssl_server_credentials([pair], authority, require_client_auth=authority is not None)


class TokenGuard(grpc.aio.ServerInterceptor):
    """Refuses every call but a health check that lacks the token, before its message is read."""

    def __init__(self, token: str, metrics: Metrics) -> None:
        self._expected = _digest(wire.bearer(token))
        self._metrics = metrics
        self._refusal: Any = grpc.stream_stream_rpc_method_handler(self._refuse)

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any) -> Any:
        header = dict(handler_call_details.invocation_metadata).get("authorization", "")
        is_health_check = handler_call_details.method.startswith(f"/{health.SERVICE_NAME}/")
        if is_health_check or hmac.compare_digest(_digest(header), self._expected):
            return await continuation(handler_call_details)
        return self._refusal

    async def _refuse(self, _: object, context: Any) -> None:
        error = UnauthenticatedError("The server needs a bearer token, and the call's is missing or wrong.")
        self._metrics.errors.labels(error.reason).inc()
        await context.abort(*wire.encode_error(error))


def _digest(header: str) -> bytes:
    """Digests have one length, so comparing them does not tell the token's either. The scheme ignores case."""
    scheme, _, token = header.partition(" ")
    return hashlib.sha256(f"{scheme.lower()} {token}".encode(errors="replace")).digest()
