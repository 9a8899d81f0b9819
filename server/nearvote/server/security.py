"""Who may call, and who may write: TLS, client certificates and bearer tokens."""

import hashlib
import hmac
import ssl

from nearvote.contract import InvalidInputError, UnauthenticatedError, wire
from nearvote.server.options import ServerOptions


def tls_context(options: ServerOptions) -> ssl.SSLContext | None:
    """The server's side of TLS, if it is on. Raises what is wrong with its files."""
    if options.tls_cert is None or options.tls_key is None:
        return None
    wire.read_credential(options.tls_key, "PRIVATE KEY")
    wire.read_credential(options.tls_cert, "CERTIFICATE")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(options.tls_cert, options.tls_key)
    except ssl.SSLError as error:
        raise InvalidInputError(
            f"{options.tls_key} is not the key of {options.tls_cert}, or one is damaged."
        ) from error
    if options.tls_client_ca:
        wire.read_credential(options.tls_client_ca, "CERTIFICATE")
        try:
            context.load_verify_locations(options.tls_client_ca)
        except ssl.SSLError as error:
            raise InvalidInputError(f"The certificate {options.tls_client_ca} is damaged.") from error
        context.verify_mode = ssl.CERT_REQUIRED
    return context


class Tokens:
    """The token that reads, and the one that also writes. Either may be unset, and is then not asked for."""

    def __init__(self, options: ServerOptions) -> None:
        self._read, self._write = (
            None if token is None else _digest(wire.bearer(token)) for token in (options.token, options.write_token)
        )
        self.are_used = bool(self._read or self._write)

    def check(self, authorization: str) -> bool:
        """Refuse a header that may not read, and say whether it may write."""
        if not self.are_used:
            return True
        given = _digest(authorization)
        if self._write and hmac.compare_digest(given, self._write):
            return True
        if self._read and not hmac.compare_digest(given, self._read):
            raise UnauthenticatedError("The server needs a bearer token, and the call's is missing or wrong.")
        return not self._write


def _digest(header: str) -> bytes:
    """Digests have one length, so comparing them does not tell the token's either. The scheme ignores case."""
    scheme, _, token = header.partition(" ")
    return hashlib.sha256(f"{scheme.lower()} {token}".encode(errors="replace")).digest()
