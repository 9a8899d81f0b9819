"""A read on its way through the stages, and the work of each stage on the rows of several jobs at once.

    pictures:  weigh (headers) -> prepare (decode, encode) -> answer (search, vote, write the reply)
    arrays:                       prepare, if that is slow -> answer

A large job goes round the last two a slice at a time, so its pixels and vectors are never all in memory.
"""

import time
from collections.abc import Callable, Hashable
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nearvote.contract import (
    Array,
    DeadlineError,
    InvalidInputError,
    LimitError,
    Limits,
    SearchOptions,
    UnavailableError,
    as_rows,
)
from nearvote.images import count_pixels
from nearvote.server.calls import Read
from nearvote.server.room import Room
from nearvote.server.served import Version

_NEIGHBOR_BYTES = 32  # in a reply, until its first slice shows the truth
_SEARCH_OPTIONS = {"k", *SearchOptions.__annotations__}


class Job:
    """One read. `on_end` is called with it once, unless it is cancelled, when it has all its `parts` or an `error`."""

    def __init__(
        self, room: Room, version: Version, read: Read, limits: Limits, deadline: float, on_end: Callable[["Job"], None]
    ) -> None:
        _, queries, self.votes, self.options, self.encode, top = read
        self.room, self.version, self.limits, self.deadline, self.on_end = room, version, limits, deadline, on_end
        if not self.votes and (refused := self.options.keys() - _SEARCH_OPTIONS):
            raise InvalidInputError(f"There is no option {min(refused)!r} here: a search takes no vote.")
        self.k = version.checked_k(self.options)
        rows: Any = queries if isinstance(queries, list) else as_rows(queries, version.form)
        self.queries = rows
        self.count = len(self.queries)
        limits.check(self.count, self.k)
        if self.count * top > limits.neighbors:
            raise LimitError(f"The request asks for more than {limits.neighbors:,} labels. Split it, or lower top.")
        self.entries = self.k + top  # in the reply, for each query

        self.has_pictures = isinstance(queries, list) and self.count > 0
        self.form: Hashable = None if isinstance(queries, list) else (queries.dtype.num, self.queries.shape[1:])
        self.needs_preparing = self.has_pictures or (self.count > 0 and version.is_slow_to_prepare(self.queries))
        if not self.count:  # it is answered with nothing, in a batch of its own
            self.count, self.form = 1, object()
        self.request: Hashable = (self.votes, self.encode, repr(self.options))

        self.weighed = self.pixels = self.most_pixels = 0  # pictures, their pixels, and those of the largest
        self.vectors: Array | None = None  # prepared, of the rows from `answered` on
        self.answered = self.reply_bytes = 0
        self.parts: list[bytes] = []
        self.classes: Array | None = None
        self.error: Exception | None = None
        self.is_over = False
        self.arrived = time.perf_counter()
        self.lane: Any = None
        self.timer: Any = None
        self._request_bytes = room.size
        self.fit_room()

    @property
    def row_bytes(self) -> int:
        """What one query adds to the reply."""
        return -(-self.reply_bytes // self.answered) if self.answered else self.entries * _NEIGHBOR_BYTES

    def fit_room(self) -> None:
        """Hold room for the whole reply, as its slices so far foretell it, or refuse the job."""
        expected = self.reply_bytes + (self.count - self.answered) * self.row_bytes
        if expected > self.limits.reply_bytes:
            raise LimitError(
                f"The reply would take about {expected:,} bytes, and the limit is {self.limits.reply_bytes:,}. "
                "Split the request, or lower k."
            )
        self.room.resize(self._request_bytes + expected + (0 if self.vectors is None else self.vectors.nbytes))


class Piece(NamedTuple):
    """Consecutive rows of a job, and what a stage takes in for them."""

    job: Job
    first: int
    content: Any  # pictures or an array

    @property
    def rows(self) -> int:
        """How many they are. A job without any counts as one."""
        return len(self.content) or 1


Work: TypeAlias = Callable[[list[Piece], bool], list[Any]]


def run(work: Work, pieces: list[Piece], on_one_thread: bool = False) -> list[Any]:
    """Each piece's result, or its own error."""
    try:
        return work(pieces, on_one_thread)
    except Exception as error:
        if len(pieces) > 1 and not isinstance(error, UnavailableError | DeadlineError):
            return [run(work, [piece], on_one_thread)[0] for piece in pieces]
        return [error.within(pieces[0].first) if isinstance(error, InvalidInputError) else error] * len(pieces)


def weigh(pieces: list[Piece], _: bool) -> list[list[int]]:
    """The pixels in each picture."""
    return [pixels_of(piece.content, piece.job.limits) for piece in pieces]


def pixels_of(pictures: list[bytes], limits: Limits) -> list[int]:
    """The pixels in each picture, from its header. Refuses one that is too large."""
    counts = list(map(count_pixels, pictures))
    if (most := max(counts, default=0)) > limits.picture_pixels:
        cause = f"{most:,} pixels, past the server's limit of {limits.picture_pixels:,}"
        raise LimitError.at({counts.index(most): cause}, "Can't read {rows}.")
    return counts


def prepare(pieces: list[Piece], _: bool) -> list[Array]:
    """Each piece's vectors."""
    vectors = pieces[0].job.version.prepare(_gather(pieces))
    ends = np.cumsum([piece.rows for piece in pieces[:-1]], dtype=int)
    return np.split(vectors, ends)


def answer(pieces: list[Piece], on_one_thread: bool) -> list[tuple[bytes, Array | None]]:
    """Each piece's part of its reply, and the classes of a vote."""
    job = pieces[0].job
    result = job.version.ask(_gather(pieces), job.votes, job.options, job.needs_preparing, on_one_thread)
    classes = result.classes if job.votes else None
    return [(part, classes) for part in job.encode(result, [len(piece.content) for piece in pieces])]


def _gather(pieces: list[Piece]) -> Any:
    first = pieces[0].content
    if isinstance(first, list):
        return list(chain.from_iterable(piece.content for piece in pieces))
    # Always a copy: kernels are compiled for writable arrays, and a message's bytes are not.
    return first.copy() if len(pieces) == 1 else np.concatenate([piece.content for piece in pieces])
