"""Binding ports."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager

from nearvote.contract import UnavailableError


def join(host: str, port: int) -> str:
    """HOST:PORT."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


@contextmanager
def binding(address: str) -> Iterator[None]:
    """Explain a failure to bind."""
    try:
        yield
    except (RuntimeError, OSError) as error:
        raise UnavailableError(
            f"Can't listen on {address}: the port is in use, or the host is not this machine's. Choose another."
        ) from error


def listening(host: str, port: int, *, is_shared: bool = False) -> socket.socket:
    """A socket that listens on the port. Workers share theirs."""
    with binding(join(host, port)):
        return socket.create_server((host, port), family=_family(host), backlog=1024, reuse_port=is_shared)


def reserved(host: str, port: int) -> socket.socket:
    """A socket that takes no connections, and keeps a port that is free for workers to share."""
    with listening(host, port) as alone:  # unlike a shared one, this fails beside another server's workers
        port = alone.getsockname()[1]
    holder = socket.socket(_family(host))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    with binding(join(host, port)):
        holder.bind((host, port))
    return holder


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET
