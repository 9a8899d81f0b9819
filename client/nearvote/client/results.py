"""Joining the results of a batch's parts, and parting that of merged calls."""

from typing import Any

import numpy as np

from nearvote.contract import Array, Neighbors, Votes
from nearvote.contract.shares import Breakdown, Settled, Shares


def join_neighbors(parts: list[Neighbors]) -> Neighbors:
    """The parts' queries, one after another."""
    ids, distances, labels = (_column(parts, name) for name in ("ids", "distances", "labels"))
    names = None if parts[0].names is None else _column(parts, "names")
    attributes = {name: np.concatenate([part.attributes[name] for part in parts]) for name in parts[0].attributes}
    return Neighbors(ids, distances, labels, names, parts[0].version, attributes)


def join_votes(parts: list[Votes]) -> Votes:
    """The parts' queries, one after another."""
    neighbors = join_neighbors([part.neighbors for part in parts])
    breakdown = Settled.of([part.breakdown for part in parts])
    return Votes(_column(parts, "labels"), parts[0].classes, _column(parts, "known"), neighbors, breakdown)


def neighbor_rows(found: Neighbors) -> list[Neighbors]:
    """Each query's own."""
    names: Any = [None] * len(found.ids) if found.names is None else found.names[:, None]
    columns = zip(found.ids[:, None], found.distances[:, None], found.labels[:, None], names, strict=True)
    return [
        Neighbors(*own, found.version, {name: values[row : row + 1] for name, values in found.attributes.items()})
        for row, own in enumerate(columns)
    ]


def vote_rows(votes: Votes) -> list[Votes]:
    """Each query's own."""
    columns = zip(votes.labels[:, None], votes.known[:, None], neighbor_rows(votes.neighbors), strict=True)
    return [
        Votes(labels, votes.classes, known, neighbors, _Row(votes.breakdown, row))
        for row, (labels, known, neighbors) in enumerate(columns)
    ]


class _Row:
    """One query's part of a breakdown."""

    __slots__ = ("_row", "_whole")

    def __init__(self, whole: Breakdown, row: int) -> None:
        self._whole, self._row = whole, row

    def shares(self) -> Shares:
        (counts, positions, values), own = self._whole.shares(), self._entries()
        return Shares(counts[self._row : self._row + 1], positions[own], values[own])

    def chances(self) -> Array:
        return self._whole.chances()[self._entries()]

    def _entries(self) -> slice:
        counts = self._whole.shares().counts.tolist()
        return slice(sum(counts[: self._row]), sum(counts[: self._row + 1]))


def _column(parts: list[Any], name: str) -> Array:
    return np.concatenate([getattr(part, name) for part in parts])
