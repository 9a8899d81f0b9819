"""A segment: some references that never change, with their searcher and all that is kept of them but their labels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, Self, TypeVar

import numpy as np

from nearvote.contract import Array, Kind
from nearvote.search import Found, Mask, References, Scan, Searcher, Space
from nearvote.store.columns import NO_BLOBS, NO_VALUES, Blobs, Column, Field
from nearvote.store.manifest import SegmentRecord

Value = TypeVar("Value")

NAMES = ""
"""The key of the names among the fields. No attribute can have it."""


class Lazy(Generic[Value]):
    """A value that is made at its first use. Threads that race only make it twice."""

    __slots__ = ("_made", "_make")

    def __init__(self, make: Callable[[], Value]) -> None:
        self._make, self._made = make, list[Value]()

    @staticmethod
    def of(value: Value) -> "Lazy[Value]":
        """One that is made already."""
        return Lazy(lambda: value)

    def __call__(self) -> Value:
        if not self._made:
            self._made.append(self._make())
        return self._made[0]

    def __reduce__(self) -> tuple[object, ...]:
        return Lazy.of, (self(),)


class Remote(Protocol):
    """A segment's searcher in other processes."""

    def start(
        self, queries: Array, k: int, recall: float, nprobe: int | None, allowed: Mask | None
    ) -> Callable[[], Found]:
        """Send a search on its way. The result waits for the answer."""

    def healthy(self) -> bool:
        """Whether it can answer."""


NOTHING: Lazy[Any] = Lazy.of(None)


@dataclass(frozen=True, eq=False)
class Segment:
    """Its parts are read from disk, and verified, only when they are needed."""

    ids: Array  # ascending
    kind: Kind
    dtype: np.dtype[Any]  # of the searcher's values
    engine: Lazy[Searcher]
    fields: Lazy[Mapping[str, Field]]
    unlearned: Lazy[Array | None] = NOTHING  # the features, where the searcher holds learned vectors
    pictures: Lazy[Blobs | None] = NOTHING
    trained: int | None = None  # for a shard, the highest id that its searcher was trained on; None for a small one
    record: SegmentRecord | None = None  # if it was read from a folder
    remote: Remote | None = None

    @classmethod
    def of(
        cls,
        engine: Searcher,
        fields: Mapping[str, Field],
        unlearned: Array | None,
        pictures: Blobs | None,
        **more: Any,
    ) -> Self:
        """A segment in memory."""
        parts = Lazy.of(engine), Lazy.of(fields), Lazy.of(unlearned), Lazy.of(pictures)
        return cls(engine.ids, engine.kind, engine.references.values.dtype, *parts, **more)

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def is_shard(self) -> bool:
        """Whether it is one of the large segments that a build makes. Those are never merged with each other."""
        return self.trained is not None

    def features(self, rows: Array) -> Array:
        """The features at these rows, as they were given."""
        unlearned = self.unlearned()
        return self.engine().vectors(self.ids[rows]) if unlearned is None else np.asarray(unlearned[rows])


@dataclass(frozen=True, eq=False, kw_only=True)
class Tail(Segment):
    """The latest references, which are scanned. Each add makes a longer tail over the same buffers."""

    buffers: tuple[Column, ...]  # the ids, the values, and any unlearned features

    @classmethod
    def grown(
        cls,
        tail: "Tail | None",
        space: Space,
        arrays: Sequence[Array],
        fields: Mapping[str, Sequence[Any]],
        pictures: Sequence[bytes],
    ) -> Self:
        """`tail` and more references. `arrays` are their parts of `buffers`."""
        old = tail.buffers if tail else [Column(array[:0]) for array in arrays]
        ids, values, *unlearned = buffers = tuple(map(Column.extended, old, arrays))
        held, absent = tail.fields() if tail else {}, [None] * len(arrays[0])
        grown = {
            key: (held[key] if key in held else Field.absent(len(tail)) if tail else NO_VALUES).extended(
                fields.get(key, absent)
            )
            for key in {*held, *fields}
        }
        kept = ((tail and tail.pictures()) or NO_BLOBS).extended(pictures) if pictures else None
        engine = Scan(space, References(values.values, ids.values))
        return cls.of(engine, grown, unlearned[0].values if unlearned else None, kept, buffers=buffers)
