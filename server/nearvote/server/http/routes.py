"""The table of routes, from which both the app and `/openapi.json` work."""

from typing import Any, Literal, NamedTuple

from nearvote.server.http import handlers
from nearvote.server.http.messages import (
    Addition,
    AddQuery,
    Changed,
    Classified,
    ClassifyQuery,
    Defaults,
    Description,
    Health,
    Images,
    Listing,
    Relabelling,
    RelabelQuery,
    Removal,
    RemoveQuery,
    RenameQuery,
    Renaming,
    Request,
    Searched,
    SearchQuery,
    SetQuery,
)


class Route(NamedTuple):
    """One method on one path. Its handler's docstring describes it, and its handler's name is the operation's."""

    method: str
    path: str
    access: Literal["open", "read", "write"]
    handler: Any  # takes a `Call`, and gives its reply in parts. An open one takes the service, and gives bytes.
    reply: Any
    query: type[Request] = Request
    body: type[Request] | None = None  # as JSON


_INDEX = "/v1/indexes/{name}"

ROUTES = (
    Route("POST", f"{_INDEX}/classify", "read", handlers.classify, Classified, ClassifyQuery, Images),
    Route("POST", f"{_INDEX}/search", "read", handlers.search, Searched, SearchQuery, Images),
    Route("GET", "/v1/indexes", "read", handlers.list_indexes, Listing),
    Route("GET", _INDEX, "read", handlers.describe, Description),
    Route("POST", f"{_INDEX}/references", "write", handlers.add, Changed, AddQuery, Addition),
    Route("DELETE", f"{_INDEX}/references", "write", handlers.remove, Changed, RemoveQuery, Removal),
    Route("PATCH", f"{_INDEX}/references", "write", handlers.relabel, Changed, RelabelQuery, Relabelling),
    Route("PATCH", f"{_INDEX}/classes", "write", handlers.rename, Changed, RenameQuery, Renaming),
    Route("PATCH", f"{_INDEX}/defaults", "write", handlers.set_defaults, Changed, SetQuery, Defaults),
    Route("GET", "/health", "open", handlers.readiness, Health),
    Route("GET", "/health/liveness", "open", handlers.liveness, Health),
)
