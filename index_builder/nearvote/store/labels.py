"""The class of each reference, by id."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from nearvote.contract import Array, text_array
from nearvote.store.columns import Column

REMOVED = -1


class Classes:
    """The classes that have references, among all that have a code. Codes never change; positions follow the order."""

    def __init__(self, codes: Mapping[Any, int], present: Array) -> None:
        self.codes = codes  # by label
        labels = sorted(label for label, code in codes.items() if present[code])
        self.labels = text_array(labels) if labels and isinstance(labels[0], str) else np.array(labels, np.int64)
        self.labels.flags.writeable = False  # every result shares it
        self.order = np.array([codes[label] for label in labels], np.intp)  # the code at each position
        self.positions = np.full(len(present) + 1, REMOVED, np.int32)  # by code; REMOVED picks the last
        self.positions[self.order] = np.arange(len(labels))


@dataclass(frozen=True, eq=False)
class Labels:
    """A removed reference keeps its row, so that its id is never given out again. Its code then means nothing."""

    codes: Column  # int32 by id
    counts: Array  # of references, by code
    classes: Classes

    @classmethod
    def of(cls, classes: Sequence[Any], positions: Array) -> Self:
        """The labels at these positions, by id. A position is REMOVED where there is no reference."""
        counts = np.bincount(positions - REMOVED, minlength=len(classes) + 1)[1:]
        return cls(Column(positions), counts, Classes({label: code for code, label in enumerate(classes)}, counts))

    @cached_property
    def sizes(self) -> Array:
        """The number of references in each class, by position."""
        return self.counts.take(self.classes.order)

    def positions(self, ids: Array) -> Array:
        """The positions of these references' classes."""
        return self.classes.positions.take(self.codes.values.take(ids))

    def added(self, labels: Sequence[Any]) -> "Labels":
        """With more references, which take the next ids."""
        table, codes = self._coded(labels)
        return self._with(self.codes.extended(codes), table, codes, codes[:0])

    def removed(self, ids: Array) -> "Labels":
        """Without these references."""
        return self._with(self.codes, self.classes.codes, ids[:0], self.codes.values[ids])

    def relabelled(self, ids: Array, labels: Sequence[Any]) -> "Labels":
        """With these labels for these distinct references."""
        table, codes = self._coded(labels)
        changed = self.codes.values.copy()
        changed[ids] = codes
        return self._with(Column(changed), table, codes, self.codes.values[ids])

    def renamed(self, names: Mapping[Any, Any]) -> "Labels":
        """With these classes called anew, all at once. Classes that end with one name are merged."""
        table: dict[Any, int] = {}
        moves = np.full(len(self.counts) + 1, REMOVED, np.int32)
        for label, code in zip(self.classes.labels.tolist(), self.classes.order.tolist(), strict=True):
            moves[code] = table.setdefault(names.get(label, label), len(table))
        counts = np.bincount(moves[self.classes.order], self.sizes).astype(np.int64)
        return Labels(Column(moves.take(self.codes.values)), counts, Classes(table, counts))

    def _coded(self, labels: Sequence[Any]) -> tuple[Mapping[Any, int], Array]:
        table = self.classes.codes
        if new := [label for label in dict.fromkeys(labels) if label not in table]:
            table = {**table, **{label: len(table) + place for place, label in enumerate(new)}}
        return table, np.array([table[label] for label in labels], np.int32)

    def _with(self, codes: Column, table: Mapping[Any, int], come: Array, gone: Array) -> "Labels":
        counts = np.bincount(come, minlength=len(table))
        counts[: len(self.counts)] += self.counts
        if len(gone):
            counts -= np.bincount(gone, minlength=len(table))
        is_same = table is self.classes.codes and ((counts > 0) == (self.counts > 0)).all()
        return Labels(codes, counts, self.classes if is_same else Classes(table, counts))
