"""Joining a Ray cluster, or starting a private one that keeps to this machine."""

import atexit
import logging
import os
import secrets
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

from nearvote.contract import InvalidInputError, UnauthenticatedError, UnavailableError, UnsupportedError
from nearvote.runtime import cpu_budget, step

_CONNECT_SECONDS = 5

_connecting = threading.Lock()
_joined: str | None = None  # the address that `connect` was given, unless the caller had started Ray itself


def connect(address: str) -> None:
    """Join the cluster, once for the process. A Ray that the caller has already initialised is used as it is."""
    global _joined
    if not find_spec("ray"):
        raise UnsupportedError("Running on a cluster needs Ray. In nearvote's clone, run: pip install '.[ray]'")
    if address not in ("local", "auto", _joined):
        _check_listening(address)
    with _connecting, step("Connecting to Ray"):
        if "ray" in sys.modules and sys.modules["ray"].is_initialized():
            if _joined not in (None, address):
                raise UnsupportedError(f"This process has joined the Ray at {_joined!r}, and can't join another.")
            return
        # Ray's own handler would print a stack dump at the SIGTERM that asks a server to drain.
        os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")
        os.environ.setdefault("RAY_ENABLE_AUTO_CONNECT", "0")  # or a late call would start a Ray with open ports
        _join(_start_local() if address == "local" else address)
        _joined = address


def keep_private() -> None:
    """Make this process, and any Ray that it starts, keep to loopback, use a token and report no usage."""
    # The odd name is Ray's switch for single-machine mode. Without it Ray turns 127.0.0.1 into the machine's address.
    os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0", RAY_AUTH_MODE="token")
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    from ray._private import ray_constants

    ray_constants.ENABLE_RAY_CLUSTER = False  # Ray may have read the switch already, at import


def _start_local() -> str:
    keep_private()
    command = [sys.executable, "-P", str(Path(__file__).with_name("local_node.py")), str(cpu_budget())]
    # In a session of its own, Ctrl-C does not end it before a server has drained.
    host = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True)

    @atexit.register
    def stop() -> None:
        sys.modules["ray"].shutdown()
        host.communicate()

    if not (address := host.stdout and host.stdout.readline().strip()):
        raise UnavailableError("The local Ray did not start. Its own message is on standard error.")
    return str(address)


def _join(address: str) -> None:
    import ray

    try:
        # On the main thread, `ray.init` would replace the SIGTERM handler with one that exits at once.
        with ThreadPoolExecutor(1) as elsewhere:
            elsewhere.submit(ray.init, address, log_to_driver=False, logging_level=logging.ERROR).result()
    except ray.exceptions.AuthenticationError as error:
        raise UnauthenticatedError(
            f"The Ray at {address} wants a token that this process lacks. Put the cluster's in RAY_AUTH_TOKEN."
        ) from error
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise UnavailableError(
            f"Can't join the Ray at {address}: {error}. Run this on one of its nodes, with the same Ray and Python."
        ) from error


def _check_listening(address: str) -> None:
    """Ray would keep trying a wrong address for minutes."""
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise InvalidInputError(f"A Ray address is host:port, 'auto' or 'local', not {address!r}.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except OSError as error:
        raise UnavailableError(f"No Ray answers at {address}: {error.strerror or error}.") from error
