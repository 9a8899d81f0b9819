"""A segment as one snapshot sees it: behind its tombstones, and behind a request's filter."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from nearvote.contract import Array, Filter
from nearvote.search import Mask
from nearvote.store.columns import hashes_of
from nearvote.store.labels import Labels
from nearvote.store.segment import Segment

MOST_FILTERS = 256  # whose masks are remembered


class Matches(NamedTuple):
    """The live references of a segment that pass a filter."""

    mask: Mask
    codes: Array  # of their classes
    counts: Array  # for each of those


@dataclass(frozen=True, eq=False)
class Member:
    """It passes from one snapshot to the next, with its masks, for as long as none of its references changes."""

    segment: Segment
    alive: Mask | None = None  # None if it has no tombstone
    _matches: dict[Hashable, Matches] = field(default_factory=dict, init=False, repr=False)

    @property
    def count(self) -> int:
        """Its live references."""
        return len(self.segment) if self.alive is None else self.alive.count

    @property
    def rows(self) -> Array:
        """The rows of its live references."""
        return np.arange(len(self.segment)) if self.alive is None else self.alive.rows

    def locate(self, ids: Array) -> tuple[Array, Array]:
        """The places among `ids` of those that are live here, and their rows."""
        own = self.segment.ids
        rows = own.searchsorted(ids)
        places = np.flatnonzero(own.take(rows, mode="clip") == ids)
        places = places[self.are_alive(rows[places])]
        return places, rows[places]

    def are_alive(self, rows: Array) -> Array:
        """Whether each of these rows has no tombstone."""
        if self.alive is None:
            return np.ones(len(rows), np.bool_)
        return np.asarray(self.alive.bits[rows >> 3] >> (rows & 7) & 1, np.bool_)

    def without(self, ids: Array) -> "Member":
        """With tombstones for those of `ids` that are here."""
        if not len(rows := self.locate(ids)[1]):
            return self
        alive = Mask(np.ones(len(self.segment), np.bool_)) if self.alive is None else self.alive
        return Member(self.segment, alive.without(rows))

    def matches(self, wanted: Filter, labels: Labels) -> Matches:
        """The references that pass a filter."""
        codes = labels.classes.codes
        chosen = None if wanted.classes is None else tuple(codes[one] for one in wanted.classes if one in codes)
        if (matches := self._matches.get((chosen, wanted.where))) is None:
            if len(self._matches) >= MOST_FILTERS:
                self._matches.clear()
            matches = self._matches[chosen, wanted.where] = self._match(chosen, wanted, labels)
        return matches

    def _match(self, chosen: tuple[int, ...] | None, wanted: Filter, labels: Labels) -> Matches:
        segment = self.segment
        allowed = np.ones(len(segment), np.bool_) if self.alive is None else self.alive.array
        for name, values in wanted.where:
            held = segment.fields().get(name)
            allowed &= held is not None and held.matching(hashes_of(values))
        codes = labels.codes.values.take(segment.ids)
        if chosen is not None:
            allowed &= np.isin(codes, chosen)
        counts = np.bincount(codes[allowed])
        return Matches(Mask(allowed), np.flatnonzero(counts), counts[counts > 0])


class Selection(NamedTuple):
    """The references that a request searches."""

    masks: tuple[tuple[Segment, Mask | None], ...]  # of the segments that have any
    count: int  # type: ignore[assignment]
    classes: Array  # their labels, sorted
    sizes: Array  # of each of those among them
    positions: Array  # by code, each class's place in `classes`

    def ids(self) -> Array:
        """Their ids, ascending."""
        parts = [segment.ids if mask is None else segment.ids[mask.rows] for segment, mask in self.masks]
        return np.sort(np.concatenate([np.empty(0, np.int64), *parts]), kind="stable")
