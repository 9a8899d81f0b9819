"""Counting a message's entries before it is parsed.

Two bytes of a message can become sixty in memory, and protobuf can't be stopped halfway. So its wire format is walked
first: tag, then a varint, fixed bytes, or a length and that many bytes, which may be a message in turn.
"""

from functools import cache
from typing import Any

import numpy as np
from google.protobuf.descriptor import FieldDescriptor

from nearvote.contract import Array
from nearvote.runtime.jit import kernel, subroutine, whole

MALFORMED = -1

_OPAQUE, _PACKED = -1, -2  # in a schema; any other value is the row of a message type
_FIELDS = 32  # no field of a request has a higher number
_DEPTH = 16  # and no request holds its own type


def count_entries(message: bytes, descriptor: Any, most: int) -> int:
    """The fields and list entries at every depth, or `MALFORMED`. It stops counting once past `most`."""
    return _count(np.frombuffer(message, np.uint8), _schema(descriptor), most)


@cache
def _schema(root: Any) -> Array:
    """For each message type and field number, what a value with a length holds."""
    types, rows = [root], []
    for descriptor in types:
        rows.append(row := [_OPAQUE] * _FIELDS)
        for field in descriptor.fields:
            if field.message_type:
                row[field.number] = len(types)
                types.append(field.message_type)
            elif field.type not in (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES):
                row[field.number] = _PACKED
    return np.array(rows, np.int64)


@subroutine
def _varint(data: Array, at: int, end: int) -> tuple[int, int]:
    """The value's lowest 56 bits, and the place after it, which is past `end` if it is cut or too long."""
    value = whole(0)
    for place in range(min(10, end - at)):
        byte = whole(data[at + place])
        if place < 8:
            value |= (byte & 127) << (7 * place)
        if byte < 128:
            return value, at + place + 1
    return value, end + 1


@kernel
def _count(data: Array, schema: Array, most: int) -> int:
    ends, types = np.full(_DEPTH, len(data)), np.zeros(_DEPTH, np.int64)
    at, depth, entries = whole(0), whole(0), whole(0)
    while at < len(data) and entries <= most:
        while at == ends[depth]:
            depth -= 1
        end = ends[depth]
        tag, at = _varint(data, at, end)
        field, wire_type = tag >> 3, tag & 7
        entries += 1
        if wire_type == 0:
            _, at = _varint(data, at, end)
        elif wire_type == 2:
            length, at = _varint(data, at, end)
            holds = schema[types[depth], field] if field < _FIELDS else _OPAQUE
            if holds >= 0 and at + length <= end:
                depth += 1
                ends[depth], types[depth] = at + length, holds
            else:
                entries += length if holds == _PACKED and at + length <= end else 0
                at += length
        elif wire_type == 1 or wire_type == 5:
            at += 8 if wire_type == 1 else 4
        else:
            return MALFORMED
        if at > end:
            return MALFORMED
    return entries
