"""The OpenAPI 3.1 document, made from the table of routes and the types that check their requests."""

import inspect
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import msgspec

from nearvote.server.http.messages import AddForm, Addition, Failure, Images
from nearvote.server.http.routes import Route
from nearvote.server.options import ServerOptions

_PICTURE = {"type": "string", "format": "binary"}
_NAME = {"name": "name", "in": "path", "required": True, "description": "The index.", "schema": {"type": "string"}}
_KEY = {
    "name": "Idempotency-Key",
    "in": "header",
    "description": "Any text that no other write uses, such as a UUID. A repeat only gets the same ids.",
    "schema": {"type": "string", "maxLength": 200},
}
_FAILURES = {
    "400": "INVALID_INPUT: a wrong image, option or body.",
    "401": "UNAUTHENTICATED: the token is missing or wrong.",
    "403": "PERMISSION_DENIED: a page on another origin, an unknown Host, or a write that is not allowed.",
    "404": "NOT_FOUND: no such index, class or reference.",
    "408": "DEADLINE_EXCEEDED: the body did not arrive in time.",
    "409": "CONFLICT: the write is at odds with another.",
    "413": "LIMIT_EXCEEDED: the request, or its reply, is past a limit.",
    "422": "UNSUPPORTED: this index or installation can't do that.",
    "431": "LIMIT_EXCEEDED: the URL and the headers are too long.",
    "500": "A fault in the server, whose log has the cause.",
    "503": "OVERLOADED or UNAVAILABLE: try again shortly.",
    "504": "DEADLINE_EXCEEDED: the timeout passed.",
}
_OPEN_FAILURES = ("400", "403", "431", "503")


def describe_routes(routes: Sequence[Route], options: ServerOptions) -> dict[str, Any]:
    """The document for a server with these options."""
    kinds = dict.fromkeys([Failure, *(kind for route in routes for kind in (route.reply, route.body) if kind)])
    references, components = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")
    schemas = dict(zip(kinds, references, strict=True))
    # Exactly one form of images, which the types alone can't say.
    for kind in (Images, Addition):
        components[kind.__name__]["oneOf"] = [{"required": [name]} for name in Images.__struct_fields__]
    needs_token = {"open": False, "read": options.token, "write": options.token or options.write_token}
    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        security: list[Any] = [{"bearer": []}] if needs_token[route.access] else []
        paths.setdefault(route.path, {})[route.method.lower()] = _operation(route, schemas) | {"security": security}
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "nearvote",
            "version": version("nearvote"),
            "description": "k-nearest-neighbour image classification. In a query string, repeat a name to give a list.",
        },
        "paths": paths,
        "components": {
            "schemas": components,
            "responses": {status: _response(about, schemas[Failure]) for status, about in _FAILURES.items()},
            "securitySchemes": {"bearer": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(route: Route, schemas: dict[Any, Any]) -> dict[str, Any]:
    parameters: list[dict[str, Any]] = [_NAME] if "{name}" in route.path else []
    for name, schema in _properties(route.query).items():
        parameters.append({"name": name, "in": "query", "description": schema.pop("description"), "schema": schema})
    failures = _OPEN_FAILURES if route.access == "open" else _FAILURES
    description = inspect.getdoc(route.handler) or ""
    operation = {
        "operationId": route.handler.__name__,
        "summary": description.partition(". ")[0].removesuffix("."),
        "description": description,
        "parameters": [*parameters, _KEY] if route.access == "write" else parameters,
        "responses": {
            "200": _response("Done.", schemas[route.reply]),
            **{status: {"$ref": f"#/components/responses/{status}"} for status in failures},
        },
    }
    if route.body:
        content: dict[str, Any] = {"application/json": {"schema": schemas[route.body]}}
        if has_images := issubclass(route.body, Images):
            images = {"images": {"type": "array", "items": _PICTURE, "minItems": 1}}
            fields = images | (_properties(AddForm) if route.body is Addition else {})
            form = {"type": "object", "properties": fields, "required": ["images"], "additionalProperties": False}
            content = {
                "application/octet-stream": {"schema": _PICTURE},
                "multipart/form-data": {"schema": form},
            } | content
        operation["requestBody"] = {"required": has_images, "content": content}
    return operation


def _properties(kind: Any) -> Any:
    return msgspec.json.schema(kind)["$defs"][kind.__name__]["properties"]


def _response(description: str, schema: Any) -> dict[str, Any]:
    return {"description": description, "content": {"application/json": {"schema": schema}}}
