"""Lists of integers and strings on the wire: classes, references, and the values of attributes."""

from collections.abc import Iterable
from typing import Any

from nearvote.contract.errors import InvalidInputError
from nearvote.contract.filters import Filter
from nearvote.v1 import classifier_pb2 as pb


def encode_value(value: int | str | None) -> Any:
    """The fields of a `Value` message."""
    if isinstance(value, str):
        return {"string": value if value.isascii() else value.encode(errors="backslashreplace").decode()}
    if value is None:
        return {}
    if not -(1 << 63) <= value < 1 << 63:
        raise InvalidInputError(f"Integers may have 64 bits, and {value} has more.")
    return {"integer": value}


def encode_values(values: Iterable[int | str | None]) -> Any:
    """The fields of a `Values` message."""
    return {"values": list(map(encode_value, values))}


def decode_value(value: pb.Value) -> Any:
    """An integer, a string or None."""
    return getattr(value, kind) if (kind := value.WhichOneof("kind")) else None


def decode_values(message: pb.Values) -> list[Any]:
    """The values as a list."""
    return list(map(decode_value, message.values))


def encode_filter(wanted: Filter | None) -> dict[str, Any]:
    """The fields `classes` and `where`, as far as a filter sets them."""
    fields: dict[str, Any] = {}
    if wanted and wanted.classes is not None:
        fields["classes"] = encode_values(wanted.classes)
    if wanted and wanted.where:
        if odd := [name for name, _ in wanted.where if not isinstance(name, str)]:
            raise InvalidInputError(f"An attribute's name is text, unlike {odd[0]!r:.60}.")
        fields["where"] = {"attributes": {name: encode_values(values) for name, values in wanted.where}}
    return fields


def decode_where(message: pb.Where) -> dict[str, list[Any]]:
    """The condition, in an order that equal ones share."""
    return {name: decode_values(message.attributes[name]) for name in sorted(message.attributes)}
