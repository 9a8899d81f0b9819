"""One change to an index, already checked, as it is applied and as the log holds it."""

import json
import secrets
import struct
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, Literal, NamedTuple

import numpy as np

from nearvote.contract import Array

_LENGTH = struct.Struct("<Q")


def new_version() -> str:
    """A name for one state of an index. It is random, so that two writers never pick the same."""
    return secrets.token_hex(8)


class Change(NamedTuple):
    """Each action uses some of the fields, and any may bring new `settings`."""

    action: Literal["add", "remove", "relabel", "rename", "set"]
    ids: Sequence[int] = ()  # what the caller is told. An add's new references take the next free ids.
    labels: Sequence[Any] = ()  # of new or relabelled references; for a rename, pairs of an old and a new one
    fields: Mapping[str, Sequence[Any]] = {}  # the new references' names and attributes
    settings: Mapping[str, Any] = {}
    request_id: str | None = None
    version: str = ""  # that it leads to
    features: Array | None = None
    pictures: Sequence[bytes] = ()


def encode_changes(changes: Sequence[Change]) -> list[bytes | memoryview]:
    """Pieces of bytes: the length of a JSON list, that list, and each change's features and pictures."""
    records, pieces = [], list[bytes | memoryview]()
    for *plain, features, pictures in changes:
        layout = None
        if features is not None:
            layout = features.dtype.str, features.shape
            pieces.append(np.ascontiguousarray(features).reshape(-1).view(np.uint8).data)
        records.append([plain, layout, list(map(len, pictures))])
        pieces += pictures
    text = json.dumps(records, separators=(",", ":")).encode()
    return [_LENGTH.pack(len(text)), text, *pieces]


def decode_changes(data: bytes) -> list[Change]:
    """The inverse of `encode_changes`, for the pieces joined."""
    at = _LENGTH.size + _LENGTH.unpack_from(data)[0]
    changes = []
    for plain, layout, sizes in json.loads(data[_LENGTH.size : at]):
        features = None
        if layout:
            features = np.ndarray(layout[1], layout[0], data, at).copy()  # kernels want it aligned
            at += features.nbytes
        pictures = [data[start:end] for start, end in pairwise(accumulate(sizes, initial=at))]
        changes.append(Change._make([*plain, features, pictures]))
        at += sum(sizes)
    return changes
