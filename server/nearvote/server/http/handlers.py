"""What each route does. A handler's docstring is published in `/openapi.json`."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any, TypeVar

import msgspec

from nearvote.contract import Array, IndexInfo, InvalidInputError, UnavailableError
from nearvote.server.calls import Encoder, Read, Write
from nearvote.server.http.bodies import Upload, needs_parsing, parse_fields, parse_json, parse_upload
from nearvote.server.http.exchange import Exchange
from nearvote.server.http.messages import (
    AddForm,
    Addition,
    Changed,
    Defaults,
    Description,
    Health,
    Images,
    Listing,
    Relabelling,
    Removal,
    Renaming,
    Request,
)
from nearvote.server.http.results import encode_neighbors, votes_encoder
from nearvote.server.http.texts import grouped, typed_attributes, typed_labels
from nearvote.server.room import Room
from nearvote.server.service import Service

Parsed = TypeVar("Parsed")

_MOST_PARSED_ON_LOOP = 32 << 10  # bytes
_LABEL_FIELDS = ("classes", "labels", "old", "new")
_encode = msgspec.json.Encoder(enc_hook=dict).encode
_SERVING = _encode(Health("SERVING"))


class Call:
    """A request that has been admitted, with the name of its index and the options in its query string."""

    __slots__ = ("exchange", "name", "options", "room", "seconds", "service")

    def __init__(self, service: Service, exchange: Exchange, room: Room, name: str, options: dict[str, Any]) -> None:
        self.service, self.exchange, self.room, self.name = service, exchange, room, name
        self.seconds, self.options = options.pop("timeout", None), options


# Reads


async def classify(call: Call) -> list[bytes]:
    """Label each image by the vote of its nearest references."""
    top = call.options.pop("top")
    return await _read(call, votes_encoder(top), top)


async def search(call: Call) -> list[bytes]:
    """Find each image's nearest references."""
    return await _read(call, encode_neighbors)


async def _read(call: Call, encode: Encoder, top: int = 0) -> list[bytes]:
    service, options = call.service, call.options
    upload = await _upload(call, Images)
    if upload.texts:
        raise InvalidInputError(f"Options such as {upload.texts[0][0]!r:.60} go in the query string, not in the form.")
    version = await service.version(call.name)
    _give_types(options, version.classes)
    read = Read(call.name, upload.images, top > 0, options, encode, top)
    answer = await service.read(call.room, read, call.seconds, version)
    parts = [b'{"version":%b,"results":[' % _encode(answer.version)]
    for part in answer.parts:
        parts += part, b","
    parts[-1] = b"]}\n"
    return parts


async def list_indexes(call: Call) -> list[bytes]:
    """Describe every index, and the limits on a request."""
    service = call.service
    indexes = [_description(*index) for index in (await service.describe(None)).items()]
    return _counted(call, Listing(indexes, service.limits, service.is_writable and call.room.caller.may_write))


async def describe(call: Call) -> list[bytes]:
    """Describe one index."""
    (index,) = (await call.service.describe(call.name)).items()
    return _counted(call, _description(*index))


def readiness(service: Service) -> bytes:
    """Succeed if every index can answer. Otherwise, and while the server starts or stops, the status is 503."""
    if not service.is_ready:
        raise UnavailableError("The server is starting or stopping, or has lost a shard.")
    return _SERVING


def liveness(_: Service) -> bytes:
    """Succeed whenever the process responds."""
    return _SERVING


def _description(name: str, info: IndexInfo) -> Any:
    return Description(name, *(getattr(info, field.name) for field in fields(info)))


# Writes


async def add(call: Call) -> list[bytes]:
    """Add references, of old or new classes. Their labels, names and attributes go in the query string or the body."""
    upload = await _upload(call, Addition)
    form = await call.service.offload(_form_arguments, upload) if upload.texts else {}
    if twice := call.options.keys() & (form | upload.values):
        raise InvalidInputError(f"Give {min(twice)} in the query string or in the body, not in both.")
    _give_types(arguments := call.options | form, (await call.service.version(call.name)).classes)
    arguments |= upload.values
    labels = _listed(arguments, "labels")
    if len(labels) == 1:
        # An empty index would take a table with one label for one image.
        arguments["labels"] = labels * len(upload.images) if upload.has_rows else labels[0]
    if "names" not in arguments and any(upload.file_names):
        arguments |= {"names": upload.file_names, "names_from_files": True}
    return await _write(call, "add", {"images": upload.images, **arguments})


async def remove(call: Call) -> list[bytes]:
    """Remove the references that are listed, or those that match a filter. Use the query string or JSON."""
    arguments = await _arguments(call, Removal)
    if not any(value != {} for value in arguments.values()):
        raise InvalidInputError("Say what to remove, with ids, names, classes or where.")
    return await _write(call, "remove", {"references": _references(arguments), **arguments})


async def relabel(call: Call) -> list[bytes]:
    """Give references, listed by id or by name, other labels. Use the query string or JSON."""
    arguments = await _arguments(call, Relabelling)
    if (references := _references(arguments)) is None:
        raise InvalidInputError("Say what to relabel, with ids or names.")
    labels = _listed(arguments, "labels")
    return await _write(
        call, "relabel", {"references": references, "labels": labels[0] if len(labels) == 1 else labels}
    )


async def rename(call: Call) -> list[bytes]:
    """Rename classes, all at once. Renaming one to a class that exists merges them. Use the query string or JSON."""
    arguments = await _arguments(call, Renaming)
    old, new = _listed(arguments, "old"), _listed(arguments, "new")
    if len(new) not in (1, len(old)) or len(set(old)) < len(old):
        raise InvalidInputError("Name each old label once, and give one new label for all of them or one for each.")
    return await _write(call, "rename", {"mapping": dict(zip(old, new * len(old), strict=False))})


async def set_defaults(call: Call) -> list[bytes]:
    """Change the stored defaults. Use the query string or JSON."""
    if not (arguments := await _arguments(call, Defaults)):
        raise InvalidInputError(f"Say what to set: {', '.join(Defaults.__struct_fields__)}.")
    return await _write(call, "set", arguments)


async def _write(call: Call, method: Any, arguments: dict[str, Any]) -> list[bytes]:
    key = call.exchange.headers.get(b"idempotency-key", b"").decode("latin-1") or None
    version, count, ids = await call.service.write(call.room, Write(call.name, method, arguments, key), call.seconds)
    # Not counted in the queue: a write that is done must not be refused for the size of its reply.
    return [_encode(Changed(version, count, ids.tolist())), b"\n"]


async def _arguments(call: Call, kind: type[Request]) -> dict[str, Any]:
    """A write's arguments. They come from one place, since a proxy may drop a DELETE's body and so widen a filter."""
    arguments = call.options
    if body := await call.exchange.read(call.room, call.service.limits.message_bytes):
        if arguments:
            raise InvalidInputError("Give the arguments in the query string or as JSON, not in both.")
        message: Request = await _parsed(call, parse_json, body, kind)
        return message.given()
    _give_types(arguments, (await call.service.version(call.name)).classes)
    return arguments


def _form_arguments(upload: Upload) -> Any:
    return parse_fields(upload.texts, AddForm).given()


def _references(arguments: dict[str, Any]) -> Any:
    if "ids" in arguments and "names" in arguments:
        raise InvalidInputError("Give ids or names, not both.")
    return arguments.pop("ids", arguments.pop("names", None))


def _listed(arguments: dict[str, Any], name: str) -> list[Any]:
    if name not in arguments:
        raise InvalidInputError(f"The request lacks {name}, as in ?{name}=Lime.")
    return values if isinstance(values := arguments[name], list) else [values]


# What both share


async def _upload(call: Call, kind: type[Images]) -> Upload:
    service, exchange, room = call.service, call.exchange, call.room
    body = await exchange.read(room, service.limits.message_bytes)
    content_type = exchange.headers.get(b"content-type", b"")
    if not needs_parsing(body, content_type):
        return Upload([body])
    upload = await _parsed(call, parse_upload, body, content_type, kind)
    if not isinstance(upload.images, list):
        room.resize(max(room.size, upload.images.nbytes))
    return upload


async def _parsed(call: Call, parse: Callable[..., Parsed], body: bytes, *arguments: Any) -> Parsed:
    if len(body) <= _MOST_PARSED_ON_LOOP:
        return parse(body, *arguments)
    return await call.service.offload(parse, body, *arguments)


def _give_types(arguments: dict[str, Any], classes: Array) -> None:
    for name, texts in arguments.items():
        if name in _LABEL_FIELDS:
            arguments[name] = typed_labels(texts, classes)
        elif name == "where":
            arguments[name] = grouped(texts)
        elif name == "attributes":
            arguments[name] = typed_attributes(texts)


def _counted(call: Call, reply: object) -> list[bytes]:
    encoded = _encode(reply)
    call.room.resize(len(encoded))
    return [encoded, b"\n"]
