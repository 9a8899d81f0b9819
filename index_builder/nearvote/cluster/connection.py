"""Joining a Ray cluster, or starting a private one that keeps to this machine."""

import logging
import os
import secrets
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from functools import partial
from importlib.util import find_spec

from nearvote.contract import InvalidInputError, UnauthenticatedError, UnavailableError, UnsupportedError
from nearvote.runtime import cpu_budget, step

_CONNECT_SECONDS = 5

_connecting = threading.Lock()
_joined: str | None = None  # the address that `connect` was given, unless the caller had started Ray itself


def connect(address: str) -> None:
    """Join the cluster, once for the process. A Ray that the caller has already initialised is used as it is."""
    global _joined
    if not find_spec("ray"):
        raise UnsupportedError("Running on a cluster needs Ray: pip install 'nearvote[ray]'")
    if address not in ("local", "auto", _joined):
        _check_listening(address)
    with _connecting, step("Connecting to Ray"):
        # Ray's own handler would print a stack dump at the SIGTERM that asks a server to drain.
        os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")
        os.environ.setdefault("RAY_ENABLE_AUTO_CONNECT", "0")  # or a late call would start a Ray with open ports
        import ray

        if ray.is_initialized():
            if _joined not in (None, address):
                raise UnsupportedError(f"This process has joined the Ray at {_joined!r}, and can't join another.")
            return
        private = {"include_dashboard": False, "num_cpus": cpu_budget()} if address == "local" else {}
        try:
            with private_ray() if private else nullcontext():
                start = partial(ray.init, address, log_to_driver=False, logging_level=logging.ERROR, **private)
                _on_lasting_thread(start)
        except ray.exceptions.AuthenticationError as error:
            raise UnauthenticatedError(
                f"The Ray at {address} refused this process's token. Give it the cluster's in RAY_AUTH_TOKEN."
            ) from error
        except (ConnectionError, RuntimeError, ValueError) as error:
            raise UnavailableError(
                f"Can't join the Ray at {address}: {error}. Run this on one of its nodes, with the same Ray and Python."
            ) from error
        _joined = address


@contextmanager
def private_ray() -> Iterator[None]:
    """Ray nodes that start within this listen on loopback alone, ask for a token, and contact no other host."""
    from unittest.mock import patch

    # The odd name is Ray's switch for single-machine mode. Without it Ray turns 127.0.0.1 into the machine's address.
    os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0", RAY_AUTH_MODE="token")
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    from ray._private import node, ray_constants

    ray_constants.ENABLE_RAY_CLUSTER = False  # Ray reads the switch at import
    # The dashboard's process starts even when the dashboard and usage reports are off, and probes the clouds' metadata
    # addresses. Ray has no setting against that. Should a later Ray rename the method, this fails and starts nothing.
    with patch.object(node.Node, "start_api_server"):
        yield


def _check_listening(address: str) -> None:
    """Ray would keep trying a wrong address for minutes."""
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise InvalidInputError(f"A Ray address is host:port, 'auto' or 'local', not {address!r}.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except OSError as error:
        raise UnavailableError(f"No Ray answers at {address}: {error.strerror or error}.") from error


def _on_lasting_thread(call: Callable[[], object]) -> None:
    """Linux kills Ray's processes when the thread that started them ends. And on the main thread, `ray.init` would
    replace the SIGTERM handler with one that exits at once.
    """
    done: Future[object] = Future()

    def run() -> None:
        try:
            done.set_result(call())
        except BaseException as error:
            done.set_exception(error)
        else:
            threading.Event().wait()

    threading.Thread(target=run, name="nearvote-ray", daemon=True).start()
    try:
        done.result()
    finally:
        done.exception()  # even after Ctrl-C, Ray must finish starting under the caller's settings
