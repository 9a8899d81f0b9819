"""One version of an index. It is immutable, so a call sees it whole while other threads make later ones."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np

from nearvote.contract import Array, Filter, InvalidInputError, Kind
from nearvote.features.pipeline import Pipeline
from nearvote.search import Found, Queries, Stored, merge
from nearvote.store.changes import new_version
from nearvote.store.columns import NO_VALUES, Column, Field, hashes_of
from nearvote.store.geometry import Geometry
from nearvote.store.labels import REMOVED, Labels
from nearvote.store.manifest import Manifest
from nearvote.store.members import MOST_FILTERS, Member, Selection
from nearvote.store.segment import NAMES, Segment

_DECODED_AT_ONCE = 1 << 14  # values; no other thread runs meanwhile


class Drift(NamedTuple):
    """Running totals of how much has changed since the build. What was fitted notes them, to tell when it is stale."""

    references: float = 0.0  # the shares of the index that were added, removed or relabelled
    classes: float = 0.0  # the shares of the classes that were new or doubled in size


class Shown:
    """Fields' values as objects by id, for results. An id's never change, so a line of snapshots shares them."""

    def __init__(self, columns: dict[str, Column] | None = None) -> None:
        self.columns = columns or {}
        self._end: int | None = None  # the next id of the latest snapshot in the line, once there has been an add
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[object, ...]:
        return Shown, ()

    def after(self, old_end: int, end: int) -> "Shown":
        """For a snapshot with more ids. If another has gone on from the same one, this starts a line of its own."""
        with self._lock:
            if self._end in (None, old_end):
                self._end = end
                return self
        own = Shown({key: Column(column.values[:old_end]) for key, column in list(self.columns.items())})
        return own.after(old_end, end)


@dataclass(frozen=True, eq=False)
class Snapshot:
    """`settings` (JSON), `parts` (arrays) and `memo` (neither stored) belong to the layer above."""

    pipeline: Pipeline
    geometry: Geometry
    labels: Labels
    members: tuple[Member, ...]  # in the order of searching: the shards, the small segments, the tails
    fields: tuple[str, ...]  # the keys of every field that any reference has had
    settings: Mapping[str, Any]
    shown: Shown = field(default_factory=Shown)
    parts: Mapping[str, Stored] = field(default_factory=dict)
    memo: dict[Any, Any] = field(default_factory=dict)  # shared with later snapshots, until `parts` are replaced
    drift: Drift = field(default_factory=Drift)
    receipts: Field = NO_VALUES  # what recent changes answered, by their request ids
    identity: str = field(default_factory=new_version)  # of the index, through all of its versions
    version: str = field(default_factory=new_version)
    manifest: Manifest | None = None  # that it, or an earlier snapshot, was read from
    cache: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)  # of this snapshot alone

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__} | {"memo": {}, "cache": {}}

    @property
    def next_id(self) -> int:
        """The id that the next reference will get."""
        return len(self.labels.codes)

    @cached_property
    def everything(self) -> Selection:
        """All the live references."""
        masks = tuple((member.segment, member.alive) for member in self.members if member.count)
        count, classes = sum(member.count for member in self.members), self.labels.classes
        return Selection(masks, count, classes.labels, self.labels.sizes, classes.positions)

    @property
    def count(self) -> int:
        """The live references."""
        return self.everything.count

    @cached_property
    def kind(self) -> Kind:
        """How the shards search. Under `auto` each picks its own kind, which changes no exact answer."""
        kinds = {member.segment.kind for member in self.members if member.segment.is_shard}
        return kinds.pop() if len(kinds) == 1 else self.geometry.kind

    @cached_property
    def attributes(self) -> tuple[str, ...]:
        """The attributes' names."""
        return tuple(key for key in self.fields if key != NAMES)

    def select(self, wanted: Filter | None) -> Selection:
        """The references that pass a filter. There may be none."""
        if wanted is None:
            return self.everything
        if (selection := self.cache.get(wanted)) is None:
            if len(self.cache) >= MOST_FILTERS:
                self.cache.clear()
            selection = self.cache[wanted] = self._select(wanted)
        return cast(Selection, selection)

    def search(
        self,
        features: Array,
        k: int,
        among: Selection,
        recall: float = 1.0,
        nprobe: int | None = None,
        threads: int = 1,
    ) -> Found:
        """The k nearest of at least k selected references.

        The segments here are searched in turn, each from the best so far, whose k-th distance spares it most of its
        work. Those elsewhere search meanwhile.
        """
        vectors = self.geometry.vectors(features, threads)
        if len(among.masks) == 1 and not (only := among.masks[0])[0].remote:
            return only[0].engine().search(vectors, k, recall=recall, nprobe=nprobe, allowed=only[1], threads=threads)
        queries = Queries(vectors, self.geometry.space)
        answers = [one.remote.start(vectors, k, recall, nprobe, mask) for one, mask in among.masks if one.remote]
        best = None
        for segment, mask in among.masks:
            if not segment.remote:
                engine = segment.engine()
                best = engine.search(queries, k, recall=recall, nprobe=nprobe, allowed=mask, best=best, threads=threads)
        if best and not answers:
            return best
        return merge([*(answer() for answer in answers), *filter(None, [best])], k)

    def warm(self) -> None:
        """Do now what would delay the first search, or the first look-up of a name."""
        blank = np.zeros((1, self.geometry.space.width), np.uint8)
        for segment, mask in self.everything.masks:
            if not segment.remote:
                segment.engine().search(blank, 1, allowed=mask)
            if names := segment.fields().get(NAMES):
                names.sort()

    def locate(self, ids: Array) -> Iterator[tuple[Segment, Array, Array]]:
        """Each segment that holds some of these (n,) ids alive, their places among them, and their rows."""
        for member in self.members:
            places, rows = member.locate(ids)
            if len(places):
                yield member.segment, places, rows

    def holds(self, ids: Array) -> Array:
        """Whether each of these (n,) ids is a live reference's."""
        held = np.zeros(len(ids), np.bool_)
        for _, places, _ in self.locate(ids):
            held[places] = True
        return held

    def features(self, ids: Array) -> Array:
        """The (n, d) features of these live references, before any learned metric or normalisation."""
        parts = [(places, segment.features(rows)) for segment, places, rows in self.locate(ids)]
        if len(parts) == 1:
            return parts[0][1]
        width = len(self.geometry.learned.mean) if self.geometry.learned else self.geometry.space.width
        features = np.empty((len(ids), width), np.result_type(np.uint8, *(part for _, part in parts)))
        for places, part in parts:
            features[places] = part
        return features

    def picture(self, reference: int) -> bytes | None:
        """The kept picture of a live reference."""
        for segment, _, rows in self.locate(np.array([reference])):
            if (pictures := segment.pictures()) is not None:
                return pictures[rows[0]]
        return None

    def named(self, names: Sequence[str]) -> dict[str, list[int]]:
        """The ids that go by each of these names. Names that the index lacks are left out."""
        found: dict[str, list[int]] = {}
        hashes = hashes_of(names)
        for member in self.members:
            if held := member.segment.fields().get(NAMES):
                for place, rows in held.find(hashes):
                    if ids := member.segment.ids[rows[member.are_alive(rows)]].tolist():
                        found[names[place]] = sorted({*found.get(names[place], ()), *ids})
        return found

    def values(self, key: str) -> Array:
        """A field's values by id, as objects. An absent name is "", and an absent attribute None."""
        column = self.shown.columns.get(key)
        if column is None or len(column) < len(self.labels.codes):
            more = self._values_from(key, 0 if column is None else len(column))
            column = self.shown.columns[key] = Column(more) if column is None else column.extended(more)
        return column.values

    def positions(self, among: Selection) -> Array:
        """For each id, the position of its class, or REMOVED where it is not selected."""
        positions, ids = np.full(self.next_id, REMOVED, np.int32), among.ids()
        positions[ids] = among.positions.take(self.labels.codes.values.take(ids))
        return positions

    def receipt(self, request_id: str) -> Array | None:
        """The ids that a recent change with this request id answered."""
        for row in (self.receipts.hashes.values == hashes_of([request_id])[0]).nonzero()[0].tolist():
            return np.array([one for run in self.receipts.values(row, row + 1)[0] for one in range(*run)], np.int64)
        return None

    def _select(self, wanted: Filter) -> Selection:
        for name, _ in wanted.where:
            if name not in self.attributes:
                known = f"It has {', '.join(self.attributes):.300}." if self.attributes else "It has none."
                raise InvalidInputError(f"The index has no attribute {name!r:.100}. {known}")
        masks, counts = [], np.zeros(len(self.labels.counts), np.int64)
        for member in self.members:
            matches = member.matches(wanted, self.labels)
            if matches.mask.count:
                masks.append((member.segment, matches.mask))
                counts[matches.codes] += matches.counts
        classes = self.labels.classes
        present = counts[classes.order] > 0
        codes, positions = classes.order[present], np.full(len(classes.positions), REMOVED, np.int32)
        positions[codes] = np.arange(len(codes))
        labels = classes.labels[present]
        labels.flags.writeable = False  # every result shares it
        return Selection(tuple(masks), int(counts.sum()), labels, counts[codes], positions)

    def _values_from(self, key: str, first: int) -> Array:
        values = np.full(self.next_id - first, "" if key == NAMES else None, object)
        for segment in (member.segment for member in self.members):
            if held := segment.fields().get(key):
                for start in range(int(segment.ids.searchsorted(first)), len(segment), _DECODED_AT_ONCE):
                    found = held.values(start, min(start + _DECODED_AT_ONCE, len(segment)))
                    shared = dict[Any, Any]().setdefault  # so that a value that repeats is one object
                    values[segment.ids[start : start + len(found)] - first] = (
                        [name or "" for name in found] if key == NAMES else list(map(shared, found, found))
                    )
        return values
