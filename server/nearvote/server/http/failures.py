"""Errors as HTTP has them: a status code, and JSON."""

import msgspec

from nearvote.contract import DeadlineError, InvalidInputError, LimitError, NearvoteError
from nearvote.server.http.messages import Error, Failure


class MethodError(InvalidInputError):
    """The path takes other methods."""


class StalledError(DeadlineError):
    """The body did not arrive in time."""


_BY_CLASS = {MethodError: 405, StalledError: 408, LimitError: 413}
_BY_STATUS = {
    "INVALID_ARGUMENT": 400,
    "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    "ABORTED": 409,
    "FAILED_PRECONDITION": 422,
    "UNAVAILABLE": 503,
    "DEADLINE_EXCEEDED": 504,
}
_MOST_MESSAGE_BYTES = 4096  # a message may quote the request
_MOST_ROWS = 1024


def status_of(error: NearvoteError) -> int:
    """The HTTP status code."""
    return _BY_CLASS.get(type(error)) or _BY_STATUS.get(error.status, 500)


def encode_failure(error: NearvoteError) -> bytes:
    """The body of a reply that reports an error."""
    message = str(error).encode(errors="replace")[:_MOST_MESSAGE_BYTES].decode(errors="ignore")
    rows = error.rows[:_MOST_ROWS] if isinstance(error, InvalidInputError) else ()
    return msgspec.json.encode(Failure(Error(error.reason, message, list(map(int, rows)))))
