"""Honest evidence of how an index votes: the neighbours of labelled images that it has not seen.

The best source that there is gets used: a held-out set, or else the references themselves, each kept apart from its
named group, or else from its look-alikes as far as the data has repeated shots.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from nearvote.contract import Array
from nearvote.contract.limits import WIDE
from nearvote.search import Found
from nearvote.search.space import chunks
from nearvote.voting.lookalikes import copy_groups, deal, lookalike_groups, repetition
from nearvote.voting.signals import DEPTH

Search: TypeAlias = Callable[[Array, int], Found]
"""Gives the ids and distances of the k nearest references of (n, d) features."""

SAMPLE = 2000  # images; an accuracy is then right to about a point
_ENOUGH = 200  # held-out images that give an accuracy on their own
_FOLDS = 5
_MOST_SKIPPED = 1024  # neighbours of a reference's own group that a search looks past
_CHUNK_VALUES = 1 << 22
_SHUFFLED = "shuffled references"


class Holdout(NamedTuple):
    """Labelled images that are not references: their (m, d) features and (m,) classes."""

    features: Array
    classes: Array


@dataclass(frozen=True, eq=False)
class Labelled:
    """The references, as far as validation needs them."""

    ids: Array  # (n,), ascending
    classes: Array  # (n,) positions
    features_of: Callable[[Array], Array]  # by id
    groups: Array | None = None  # (n,) integers; equal ones are shots of one scene
    holdout: Holdout | None = None

    def fetch(self, rows: Array) -> Array:
        """The features of these rows."""
        return self.features_of(self.ids[rows])

    def sample(self, count: int) -> Self:
        """So many of them, at random."""
        rows = _sample(np.arange(len(self.ids)), count)
        groups = None if self.groups is None else self.groups[rows]
        return replace(self, ids=self.ids[rows], classes=self.classes[rows], groups=groups)

    def chunks(self, rows: Array) -> Iterator[Array]:
        """The rows, in runs whose features are small enough to hold."""
        return (rows[part] for part in chunks(len(rows), self.width, _CHUNK_VALUES))

    @cached_property
    def width(self) -> int:
        """The number of features."""
        return int(self.features_of(self.ids[:1]).shape[1])

    @cached_property
    def lookalikes(self) -> Array:
        """The named groups, or else the look-alikes."""
        return self.grouped()

    @cached_property
    def repetition(self) -> float:
        """The share of the evidence for which groups are kept apart."""
        return repetition(self.fetch, self.classes) if self.groups is None else 1.0

    @cached_property
    def copies(self) -> Array:
        """For each row, the first that equals it."""
        return copy_groups(row for rows in self.chunks(np.arange(len(self.ids))) for row in self.fetch(rows))

    def grouped(self, only: Array | None = None) -> Array:
        """The named groups, or else the look-alikes within the classes at `only`."""
        return lookalike_groups(self.fetch, self.classes, only) if self.groups is None else self.groups


class Evidence(NamedTuple):
    """It names references by id and no class, so it follows relabelling and can be narrowed to any subset."""

    ids: Array  # (m,): the reference that was the query; for a held-out image, some reference of its class
    neighbors: Array  # (m, depth) ids, nearest first; -1 where a row has run out
    distances: Array  # (m, depth) float32
    held: Array  # (m,): whether the image is a held-out one
    source: str = _SHUFFLED  # where the images came from, in words
    typical: float = 1.0  # the distance to a nearest neighbour

    @property
    def is_shuffled(self) -> bool:
        """Whether each image is a reference that was kept apart from nothing but itself and its copies."""
        return self.source == _SHUFFLED

    @property
    def surest(self) -> Array:
        """The rows to take a figure such as an accuracy from: the held-out images if they are enough, else all."""
        return self.held if self.held.sum() >= _ENOUGH else np.ones_like(self.held)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """All rows of the parts."""
        ids = np.concatenate([np.empty(0, np.int64), *(part.ids for part in parts)])
        depth = min(DEPTH, max((part.neighbors.shape[1] for part in parts), default=1))
        neighbors, distances = np.full((len(ids), depth), -1), np.zeros((len(ids), depth), np.float32)
        start = 0
        for part in parts:
            place = np.s_[start : start + len(part.ids), : part.neighbors.shape[1]]
            neighbors[place], distances[place] = part.neighbors[:, :depth], part.distances[:, :depth]
            start += len(part.ids)
        return cls(ids, neighbors, distances, np.concatenate([np.empty(0, np.bool_), *(part.held for part in parts)]))

    def among(self, allowed: Array) -> Self:
        """What is left if only some references exist: those whose ids `allowed` is set for."""
        return self.keeping(allowed[self.neighbors] & allowed[self.ids, None])

    def keeping(self, kept: Array) -> Self:
        """Only these neighbours, moved to the front, and only the rows that have any."""
        kept = kept & (self.neighbors >= 0)
        rows = np.flatnonzero(kept.any(axis=1))
        at = rows[:, None], np.argsort(~kept[rows], axis=1, kind="stable")[:, :DEPTH]
        neighbors, distances = np.where(kept[at], self.neighbors[at], -1), self.distances[at] * kept[at]
        return self._replace(ids=self.ids[rows], neighbors=neighbors, distances=distances, held=self.held[rows])

    def export(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """The JSON settings and the arrays that `restore` takes."""
        narrow = self.neighbors.astype(np.int32) if self.neighbors.max(initial=0) < 2**31 else self.neighbors
        return {"source": self.source, "typical": self.typical}, {
            "ids": self.ids,
            "neighbors": narrow,
            "distances": self.distances,
            "held": self.held,
        }

    @classmethod
    def restore(cls, settings: Mapping[str, Any], arrays: Mapping[str, Array]) -> Self:
        """The inverse of `export`."""
        return cls(
            arrays["ids"],
            arrays["neighbors"],
            arrays["distances"],
            arrays["held"],
            settings["source"],
            settings["typical"],
        )


def gather_evidence(labelled: Labelled, search: Search, refit: Callable[[Array], Search] | None = None) -> Evidence:
    """Search for a sample of labelled images, as if each were new.

    `search` covers all the labelled. Where it has learned from their labels, `refit` must make the same kind of search
    from just the references with the given ids, so that no image is measured by a metric that has seen it.
    """
    parts = [] if labelled.holdout is None else [_held_out(labelled, labelled.holdout, search)]
    held = sum(len(part.ids) for part in parts)
    sources = ["the val split"] * bool(held)
    if held < SAMPLE // 2 and len(labelled.ids) > 1:  # too few to fit a calibration on alone
        count = min(SAMPLE - held, len(labelled.ids))
        apart = round(count * labelled.repetition)
        kept_together = "look-alikes" if labelled.groups is None else "groups"
        if held < _ENOUGH:
            sources.append(f"references with their {kept_together} held out too" if apart else _SHUFFLED)
        for size, grouped in ((apart, True), (count - apart, False)):
            if size and refit is None:
                parts += _left_out(labelled, size, grouped, search)
            elif size and refit is not None:
                parts += _cross_validated(labelled, size, grouped, refit)
    evidence = Evidence.joined(parts)._replace(source=" and ".join(sources) or _SHUFFLED)
    # The only reference of a class can't be labelled rightly without itself, which says nothing of a new image.
    alone = np.isin(evidence.ids, labelled.ids[np.bincount(labelled.classes)[labelled.classes] == 1])
    alone &= ~evidence.held
    # Where all are alone, their distances still give the scale.
    typical = evidence.distances[:, 0][evidence.distances[:, 0] > 0]
    return evidence.keeping(~alone[:, None])._replace(typical=float(np.median(typical)) if len(typical) else 1.0)


def _held_out(labelled: Labelled, holdout: Holdout, search: Search) -> Evidence:
    sizes = np.bincount(labelled.classes, minlength=holdout.classes.max(initial=0) + 1)
    rows = _sample(np.flatnonzero(sizes[holdout.classes]), SAMPLE)
    if not len(rows):
        return Evidence.joined([])
    classes = holdout.classes[rows]
    members = (sizes.cumsum() - sizes)[classes] + np.random.default_rng(0).integers(sizes[classes])
    standing_in = labelled.ids[np.argsort(labelled.classes, kind="stable")[members]]
    found = search(holdout.features[rows], min(DEPTH, len(labelled.ids)))
    unseen = (found.distances[:, :1] > 0) | (holdout.features.shape[1] < WIDE)
    return _evidence(standing_in, found, held=True).keeping(unseen)


def _left_out(labelled: Labelled, count: int, grouped: bool, search: Search) -> Iterator[Evidence]:
    """Search the whole index, and drop each reference, its copies and its group from its own result."""
    sample = _sample(np.arange(len(labelled.ids)), count)
    groups = np.arange(len(labelled.ids))
    if grouped:
        groups = np.unique(labelled.grouped(labelled.classes[sample]), return_inverse=True)[1]
    sizes = np.bincount(groups)[groups]
    for rows in labelled.chunks(sample):
        features = labelled.fetch(rows)
        found = search(features, min(DEPTH + min(int(sizes[rows].max()), _MOST_SKIPPED), len(groups)))
        others = groups[labelled.ids.searchsorted(found.ids)] != groups[rows, None]
        unseen = (found.distances > 0) | (features.shape[1] < WIDE)
        yield _evidence(labelled.ids[rows], found).keeping(others & unseen)


def _cross_validated(
    labelled: Labelled, count: int, grouped: bool, refit: Callable[[Array], Search]
) -> Iterator[Evidence]:
    """Fit without a fold and search for its images, in as few rounds as give `count` of them."""
    total, classes = len(labelled.ids), labelled.classes
    folds = _FOLDS if grouped else max(_FOLDS, total // count)
    turns = deal(classes, labelled.lookalikes if grouped else labelled.copies, folds)
    rounds = folds if grouped else min(folds, -(-count * folds // total))
    for turn in range(rounds):
        kept = turns != turn
        teachable = np.bincount(classes[kept], minlength=classes.max() + 1) > 0
        rows = _sample(np.flatnonzero(~kept & teachable[classes]), count if count == total else -(-count // rounds))
        if len(rows):
            search = refit(labelled.ids[kept])
            yield _evidence(labelled.ids[rows], search(labelled.fetch(rows), min(DEPTH, int(kept.sum()))))


def _evidence(ids: Array, found: Found, held: bool = False) -> Evidence:
    return Evidence(ids, found.ids, found.distances.astype(np.float32), np.full(len(ids), held))


def _sample(rows: Array, count: int) -> Array:
    return rows if len(rows) <= count else np.sort(np.random.default_rng(0).choice(rows, count, replace=False))
