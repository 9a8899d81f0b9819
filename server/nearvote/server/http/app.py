"""The ASGI app: it finds a request's route, asks who may take it, and answers every failure in JSON."""

import asyncio
from functools import lru_cache
from hmac import compare_digest
from typing import Any, NamedTuple
from urllib.parse import unquote

import msgspec

from nearvote.contract import NearvoteError, NotFoundError
from nearvote.server.http.bodies import parse_query
from nearvote.server.http.connections import Connection
from nearvote.server.http.exchange import Exchange, Receive, Send
from nearvote.server.http.failures import MethodError, encode_failure, status_of
from nearvote.server.http.handlers import Call
from nearvote.server.http.messages import Request
from nearvote.server.http.openapi import describe_routes
from nearvote.server.http.origins import PREFLIGHT, Headers, Origins
from nearvote.server.http.routes import ROUTES, Route
from nearvote.server.options import ServerOptions
from nearvote.server.service import Service

_MOST_REMEMBERED_BYTES = 1024  # of a URL
_ADVICE: dict[int, Headers] = {401: ((b"www-authenticate", b"Bearer"),), 503: ((b"retry-after", b"1"),)}


class Target(NamedTuple):
    """What a URL's path stands for."""

    routes: dict[str, Route]  # by method
    name: str  # of the index

    @property
    def methods(self) -> bytes:
        """The methods that the path takes, as a header lists them."""
        return ", ".join([*self.routes, "OPTIONS"]).encode()


class App:
    """Serves `ROUTES`."""

    def __init__(self, service: Service, options: ServerOptions) -> None:
        self._service, self._seconds, self._origins = service, options.upload_seconds, Origins(options)
        document = msgspec.json.encode(describe_routes(ROUTES, options))

        def openapi(_: Service) -> bytes:
            return document

        self._routes = (*ROUTES, Route("GET", "/openapi.json", "open", openapi, None))
        counter = service.metrics.calls.labels
        self._calls = {route.handler: counter(f"http {route.handler.__name__}") for route in self._routes}
        self._remembered_target = lru_cache(maxsize=256)(self._target)

    async def __call__(self, scope: dict[str, Any], receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send, self._seconds)
        connection = exchange.connection
        if not connection.is_open:
            return
        connection.task, connection.is_busy = asyncio.current_task(), True
        try:
            if failure := await self._answer(scope, exchange):
                status = status_of(failure)
                exchange.reply_headers += _ADVICE.get(status, ())
                await exchange.reply(status, [encode_failure(failure)])
        finally:
            connection.task = None

    async def _answer(self, scope: dict[str, Any], exchange: Exchange) -> NearvoteError | None:
        service, headers = self._service, exchange.headers
        method, path, query = scope["method"], scope["raw_path"], scope["query_string"]
        is_short = len(path) + len(query) <= _MOST_REMEMBERED_BYTES
        try:
            exchange.reply_headers = self._origins.check(method, headers)
            target = self._remembered_target(path) if is_short else self._target(path)
            if not (route := target.routes.get(method)):
                await _offer_methods(exchange, method, target)
                return None
            self._calls[route.handler].inc()
            if route.access == "open":
                await exchange.reply(200, [route.handler(service)])
                return None
            caller = self._caller(exchange.connection, headers.get(b"authorization", b""))
            if route.access == "write":
                service.check_writer(caller)
            options = _remembered_options(query, route.query) if is_short else _options(query, route.query)
            with service.admit(caller, 0) as room:
                parts = await route.handler(Call(service, exchange, room, target.name, options.copy()))
                await exchange.reply(200, parts)
        except Exception as error:
            failure = service.failure(error)
            failure.__context__ = failure.__cause__ = None  # whose frames would keep the body while the caller lingers
            return failure
        return None

    def _caller(self, connection: Connection, authorization: bytes) -> Any:
        # Behind a proxy, one connection carries many people's requests.
        if not (connection.known_as and compare_digest(connection.known_as[0], authorization)):
            connection.known_as = authorization, self._service.caller(id(connection), authorization.decode("latin-1"))
        return connection.known_as[1]

    def _target(self, path: bytes) -> Target:
        steps, name = path.decode().removesuffix("/").split("/"), ""
        if steps[:3] == ["", "v1", "indexes"] and len(steps) > 3 and steps[3]:
            name, steps[3] = unquote(steps[3]), "{name}"
        template = "/".join(steps)
        if not (routes := {route.method: route for route in self._routes if route.path == template}):
            raise NotFoundError(f"There is nothing at {path.decode():.200}. /openapi.json lists the paths.")
        return Target(routes | ({"HEAD": routes["GET"]} if "GET" in routes else {}), name)


async def _offer_methods(exchange: Exchange, method: str, target: Target) -> None:
    exchange.reply_headers += ((b"allow", target.methods),)
    if method != "OPTIONS":
        raise MethodError(f"This path takes {target.methods.decode()}, not {method}.")
    exchange.reply_headers += ((b"access-control-allow-methods", target.methods), *PREFLIGHT)
    await exchange.reply(204, [])


def _options(query: bytes, kind: type[Request]) -> dict[str, Any]:
    return parse_query(query, kind).given()


_remembered_options = lru_cache(maxsize=256)(_options)
