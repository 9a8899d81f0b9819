"""What an index knows of each reference beside its vector: its class and its name, both looked up by id."""

from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from nearvote.contract import Array, InvalidInputError, NotFoundError, is_text, text_array
from nearvote.index.labels import as_labels, as_name, as_names, check_same_type, classes_of
from nearvote.search import Stored

REMOVED = -1


class Catalog:
    """Immutable. A removed reference keeps its row, so that its id is never given out again."""

    def __init__(self, classes: Array, positions: Array, names: Array | None) -> None:
        self.classes = classes  # sorted, each with at least one reference
        self.positions = positions  # int32 by id: the label's place in `classes`, or REMOVED
        self.names = names  # strings by id
        self.sizes = np.bincount(positions - REMOVED, minlength=len(classes) + 1)[1:]
        self.count = int(self.sizes.sum())
        classes.flags.writeable = False  # every result shares it

    @classmethod
    def create(cls, labels: Any, names: Any, count: int) -> Self:
        """Check the labels and the optional names of `count` references."""
        classes, positions = classes_of(as_labels(labels, count))
        return cls(classes, positions, None if names is None else as_names(names, count))

    def ids(self) -> Array:
        """The ids of all references, ascending."""
        return np.flatnonzero(self.positions != REMOVED).astype(np.int64, copy=False)

    def live(self, ids: Any) -> Array:
        """`ids` as int64, in any shape, once it is sure that each is a reference's."""
        wanted = np.asarray(ids)
        if wanted.size and wanted.dtype.kind not in "iu":
            raise InvalidInputError(f"Ids must be 64-bit integers, not values of type {wanted.dtype}.")
        checked = wanted.astype(np.int64, copy=False)
        absent = (checked < 0) | (checked >= len(self.positions)) | (self.positions.take(checked, mode="clip") < 0)
        if absent.any():
            raise _no_such("with id", wanted[absent].tolist())
        return checked

    def named(self, names: Iterable[str]) -> dict[str, list[int]]:
        """The ids that go by each of these names. Names that the index lacks are left out."""
        wanted = set(names) - {""}
        found: dict[str, list[int]] = {}
        if wanted and self.names is not None:
            for reference, name in enumerate(self.names.tolist()):
                if name in wanted:
                    found.setdefault(name, []).append(reference)
        return found

    def find(self, references: Any) -> Array:
        """The sorted ids that one or several ids (integers) and names (strings or paths) stand for."""
        if hasattr(references, "tolist"):
            references = references.tolist()
        if isinstance(references, str | bytes) or not isinstance(references, Iterable):
            references = [references]
        ids: list[Any] = []
        names: list[str] = []
        for reference in references:
            if isinstance(reference, bool):
                raise InvalidInputError("Give ids or names, not a mask. `index.ids[mask]` turns one into ids.")
            if isinstance(reference, int | np.integer):
                ids.append(int(reference))
            else:
                names.append(as_name(reference))
        if absent := [reference for reference in ids if not 0 <= reference < len(self.positions)]:
            raise _no_such("with id", absent)  # here, since Python's integers may not fit numpy's
        found = self.named(names)
        if absent := [name for name in names if name not in found]:
            raise _no_such("named", absent)
        return np.unique(self.live(ids + [reference for group in found.values() for reference in group]))

    def added(self, labels: Array, names: Array | None) -> Self:
        """A copy with more references, which take the next ids."""
        check_same_type(labels, self.classes)
        classes = np.union1d(self.classes, labels)
        old = _moved(self.positions, np.searchsorted(classes, self.classes))
        positions = np.concatenate([old, np.searchsorted(classes, labels)], dtype=np.int32)
        if names is not None or self.names is not None:
            names = np.concatenate([_or_blank(self.names, len(old)), _or_blank(names, len(labels))])
        return type(self)(classes, positions, names)

    def removed(self, ids: Array) -> Self:
        """A copy without these references, and without any class that they leave empty."""
        kept = self.sizes > np.bincount(self.positions[ids], minlength=len(self.classes))
        positions = _moved(self.positions, np.cumsum(kept) - 1)
        positions[ids] = REMOVED
        names = None
        if self.names is not None:
            names = self.names.copy()
            names[ids] = ""
        return type(self)(classes_of(self.classes[kept])[0], positions, names)

    def export(self) -> Stored:
        """The arrays to store. Names are joined by NUL, since numpy would pad each to the longest."""
        arrays = {
            "classes": self.classes.astype(str) if is_text(self.classes) else self.classes,
            "positions": self.positions,
        }
        if self.names is not None:
            arrays["names"] = np.frombuffer("\0".join(self.names.tolist()).encode(), np.uint8)
        return Stored({}, arrays)

    @classmethod
    def restore(cls, stored: Stored) -> Self:
        """The reverse of `export`."""
        text = stored.arrays.get("names")
        names = None if text is None else np.array(text.tobytes().decode().split("\0"), object)
        classes = stored.arrays["classes"]
        return cls(text_array(classes.tolist()) if is_text(classes) else classes, stored.arrays["positions"], names)


def _moved(positions: Array, places: Array) -> Array:
    """Renumber the classes. REMOVED, being -1, picks the extra last place and stays as it is."""
    moved: Array = np.append(places, REMOVED).astype(np.int32).take(positions)
    return moved


def _or_blank(names: Array | None, count: int) -> Array:
    return np.full(count, "", object) if names is None else names


def _no_such(how: str, absent: list[Any]) -> NotFoundError:
    listed = ", ".join(f"{item!r:.200}" for item in absent[:3])
    more = f", nor {len(absent) - 3:,} more of those given" if len(absent) > 3 else ""
    return NotFoundError(f"The index holds no reference {how} {listed}{more}.")
