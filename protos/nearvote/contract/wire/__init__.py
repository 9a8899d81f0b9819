"""The contract's types as the messages of `nearvote.v1`. Each module holds both directions, so they change together."""

from nearvote.contract.wire.changes import decode_change
from nearvote.contract.wire.descriptions import decode_info, decode_limits, encode_info, encode_limits
from nearvote.contract.wire.multiplexing import MOST_CALLS, encode_call, encode_reply
from nearvote.contract.wire.replies import (
    decode_labels,
    decode_neighbors,
    decode_votes,
    encode_classes,
    encode_labels,
    encode_neighbors,
    encode_votes,
)
from nearvote.contract.wire.requests import (
    Request,
    decode_options,
    decode_queries,
    encode_options,
    encode_tensor,
    option_field,
)
from nearvote.contract.wire.security import bearer, is_loopback, read_credential
from nearvote.contract.wire.status import decode_error, decode_failure, encode_error, encode_failure
from nearvote.contract.wire.values import encode_filter, encode_value, encode_values
from nearvote.v1 import classifier_pb2

SERVICE: str = classifier_pb2.DESCRIPTOR.services_by_name["Classifier"].full_name

PING_SECONDS = 30
"""How often a client with calls in progress may check that the server's machine is still there."""

__all__ = [
    "MOST_CALLS",
    "PING_SECONDS",
    "SERVICE",
    "Request",
    "bearer",
    "decode_change",
    "decode_error",
    "decode_failure",
    "decode_info",
    "decode_labels",
    "decode_limits",
    "decode_neighbors",
    "decode_options",
    "decode_queries",
    "decode_votes",
    "encode_call",
    "encode_classes",
    "encode_error",
    "encode_failure",
    "encode_filter",
    "encode_info",
    "encode_labels",
    "encode_limits",
    "encode_neighbors",
    "encode_options",
    "encode_reply",
    "encode_tensor",
    "encode_value",
    "encode_values",
    "encode_votes",
    "is_loopback",
    "option_field",
    "read_credential",
]
