"""Messages as the service's calls, and its answers as messages."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

from google.protobuf.message import DecodeError, Message

from nearvote.contract import InvalidInputError, LimitError, wire
from nearvote.server.calls import Read, Write, Written
from nearvote.server.catalog import Version
from nearvote.server.grpc.census import MALFORMED, count_entries
from nearvote.server.room import Room
from nearvote.server.service import Service
from nearvote.v1 import classifier_pb2 as pb

Parsed = TypeVar("Parsed", bound=Message)
Result = TypeVar("Result")

_FEW_ENTRIES = 2048  # take about a millisecond
_SHORT_BYTES = 2 << 20
_ENTRY_BYTES = 64
_OPTION_BYTES = 256  # more is a long filter, or padding with unknown fields, which must not stay in memory
_FILTERED = pb.SearchResponse(filtered=True).SerializeToString()  # the field has one number in both replies


class Asked(NamedTuple):
    """A read, and the rest of its request."""

    read: Read
    continued: bool
    known_classes: str | None

    def reply(self, parts: list[bytes], version: Version) -> bytes:
        """The whole reply: protobuf reads joined messages as one, with their lists joined."""
        options, known = self.read.options, self.known_classes
        if "classes" in options or "where" in options:
            parts.append(_FILTERED)
        if known is not None and known not in ((listed := version.listed_classes).tag, version.name):
            parts.append(listed.message)
        return b"".join(parts)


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
    ids = None if written.ids is None else written.ids.tolist()
    return pb.WriteResponse(version=written.version, count=written.references, ids=ids).SerializeToString()


@lru_cache(maxsize=256)
def _remembered_options(message: bytes) -> Mapping[str, Any]:
    return wire.decode_options(pb.Options.FromString(message))


def _invalid(kind: type[Message]) -> InvalidInputError:
    return InvalidInputError(f"The message is no valid {kind.__name__}.")
