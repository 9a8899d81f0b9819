"""Queries and options on the wire. Decoding trusts nothing in a message."""

import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, TypeAlias

import numpy as np

from nearvote.contract.errors import InvalidInputError
from nearvote.contract.filters import Filter
from nearvote.contract.queries import Batch
from nearvote.contract.results import Array
from nearvote.contract.wire.values import decode_values, decode_where, encode_filter
from nearvote.v1 import classifier_pb2 as pb

Request: TypeAlias = pb.ClassifyRequest | pb.SearchRequest

_MOST_AXES = 8


def _names(enum: Any) -> dict[int, str]:
    """An enum's values by number, as Python spells them: WEIGHTS_UNIFORM is "uniform"."""
    return {number: name.rpartition("_")[2].lower() for name, number in enum.items() if number}


_DTYPES = {number: np.dtype(name).newbyteorder("<") for number, name in _names(pb.DataType).items()}
_DATA_TYPES: dict[np.dtype[Any], Any] = {dtype: number for number, dtype in _DTYPES.items()}
_CHOICES = {"weights": _names(pb.Weights), "ties": _names(pb.Ties)}


def encode_tensor(array: Array, tensor: pb.Tensor) -> None:
    """Fill `tensor` with an array of real numbers."""
    if array.dtype not in _DATA_TYPES:  # big-endian, or wider than a double
        array = array.astype(f"<{array.dtype.kind}{min(array.itemsize, 8)}")
    tensor.data = array.tobytes()
    tensor.shape.extend(array.shape)
    tensor.type = _DATA_TYPES[array.dtype]


def decode_queries(request: Request | pb.Add) -> Batch:
    """A request's array, read-only, or its encoded pictures. Never a path."""
    images = request.images[:]
    if request.HasField("tensor") == bool(images):
        raise InvalidInputError("A request holds either a tensor or images; this one has both or neither.")
    if images:
        return list(images)
    tensor = request.tensor
    if (dtype := _DTYPES.get(tensor.type)) is None:
        raise InvalidInputError(f"The tensor's type must be a DataType such as DATA_TYPE_UINT8, not {tensor.type}.")
    shape, data = tuple(tensor.shape[: _MOST_AXES + 1]), tensor.data
    if len(shape) > _MOST_AXES:
        raise InvalidInputError(f"The tensor has {len(tensor.shape):,} axes, and a batch of images has at most 4.")
    if min(shape or (0,)) >= 0 and math.prod(shape) * dtype.itemsize == len(data):
        try:
            return np.ndarray(shape, dtype, data)
        except ValueError:  # no values, on axes too long for any array
            pass
    raise InvalidInputError(f"The tensor's {len(data):,} bytes don't make {dtype.name} values of shape {shape}.")


def encode_options(options: Mapping[str, Any], wanted: Filter | None = None) -> pb.Options:
    """The options that are not None. Only their types are checked: their ranges are the index's to judge."""
    fields = {name: option_field(name, value) for name, value in options.items() if value is not None}
    return pb.Options(**fields, **encode_filter(wanted))


def option_field(name: str, value: Any) -> Any:
    """An option's value as its field takes it."""
    is_flag = isinstance(value, bool | np.bool_)
    if name in _CHOICES:
        numbers = {choice: number for number, choice in _CHOICES[name].items()}
        if isinstance(value, str) and value in numbers:
            return numbers[value]
        accepted = f"one of {', '.join(numbers)}"
    elif name == "balance":
        if is_flag:
            return bool(value)
        accepted = "True or False"
    elif name in ("k", "nprobe"):
        if isinstance(value, Integral) and not is_flag and int(value).bit_length() < 64:
            return int(value)
        accepted = "a whole number from 1"
    else:
        if isinstance(value, Real) and not is_flag:
            return float(value)
        accepted = "a number"
    raise InvalidInputError(f"{name} must be {accepted}, not {value!r}.")


def decode_options(message: pb.Options) -> dict[str, Any]:
    """The options that are set, as keyword arguments."""
    options = {field.name: value for field, value in message.ListFields()}
    if "classes" in options:
        options["classes"] = decode_values(message.classes)
    if "where" in options:
        options["where"] = decode_where(message.where)
    for name, choices in _CHOICES.items():
        if number := options.pop(name, 0):
            if number not in choices:
                raise InvalidInputError(f"{name} must be one of {', '.join(choices.values())}, not number {number}.")
            options[name] = choices[number]
    return options
