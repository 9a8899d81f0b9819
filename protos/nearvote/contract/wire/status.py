"""Errors on the wire: a canonical status code, and the class's reason in a `google.rpc.ErrorInfo`."""

from collections.abc import Iterable
from typing import Any

import grpc
from google.rpc import error_details_pb2, status_pb2

from nearvote.contract import errors
from nearvote.v1 import classifier_pb2 as pb

_DOMAIN = "nearvote"
_DETAILS_KEY = "grpc-status-details-bin"

# The text travels twice in metadata, once percent-encoded at up to three times its size. From 8 KB in all,
# peers refuse metadata at random.
_MOST_MESSAGE_BYTES = 1500
_MOST_ROWS, _MOST_CAUSE_LENGTH = 128, 160

_BY_REASON = {
    kind.reason: kind
    for kind in vars(errors).values()
    if isinstance(kind, type) and issubclass(kind, errors.NearvoteError)
}

# Statuses that gRPC itself or a proxy gives, and that so come without a reason.
_BY_CODE: dict[grpc.StatusCode, tuple[type[errors.NearvoteError], str]] = {
    grpc.StatusCode.UNAVAILABLE: (
        errors.UnavailableError,
        "No server answers at {}. Check that it runs, and that both sides agree on TLS.",
    ),
    grpc.StatusCode.CANCELLED: (errors.UnavailableError, "The call to {} was cut off."),
    grpc.StatusCode.DEADLINE_EXCEEDED: (errors.DeadlineError, "The call to {} ran out of time. Raise the timeout."),
    grpc.StatusCode.RESOURCE_EXHAUSTED: (errors.LimitError, "The request is past a limit of {}."),
    grpc.StatusCode.UNAUTHENTICATED: (errors.UnauthenticatedError, "{} refused the credentials."),
    grpc.StatusCode.UNIMPLEMENTED: (errors.UnsupportedError, "{} is no nearvote server, or an older one."),
}


def encode_failure(error: errors.NearvoteError) -> pb.Failure:
    """An error as the outcome of one call among many."""
    message = str(error).encode(errors="replace")[:_MOST_MESSAGE_BYTES].decode(errors="ignore")
    code = grpc.StatusCode[error.status].value[0]
    return pb.Failure(code=code, message=message, reason=error.reason, metadata=_rows(error))


def decode_failure(failure: pb.Failure) -> errors.NearvoteError:
    """The error that a server reported."""
    kind, about = _BY_REASON.get(failure.reason, errors.NearvoteError), failure.metadata
    if "rows" in about and issubclass(kind, errors.InvalidInputError):
        return kind.at({int(row): about.get(f"cause_{row}", "") for row in about["rows"].split(",")}, about["template"])
    return kind(failure.message)


def encode_error(error: errors.NearvoteError) -> tuple[grpc.StatusCode, str, tuple[tuple[str, bytes], ...]]:
    """The code, the message and the trailing metadata that a call fails with."""
    failure = encode_failure(error)
    status = status_pb2.Status(code=failure.code, message=failure.message)
    status.details.add().Pack(
        error_details_pb2.ErrorInfo(reason=failure.reason, domain=_DOMAIN, metadata=dict(failure.metadata))
    )
    return grpc.StatusCode[error.status], failure.message, ((_DETAILS_KEY, status.SerializeToString()),)


def decode_error(failure: Any, address: str) -> errors.NearvoteError:
    """The error behind a failed call to `address`, blocking or asynchronous."""
    reason, about = _info(failure.trailing_metadata() or ())
    if reason in _BY_REASON:
        return decode_failure(pb.Failure(message=failure.details(), reason=reason, metadata=about))
    kind, message = _BY_CODE.get(failure.code(), (errors.NearvoteError, "The call to {} failed."))
    cause = (failure.details() or "").rpartition("last error: ")[2]
    return kind(f"{message.format(address)} ({failure.code().name}: {cause})")


def _rows(error: errors.NearvoteError) -> dict[str, str]:
    """The rows at fault, from which a client that has split its batch words the error anew."""
    if not isinstance(error, errors.InvalidInputError) or not error.rows:
        return {}
    causes = {f"cause_{row}": error.causes[row][:_MOST_CAUSE_LENGTH] for row in error.rows[: errors.MOST_NAMED]}
    return {"rows": ",".join(map(str, error.rows[:_MOST_ROWS])), "template": error.template, **causes}


def _info(metadata: Iterable[tuple[str, Any]]) -> tuple[str, dict[str, str]]:
    info = error_details_pb2.ErrorInfo()
    for key, value in metadata:
        if key == _DETAILS_KEY:
            for detail in status_pb2.Status.FromString(value).details:
                if detail.Unpack(info) and info.domain == _DOMAIN:
                    return str(info.reason), dict(info.metadata)
    return "", {}
