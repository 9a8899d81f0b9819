"""Every failure that nearvote reports. A class keeps its identity across the wire through its `reason`."""

from collections.abc import Callable, Mapping
from typing import ClassVar, Self

MOST_NAMED = 10  # rows, in one message


class NearvoteError(Exception):
    """The base of all of nearvote's errors. The message names the cause and, where there is one, the remedy."""

    reason: ClassVar[str] = "INTERNAL"
    status: ClassVar[str] = "INTERNAL"  # the name of the gRPC status code


class InvalidInputError(NearvoteError, ValueError):
    """An image, a label or an option is wrong. `rows` holds the places in the batch that are at fault, if any are."""

    reason = "INVALID_INPUT"
    status = "INVALID_ARGUMENT"

    template = ""
    causes: Mapping[int, str] = {}

    @classmethod
    def at(
        cls, rows: int | Mapping[int, str], template: str, name: Callable[[int], str | None] = lambda _: None
    ) -> Self:
        """An error about one row, or about several with a cause for each. They take the place of `{rows}`."""
        causes = dict(rows) if isinstance(rows, Mapping) else {int(rows): ""}
        named = [": ".join(filter(None, (name(row) or f"row {row}", causes[row]))) for row in [*causes][:MOST_NAMED]]
        if len(causes) > MOST_NAMED:
            named.append(f"and {len(causes) - MOST_NAMED:,} more")
        count = f"{len(causes):,} images: " if len(causes) > 1 else ""
        error = cls(template.replace("{rows}", count + "; ".join(named), 1))
        error.template, error.causes = template, causes
        return error

    @property
    def rows(self) -> tuple[int, ...]:
        """The rows at fault, counted from 0 in the caller's batch."""
        return tuple(self.causes)

    def within(self, first: int, name: Callable[[int], str | None] = lambda _: None) -> Self:
        """A part's error as the whole batch would give it. The part began at row `first`; a row may go by a `name`."""
        moved = {first + row: cause for row, cause in self.causes.items()}
        return self.at(moved, self.template, name) if moved else self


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


class PermissionDeniedError(NearvoteError):
    """The server takes no writes, or none from this caller."""

    reason = "PERMISSION_DENIED"
    status = "PERMISSION_DENIED"
