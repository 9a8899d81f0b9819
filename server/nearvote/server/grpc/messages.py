"""Messages as the service's calls, and its answers as messages."""

import asyncio
import weakref
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import xxhash
from google.protobuf.message import DecodeError, Message

from nearvote.contract import Array, InvalidInputError, LimitError, wire
from nearvote.server.calls import Read, Write, Written
from nearvote.server.grpc.census import MALFORMED, count_entries
from nearvote.server.room import Room
from nearvote.server.served import Version
from nearvote.server.service import Service
from nearvote.v1 import classifier_pb2 as pb

Parsed = TypeVar("Parsed", bound=Message)
Result = TypeVar("Result")

_FEW_ENTRIES = 2048  # take about a millisecond
_SHORT_BYTES = 2 << 20
_ENTRY_BYTES = 64
_OPTION_BYTES = 256  # more is a long filter, or padding with unknown fields, which must not stay in memory
_FILTERED = pb.SearchResponse(filtered=True).SerializeToString()  # the field has one number in both replies

_lists: dict[int, tuple[str, bytes]] = {}
_descriptions: weakref.WeakKeyDictionary[Version, bytes] = weakref.WeakKeyDictionary()


class Asked(NamedTuple):
    """A read, and the rest of its request."""

    read: Read
    continued: bool
    known_classes: str | None

    def reply(self, parts: list[bytes], version: Version, classes: Array | None) -> bytes:
        """The whole reply: protobuf reads joined messages as one, with their lists joined."""
        options, known = self.read.options, self.known_classes
        if is_filtered := "classes" in options or "where" in options:
            parts.append(_FILTERED)
        if known is not None and classes is not None and (is_filtered or known != version.name):
            tag, listed = _listed(classes)
            parts.append(b"" if known == tag else listed)
        return b"".join(parts)


async def description(version: Version) -> bytes:
    """A `DescribeResponse` that holds this version alone."""
    if version not in _descriptions:
        info = await version.info()
        described = await asyncio.to_thread(wire.encode_info, version.served.name, info)
        _descriptions[version] = pb.DescribeResponse(indexes=[described]).SerializeToString()
    return _descriptions[version]


async def decode(
    service: Service, room: Room, kind: type[Parsed], message: bytes, convert: Callable[[Parsed], Result]
) -> Result:
    """Parse a message and convert it, once its cost is known to be bearable, and off the loop unless it is slight."""
    if len(message) > 2 * _FEW_ENTRIES:
        await service.loaded.wait()  # and with it, the kernel that counts
        most = service.limits.entries
        entries = count_entries(message, kind.DESCRIPTOR, most)
        if entries == MALFORMED:
            raise _invalid(kind)
        if entries > most:
            raise LimitError(f"The message holds more than {most:,} fields and list entries. Split it.")
        if entries > _FEW_ENTRIES or len(message) > _SHORT_BYTES:
            room.resize(room.size + entries * _ENTRY_BYTES)
            return await service.offload(lambda: convert(parse(kind, message)))
    return convert(parse(kind, message))


def parse(kind: type[Parsed], message: bytes) -> Parsed:
    """A message that is known to be harmless."""
    try:
        return kind.FromString(message)
    except DecodeError as error:
        raise _invalid(kind) from error


def as_asked(request: wire.Request) -> Asked:
    """The read that a request asks for."""
    written = request.options.SerializeToString() if request.HasField("options") else b""
    options = _remembered_options(written) if len(written) <= _OPTION_BYTES else wire.decode_options(request.options)
    queries: Any = wire.decode_queries(request)
    if isinstance(request, pb.SearchRequest):
        return Asked(Read(request.index, queries, False, options, wire.encode_neighbors), request.continued, None)
    known = request.classes_unless_version if request.HasField("classes_unless_version") else None
    return Asked(Read(request.index, queries, True, options, wire.encode_votes), request.continued, known)


def as_write(request: pb.WriteRequest) -> Write:
    """The write that a request asks for."""
    method, arguments = wire.decode_change(request)
    return Write(request.index, method, arguments, request.request_id or None)


def written_reply(written: Written) -> bytes:
    """The reply to a write."""
    ids = written.ids.tolist()
    return pb.WriteResponse(version=written.version, count=written.references, ids=ids).SerializeToString()


def _listed(classes: Array) -> tuple[str, bytes]:
    """The classes' tag, and the end of a reply that lists them. An index keeps its array while its classes stay."""
    if (key := id(classes)) not in _lists:
        tag = xxhash.xxh3_128_hexdigest(listed := wire.encode_classes(classes))
        _lists[key] = tag, listed + pb.ClassifyResponse(classes_tag=tag).SerializeToString()
        weakref.finalize(classes, _lists.pop, key)
    return _lists[key]


@lru_cache(maxsize=256)
def _remembered_options(message: bytes) -> Mapping[str, Any]:
    return wire.decode_options(pb.Options.FromString(message))


def _invalid(kind: type[Message]) -> InvalidInputError:
    return InvalidInputError(f"The message is no valid {kind.__name__}.")
