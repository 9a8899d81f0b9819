"""How many bytes each of gRPC's connections has received. gRPC does not say, so Linux is asked."""

import os
import socket
import struct
import sys
from collections.abc import Iterator
from contextlib import suppress
from urllib.parse import unquote

_BYTES_RECEIVED = struct.Struct("128xQ")  # in struct tcp_info


def connections(port: int) -> Iterator[tuple[str, int]]:
    """The address of the peer, and the descriptor, of each connection to a port of this process."""
    with suppress(OSError):
        for descriptor in map(int, os.listdir("/proc/self/fd")):  # noqa: PTH208
            if (found := inspect(descriptor)) and found[0] == port:
                yield found[1], descriptor


def inspect(descriptor: int) -> tuple[int, str, int] | None:
    """A TCP connection's local port, its peer's address and its received bytes. None for anything else."""
    if sys.platform != "linux":
        return None
    try:
        borrowed = socket.SocketType(fileno=descriptor)
    except OSError:
        return None
    try:
        (received,) = _BYTES_RECEIVED.unpack(
            borrowed.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_RECEIVED.size)
        )
        host, port, *_ = borrowed.getpeername()
        return borrowed.getsockname()[1], f"{host.removeprefix('::ffff:')}:{port}", received
    except (OSError, struct.error):
        return None
    finally:
        borrowed.detach()


def address_of(peer: str) -> str:
    """A peer as gRPC names it, such as `ipv6:%5B::1%5D:4000`, in the form that `inspect` gives."""
    host, _, port = unquote(peer).partition(":")[2].rpartition(":")
    return f"{host.strip('[]').partition('%')[0]}:{port}"
