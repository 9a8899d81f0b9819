"""Which web pages may call. A browser lends its place on the network to any page that it has open.

Such a page is known by its `Origin`, which comes with everything that could write or whose reply a script could read.
A page whose owner has pointed its name at this machine has the server's own origin, and is known by its `Host`.
"""

import ipaddress
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import TypeAlias

from nearvote.contract import InvalidInputError, PermissionDeniedError
from nearvote.server.options import ServerOptions

Headers: TypeAlias = tuple[tuple[bytes, bytes], ...]

FOR_BROWSERS: Headers = (
    (b"x-content-type-options", b"nosniff"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"cache-control", b"no-store"),
)
PREFLIGHT: Headers = (
    (b"access-control-allow-headers", b"authorization, content-type, idempotency-key"),
    (b"access-control-allow-private-network", b"true"),
    (b"access-control-max-age", b"600"),
)

_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://([a-z0-9_.-]+|\[[0-9a-f:.]+\])(?::([0-9]{1,5}))?/?")
_USUAL_PORTS = {"http": "80", "https": "443"}


def _parse(text: str) -> tuple[str, str] | None:
    """An origin as a browser writes it, and its host."""
    if not (match := _ORIGIN.fullmatch(text.lower())):
        return None
    scheme, host, port = match.groups()
    return f"{scheme}://{host}" + ("" if port in (None, _USUAL_PORTS.get(scheme)) else f":{port}"), host


class Origins:
    """The server's own pages, and those that `--allow-origin` names."""

    def __init__(self, options: ServerOptions) -> None:
        self._scheme = "https" if options.tls_cert else "http"
        self._allowed, self._hosts = set[str](), {"localhost", options.host.lower()}
        for text in options.allow_origin:
            if not (parsed := _parse(text.strip())):
                raise InvalidInputError(
                    f"--allow-origin takes a scheme, a host in ASCII and any port, such as https://shop.example or "
                    f"http://localhost:3000, with no path and no wildcard. It got {text!r}."
                )
            self._allowed.add(parsed[0])
            self._hosts.add(parsed[1])
        self._judge = lru_cache(maxsize=64)(self._headers_for)

    def check(self, method: str, headers: Mapping[bytes, bytes]) -> Headers:
        """Refuse a request that a foreign page made. Otherwise give the headers for its reply."""
        # A picture or a script that a page embeds is asked for without an Origin. A link may be followed.
        site = headers.get(b"sec-fetch-site")
        is_embedded = site in (b"cross-site", b"same-site") and headers.get(b"sec-fetch-dest") != b"document"
        return self._judge(headers.get(b"host"), headers.get(b"origin"), method in ("GET", "HEAD"), is_embedded)

    def _headers_for(self, host: bytes | None, origin: bytes | None, is_get: bool, is_embedded: bool) -> Headers:
        own = None if host is None else self._own_origin(host.decode("latin-1"))
        if origin is None:
            if is_embedded:
                raise PermissionDeniedError("A page on another origin can't embed this. It must use fetch, with CORS.")
            return FOR_BROWSERS if is_get else ()  # a browser sends an Origin with every other method
        text = origin.decode("latin-1")
        if text in self._allowed:
            allowing = (b"access-control-allow-origin", origin), (b"access-control-allow-credentials", b"true")
            return *FOR_BROWSERS, *allowing, (b"access-control-expose-headers", b"retry-after"), (b"vary", b"origin")
        if text != own:
            raise PermissionDeniedError(f"Pages on {text!r:.200} may call only if --allow-origin names that origin.")
        return FOR_BROWSERS

    def _own_origin(self, authority: str) -> str:
        if not (parsed := _parse(f"{self._scheme}://{authority}")):
            raise InvalidInputError(f"The Host header, {authority!r:.200}, names no host.")
        origin, host = parsed
        # Nobody can repoint an address, and under TLS a repointed name fails the browser's check of the certificate.
        if not (self._scheme == "https" or host in self._hosts or _is_address(host)):
            raise PermissionDeniedError(
                f"This server does not know itself as {host:.200}, and a web page could have pointed that name at it. "
                f"Call it by its address, or start it with --allow-origin {origin:.200}."
            )
        return origin


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return False
    return True
