"""The rules on credentials that both sides follow."""

import ipaddress
import re
from os import PathLike
from pathlib import Path

from nearvote.contract.errors import InvalidInputError


def is_loopback(host: str) -> bool:
    """Whether a host is surely this machine. No name is looked up, since the answer could change."""
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


def bearer(token: str) -> str:
    """The value of the `authorization` header for a token. Space around the token is no part of it."""
    if not re.fullmatch("[!-~]+", token.strip()):
        raise InvalidInputError("The token must be one word of printable ASCII; it is empty, or holds something else.")
    return f"Bearer {token.strip()}"


def read_credential(path: str | PathLike[str], what: str) -> bytes:
    """The PEM file of a "CERTIFICATE" or a "PRIVATE KEY". gRPC would report a wrong one as a failure to connect."""
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        raise InvalidInputError(f"Can't read the {what.lower()} {path}: {error.strerror}.") from error
    if f"{what}-----".encode() not in content or (what == "PRIVATE KEY" and b"ENCRYPTED" in content):
        raise InvalidInputError(f"{path} holds no unencrypted {what.lower()} in PEM form.")
    return content
