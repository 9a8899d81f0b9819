"""Every failure that nearvote reports. A class keeps its identity across the wire through its `reason`."""

from typing import ClassVar


class NearvoteError(Exception):
    """The base of all of nearvote's errors. The message names the cause and, where there is one, the remedy."""

    reason: ClassVar[str] = "INTERNAL"
    status: ClassVar[str] = "INTERNAL"  # the name of the gRPC status code


class InvalidInputError(NearvoteError, ValueError):
    """An image, a label or an option is wrong."""

    reason = "INVALID_INPUT"
    status = "INVALID_ARGUMENT"


class LimitError(InvalidInputError):
    """The input is past a stated limit."""

    reason = "LIMIT_EXCEEDED"


class DatasetError(InvalidInputError):
    """A data set can't be read, or is ambiguous."""

    reason = "BAD_DATASET"


class NotFoundError(NearvoteError):
    """There is no such index, file or reference."""

    reason = "NOT_FOUND"
    status = "NOT_FOUND"


class DamagedIndexError(NearvoteError):
    """A stored index fails its checks."""

    reason = "DAMAGED_INDEX"
    status = "DATA_LOSS"


class StorageError(NearvoteError):
    """The file system refused a read or a write."""

    reason = "STORAGE"


class ConflictError(NearvoteError):
    """The write would replace an index, or a version of it, that the writer did not ask to replace."""

    reason = "CONFLICT"
    status = "ABORTED"


class UnsupportedError(NearvoteError):
    """This installation or this index can't do that: a missing extra, or a newer file format."""

    reason = "UNSUPPORTED"
    status = "FAILED_PRECONDITION"


class UnavailableError(NearvoteError):
    """The server or one of its shards can't be reached. Trying again may help."""

    reason = "UNAVAILABLE"
    status = "UNAVAILABLE"


class OverloadedError(UnavailableError):
    """The server's queue is full."""

    reason = "OVERLOADED"


class DeadlineError(NearvoteError):
    """The call ran out of time."""

    reason = "DEADLINE_EXCEEDED"
    status = "DEADLINE_EXCEEDED"


class UnauthenticatedError(NearvoteError):
    """The credentials are missing or wrong."""

    reason = "UNAUTHENTICATED"
    status = "UNAUTHENTICATED"
