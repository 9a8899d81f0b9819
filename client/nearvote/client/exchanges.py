"""One call's requests, and the results from their replies."""

from collections import deque
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np

from nearvote.client.results import join_neighbors, join_votes, neighbor_rows, vote_rows
from nearvote.contract import (
    LIMITS,
    Array,
    Batch,
    Filter,
    Form,
    InvalidInputError,
    LimitError,
    NearvoteError,
    Neighbors,
    Picture,
    SearchOptions,
    UnsupportedError,
    VoteOptions,
    Votes,
    as_rows,
    wire,
)
from nearvote.contract.pictures import encoded, path_of
from nearvote.v1 import classifier_pb2 as pb

Result = TypeVar("Result", Neighbors, Votes)

# Parts this size keep the engine efficient, let the server start early, and pass proxies' usual 4 MiB limit.
PART_BYTES = 1 << 20
_PART_NEIGHBORS = 1 << 14  # within the limit on a reply, even with the longest labels and names
_PART_PICTURES = 128  # few enough for the limit on decoded pixels, however well they compress
_MERGED_K = 256
_ENVELOPE_BYTES = 4096  # room in a message for everything but its queries


class Classes(NamedTuple):
    """An index's classes, and the server's name for that list."""

    tag: str
    labels: Array


@dataclass(slots=True)
class Memory:
    """What a client remembers between calls, so that replies need not repeat it."""

    classes: list[Classes] = field(default_factory=lambda: [Classes("", np.empty(0))] * 2)  # unfiltered, and filtered
    single: tuple[int, ...] | None = None  # a shape that the index has taken for one query


class _Part(NamedTuple):
    """A request that awaits its reply."""

    batch: Batch
    first: int
    continued: bool
    classes: Classes


class Exchange(Generic[Result]):
    """Makes the requests for one batch or several, and takes their replies in the same order."""

    method: ClassVar[str]
    accepted: ClassVar[tuple[str, ...]]

    def __init__(self, index: str, memory: Memory, k: int | None, options: Mapping[str, Any]) -> None:
        self._index: str = index
        self._memory: Memory = memory
        wanted = None
        if "classes" in options or "where" in options:
            options = dict(options)
            wanted = Filter.of(options.pop("classes", None), options.pop("where", None))
        self._is_filtered: bool = wanted is not None
        try:
            self._options = _remembered_options(self.accepted, wanted, k=k, **options)
        except TypeError:  # an unhashable value goes on to be refused
            self._options = _checked_options(self.accepted, wanted, k=k, **options)
        self._k = self._options.k if self._options else 0
        self._waiting: deque[_Part] = deque()
        self._results: list[Result] = []

    def whole(self, batch: Batch) -> wire.Request | None:
        """The one request for a batch that fits it on any index, or else None."""
        if isinstance(batch, list):
            return next(self._picture_requests(batch, 1, LIMITS.message_bytes)) if len(batch) == 1 else None
        return self._tensor_request(batch, batch, 0, False) if self._fits(batch) else None

    def split(self, batch: Batch, description: pb.DescribeResponse) -> Iterator[wire.Request]:
        """The requests for a batch of any size. Files are read as their turn comes."""
        if request := self.whole(batch):
            yield request
            return
        (index,), limits = description.indexes, wire.decode_limits(description.limits)
        k = max(1, self._k or index.defaults.k)
        most_rows = max(1, min(limits.queries, min(limits.neighbors, _PART_NEIGHBORS) // k))
        if isinstance(batch, list):
            yield from self._picture_requests(batch, most_rows, limits.message_bytes)
            return
        rows = as_rows(batch, Form.of(index))
        if len(rows) <= 1:
            if batch.nbytes > limits.message_bytes - _ENVELOPE_BYTES:
                raise LimitError(f"An image of shape {batch.shape} is too large for one request.")
            yield self._tensor_request(batch, batch, 0, False)
            return
        size = max(1, min(most_rows, PART_BYTES // rows[0].nbytes))
        for first in range(0, len(rows), size):
            yield self._tensor_request(batch, rows[first : first + size], first, first + size < len(rows))

    def receive(self, reply: Any) -> list[Result]:
        """Take the next reply. It gives its batch's result if it is the last part, and otherwise nothing."""
        part = self._waiting.popleft()
        self._results.append(self.decode(reply, part.classes))
        if part.continued:
            return []
        results, self._results = self._results, []
        return results if len(results) == 1 else [self._join(results)]

    def explained(self, error: NearvoteError) -> NearvoteError:
        """The server's error for the next part, in terms of the caller's batch."""
        if not self._waiting or not isinstance(error, InvalidInputError):
            return error
        batch, first, *_ = self._waiting[0]
        return error.within(first, lambda row: path_of(batch[row]) if row < len(batch) else None)

    def is_slight(self, batch: Batch, most_bytes: int) -> bool:
        """Whether the batch is an array so small that the call itself is much of its cost."""
        size = self._options.ByteSize() if self._options else 0
        return not isinstance(batch, list) and batch.nbytes + size <= most_bytes and self._fits(batch)

    def merging_key(self, batch: Array) -> Hashable:
        """What calls must share to become one request. None unless the batch is known to be a single query."""
        if batch.shape != self._memory.single or self._k > _MERGED_K:
            return None
        return self.method, self._index, id(self._options), batch.dtype, batch.shape

    def note(self, batch: Array, result: Result) -> None:
        """Learn from a result whether such a batch is a single query."""
        found = result.neighbors if isinstance(result, Votes) else result
        if len(found.ids) == 1:
            self._memory.single = batch.shape

    def known_classes(self) -> Classes:
        """The classes that a reply need not list again."""
        return self._memory.classes[self._is_filtered]

    def request(self, continued: bool, classes: Classes) -> wire.Request:
        """A request that lacks only its queries."""
        raise NotImplementedError

    def decode(self, reply: Any, classes: Classes) -> Result:
        """The result in a reply to such a request."""
        raise NotImplementedError

    def rows(self, result: Result) -> list[Result]:
        """Each query's own result."""
        raise NotImplementedError

    def _check_filtered(self, reply: pb.SearchResponse | pb.ClassifyResponse) -> None:
        if self._is_filtered and not reply.filtered:
            raise UnsupportedError("This server has no filters. Upgrade nearvote there, or drop classes and where.")

    def _fits(self, batch: Array) -> bool:
        most_rows = max(1, _PART_NEIGHBORS // self._k) if self._k else LIMITS.neighbors // LIMITS.k
        return batch.nbytes <= PART_BYTES and (batch.ndim < 2 or len(batch) <= most_rows)

    def _tensor_request(self, batch: Array, part: Array, first: int, continued: bool) -> wire.Request:
        request = self._start(batch, first, continued)
        wire.encode_tensor(part, request.tensor)
        return request

    def _picture_requests(self, pictures: list[Picture], most: int, message_bytes: int) -> Iterator[wire.Request]:
        for first, images in picture_parts(pictures, most, message_bytes):
            request = self._start(pictures, first, first + len(images) < len(pictures))
            request.images.extend(images)
            yield request

    def _start(self, batch: Batch, first: int, continued: bool) -> wire.Request:
        classes = self.known_classes()
        self._waiting.append(_Part(batch, first, continued, classes))
        return self.request(continued, classes)

    def _join(self, parts: list[Result]) -> Result:
        raise NotImplementedError


class Searching(Exchange[Neighbors]):
    """The exchange of `search`."""

    method = "Search"
    accepted = tuple(SearchOptions.__annotations__)

    def request(self, continued: bool, classes: Classes) -> wire.Request:
        return pb.SearchRequest(index=self._index, options=self._options, continued=continued)

    def decode(self, reply: pb.SearchResponse, classes: Classes) -> Neighbors:
        self._check_filtered(reply)
        return wire.decode_neighbors(reply)

    def _join(self, parts: list[Neighbors]) -> Neighbors:
        return join_neighbors(parts)

    def rows(self, result: Neighbors) -> list[Neighbors]:
        return neighbor_rows(result)


class Classifying(Exchange[Votes]):
    """The exchange of `classify`."""

    method = "Classify"
    accepted = tuple(VoteOptions.__annotations__)

    def request(self, continued: bool, classes: Classes) -> wire.Request:
        return pb.ClassifyRequest(
            index=self._index, options=self._options, continued=continued, classes_unless_version=classes.tag
        )

    def decode(self, reply: pb.ClassifyResponse, classes: Classes) -> Votes:
        self._check_filtered(reply)
        if reply.HasField("classes"):
            classes = Classes(reply.classes_tag or reply.version, wire.decode_labels(reply.classes))
            self._memory.classes[self._is_filtered] = classes
            classes.labels.flags.writeable = False  # every result shares it
        return wire.decode_votes(reply, classes.labels)

    def _join(self, parts: list[Votes]) -> Votes:
        return join_votes(parts)

    def rows(self, result: Votes) -> list[Votes]:
        return vote_rows(result)


def picture_parts(pictures: list[Picture], most: int, message_bytes: int) -> Iterator[tuple[int, list[bytes]]]:
    """The first row and the files' bytes of each part, of `most` pictures at most. They are read in their turn."""
    images: list[bytes] = []
    first = size = 0
    for row, picture in enumerate(pictures):
        image = encoded(picture, row, message_bytes - _ENVELOPE_BYTES)
        if images and (len(images) == min(most, _PART_PICTURES) or size + len(image) > PART_BYTES):
            yield first, images
            images, first, size = [], row, 0
        images.append(image)
        size += len(image)
    yield first, images


def check_names(options: Mapping[str, Any], accepted: tuple[str, ...]) -> None:
    """Refuse an option that there is not."""
    if unknown := options.keys() - accepted:
        raise InvalidInputError(f"There is no option {min(unknown)!r} here. The options are {', '.join(accepted)}.")


def _checked_options(
    accepted: tuple[str, ...], wanted: Filter | None, /, k: int | None, **options: Any
) -> pb.Options | None:
    check_names(options, accepted)
    return wire.encode_options({"k": k, **options}, wanted) if options or wanted or k is not None else None


_remembered_options = lru_cache(maxsize=256, typed=True)(_checked_options)
