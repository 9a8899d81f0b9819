"""Descriptions of indexes and limits on the wire."""

import json
from dataclasses import asdict, fields
from typing import Any

from nearvote.contract.limits import Limits
from nearvote.contract.results import IndexInfo
from nearvote.contract.wire.replies import decode_labels, encode_labels
from nearvote.contract.wire.requests import decode_options, encode_options
from nearvote.v1 import classifier_pb2 as pb

_DEFAULTS = ("k", "weights", "ties", "balance", "recall", "max_distance")
_TUPLES = ("class_sizes", "shape", "given_shape", "columns", "attributes")
_SCALARS = (
    *("version", "count", "metric", "kind", "normalize", "features", "shards", "size_bytes"),
    *("resizes", "learned", "keeps_pictures", "next_id"),
)


def encode_info(name: str, info: IndexInfo) -> pb.IndexInfo:
    """Describe the index that is served as `name`."""
    return pb.IndexInfo(
        name=name,
        classes=encode_labels(list(info.classes), any(isinstance(label, str) for label in info.classes[:1])),
        defaults=encode_options({option: getattr(info, option) for option in _DEFAULTS}),
        effort=info.effort or "",
        choices=json.dumps(info.choices),
        **{field: getattr(info, field) for field in _SCALARS + _TUPLES},
    )


def decode_info(message: pb.IndexInfo) -> IndexInfo:
    """The description as the index itself gives it."""
    values: dict[str, Any] = {"max_distance": None, **decode_options(message.defaults)}
    values |= {field: getattr(message, field) for field in _SCALARS}
    values |= {field: tuple(getattr(message, field)) for field in _TUPLES}
    values["effort"] = message.effort or None
    values["choices"] = json.loads(message.choices or "{}")
    return IndexInfo(classes=tuple(decode_labels(message.classes).tolist()), **values)


def encode_limits(limits: Limits) -> pb.Limits:
    """The limits as a server reports them."""
    return pb.Limits(**asdict(limits))


def decode_limits(message: pb.Limits) -> Limits:
    """The limits that a server reported."""
    return Limits(**{field.name: getattr(message, field.name) for field in fields(Limits)})
