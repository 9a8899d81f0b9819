"""A checked request, and the running of several requests' queries as one batch."""

import asyncio
import time
from collections.abc import Hashable, Mapping
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from nearvote.contract import (
    LIMITS,
    Batch,
    InvalidInputError,
    LimitError,
    SearchOptions,
    UnavailableError,
    as_rows,
    wire,
)
from nearvote.images import MAX_PIXELS, count_pixels
from nearvote.server.catalog import Served
from nearvote.v1 import classifier_pb2 as pb

_REPLY_BYTES_A_NEIGHBOR = 32
_SEARCH_OPTIONS = {"k", *SearchOptions.__annotations__}
_OPTION_BYTES = 64  # more is padding with unknown fields, which must not stay in memory


class Job:
    """One request's work. Jobs with equal keys can share a batch."""

    def __init__(self, served: Served, request: wire.Request, message_bytes: int) -> None:
        self.served = served
        self.votes = isinstance(request, pb.ClassifyRequest)
        options = request.options.SerializeToString()
        self.options = _remembered_options(options) if len(options) <= _OPTION_BYTES else _options(options)
        if not self.votes and (refused := self.options.keys() - _SEARCH_OPTIONS):
            raise InvalidInputError(f"There is no option {min(refused)!r} here: a search takes no vote.")
        queries = wire.decode_queries(request)
        self.queries: Batch = queries if isinstance(queries, list) else as_rows(queries, served.form)
        self.count = len(self.queries)
        form: Hashable = None if isinstance(self.queries, list) else (self.queries.dtype.num, self.queries.shape[1:])
        if not self.count:  # it is answered with nothing, in a batch of its own
            self.count, form = 1, object()
        self.key: Hashable = (served.name, served.info.version, self.votes, form, *self.options.items())

        k = self.options.get("k", served.info.k)
        if not 0 < k <= served.info.count:
            served.index.resolve(k)  # raises, in the index's own words
        LIMITS.check(self.count, k)
        self.size = message_bytes + self.count * k * _REPLY_BYTES_A_NEIGHBOR

        self.suffix = b""
        if isinstance(request, pb.ClassifyRequest) and request.HasField("classes_unless_version"):
            self.suffix = b"" if request.classes_unless_version == served.info.version else served.classes
        self.taken = 0  # rows handed to the engine so far
        self.replies: list[bytes] = []
        self.arrived = time.perf_counter()
        self.answer: asyncio.Future[bytes | Exception] = asyncio.get_running_loop().create_future()


def _options(message: bytes) -> Mapping[str, Any]:
    return wire.decode_options(pb.Options.FromString(message))


_remembered_options = lru_cache(maxsize=256)(_options)


class Piece(NamedTuple):
    """Consecutive rows of a job."""

    job: Job
    first: int
    rows: int


def run(pieces: list[Piece], *, on_one_thread: bool = False) -> list[bytes | Exception]:
    """Each piece's part of its reply, or its own error. The pieces' jobs have one key."""
    try:
        return [*_answer(pieces, on_one_thread)]
    except Exception as error:
        if len(pieces) > 1 and not isinstance(error, UnavailableError):
            return [run([piece], on_one_thread=on_one_thread)[0] for piece in pieces]
        return [error.within(pieces[0].first) if isinstance(error, InvalidInputError) else error] * len(pieces)


def _answer(pieces: list[Piece], on_one_thread: bool) -> list[bytes]:
    job = pieces[0].job
    index, queries = job.served.serial if on_one_thread else job.served.index, _gather(pieces)
    if job.votes:
        votes = index.classify(queries, **job.options)
        return wire.encode_votes(votes, _counts(pieces, len(votes.labels)))
    found = index.search(queries, **job.options)
    return wire.encode_neighbors(found, _counts(pieces, len(found.ids)))


def _counts(pieces: list[Piece], total: int) -> list[int]:
    return [total] if len(pieces) == 1 else [piece.rows for piece in pieces]


def _gather(pieces: list[Piece]) -> Batch:
    job = pieces[0].job
    if isinstance(job.queries, list):
        for piece in pieces:
            if piece.first == 0:
                _check_pixels(piece.job.queries)
        return list(chain.from_iterable(job.queries[first : first + rows] for job, first, rows in pieces))
    # Always a copy: kernels are compiled for writable arrays, and a message's bytes are not.
    if len(pieces) == 1 and pieces[0].rows == job.count:
        return job.queries.copy()
    return np.concatenate([job.queries[first : first + rows] for job, first, rows in pieces])


def _check_pixels(pictures: Batch) -> None:
    """Refuse a request that would decode to too much, from its pictures' headers."""
    if len(pictures) * MAX_PIXELS > LIMITS.pixels:
        total = 0
        for picture in pictures:
            total += count_pixels(picture)
            if total > LIMITS.pixels:
                raise LimitError(f"The request's images hold more than {LIMITS.pixels:,} pixels in all. Split it.")
