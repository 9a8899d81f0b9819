"""HTTP and JSON, in front of the same `Service` as gRPC.

A request passes `connections` (uvicorn, with bounds), `app` (who may ask, and what goes back) and one of `routes`,
which reads it with `bodies` and answers with `results`. `messages` has the type of everything that travels, and
`openapi` describes the routes from those types. Only a server with an HTTP port imports this package.
"""

import socket
from contextlib import AbstractAsyncContextManager

from nearvote.server.http.app import App
from nearvote.server.http.connections import accepting
from nearvote.server.options import ServerOptions
from nearvote.server.security import tls_context
from nearvote.server.service import Service

__all__ = ["listen"]


def listen(service: Service, options: ServerOptions, listener: socket.socket) -> AbstractAsyncContextManager[None]:
    """Serve on a listening socket, for as long as the context lasts."""
    return accepting(App(service, options), listener, tls_context(options), options.connection_seconds)
