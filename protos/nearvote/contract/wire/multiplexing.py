"""Calls and replies that travel together. Each is a whole message of one entry, so joining them takes no parsing."""

from nearvote.v1 import classifier_pb2 as pb

MOST_CALLS = 1024
"""In one message of a Multiplex stream."""

_CALL_TAGS, _REPLY_TAGS = (
    {field.name: bytes([field.number << 3 | 2]) for field in kind.DESCRIPTOR.fields} for kind in (pb.Call, pb.Reply)
)


def encode_call(number: int, field: str, request: bytes) -> bytes:
    """A `Calls` message whose one call has this id, and this request in the field of that name."""
    return _entry(number, _CALL_TAGS[field], request)


def encode_reply(number: int, field: str, outcome: bytes) -> bytes:
    """A `Replies` message whose one reply has this id, and this outcome in the field of that name."""
    return _entry(number, _REPLY_TAGS[field], outcome)


def _entry(number: int, tag: bytes, content: bytes) -> bytes:
    head = b"\x08" + _varint(number) + tag + _varint(len(content))
    return b"".join((b"\x0a", _varint(len(head) + len(content)), head, content))


def _varint(value: int) -> bytes:
    if value < 1 << 14:
        return bytes((value,) if value < 128 else (value & 127 | 128, value >> 7))
    digits = []
    while value > 127:
        digits.append(value & 127 | 128)
        value >>= 7
    return bytes((*digits, value))
