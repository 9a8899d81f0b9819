"""The contract's types as the messages of `nearvote.v1`. Each module holds both directions, so they change together."""

from nearvote.contract.wire.descriptions import decode_info, decode_limits, encode_info, encode_limits
from nearvote.contract.wire.replies import (
    decode_labels,
    decode_neighbors,
    decode_votes,
    encode_classes,
    encode_neighbors,
    encode_votes,
)
from nearvote.contract.wire.requests import Request, decode_options, decode_queries, encode_options, encode_tensor
from nearvote.contract.wire.security import bearer, is_loopback, read_credential
from nearvote.contract.wire.status import decode_error, encode_error
from nearvote.v1 import classifier_pb2

SERVICE: str = classifier_pb2.DESCRIPTOR.services_by_name["Classifier"].full_name

SIZE_HEADER = "nearvote-request-bytes"
"""Announces a large request's size, so that a full server can refuse it before it is uploaded."""

__all__ = [
    "SERVICE",
    "SIZE_HEADER",
    "Request",
    "bearer",
    "decode_error",
    "decode_info",
    "decode_labels",
    "decode_limits",
    "decode_neighbors",
    "decode_options",
    "decode_queries",
    "decode_votes",
    "encode_classes",
    "encode_error",
    "encode_info",
    "encode_limits",
    "encode_neighbors",
    "encode_options",
    "encode_tensor",
    "encode_votes",
    "is_loopback",
    "read_credential",
]
