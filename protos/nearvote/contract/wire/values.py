"""Lists of integers and strings on the wire: classes, references, and the values of attributes."""

import os
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

from nearvote.contract.errors import InvalidInputError
from nearvote.v1 import classifier_pb2 as pb


def value_fields(value: object, what: str = "attributes") -> Any:
    """The fields of a `Value` message."""
    if isinstance(value, str | os.PathLike):
        return {"string": os.fspath(value)}
    if value is None:
        return {}
    if isinstance(value, Integral) and -(1 << 63) <= int(value) < 1 << 63:
        return {"integer": int(value)}
    raise InvalidInputError(f"{what} must be 64-bit integers or strings, not {value!r:.60}.")


def encode_values(values: Any, what: str) -> pb.Values:
    """One value, or any collection of them."""
    values = values.tolist() if hasattr(values, "tolist") else values
    listed = values if isinstance(values, Iterable) and not isinstance(values, str | bytes) else [values]
    return pb.Values(values=[value_fields(value, what) for value in listed])


def decode_value(value: pb.Value) -> Any:
    """An integer, a string or None."""
    return getattr(value, kind) if (kind := value.WhichOneof("kind")) else None


def decode_values(message: pb.Values) -> list[Any]:
    """The values as a list."""
    return list(map(decode_value, message.values))


def encode_where(where: Mapping[str, Any]) -> pb.Where:
    """A condition on attributes."""
    return pb.Where(attributes={name: encode_values(values, name) for name, values in where.items()})


def decode_where(message: pb.Where) -> dict[str, list[Any]]:
    """The condition, in an order that equal ones share."""
    return {name: decode_values(message.attributes[name]) for name in sorted(message.attributes)}
