"""From a caller's ids, names and filters to live references."""

from typing import Any

import numpy as np

from nearvote.contract import Array, Filter, InvalidInputError, NotFoundError
from nearvote.store import Snapshot


def live(snapshot: Snapshot, ids: Any) -> Array:
    """`ids` as int64, in any shape, once it is sure that each is a reference's."""
    wanted = np.asarray(ids)
    if wanted.size and wanted.dtype.kind not in "iu":
        raise InvalidInputError(f"Ids must be 64-bit integers, not values of type {wanted.dtype}.")
    checked = wanted.astype(np.int64, copy=False)
    if not (held := snapshot.holds(checked.ravel())).all():
        raise no_such("reference with id", wanted.ravel()[~held].tolist())
    return checked


def find(snapshot: Snapshot, references: list[int | str]) -> tuple[Array, Array]:
    """The ids that these ids and names stand for, and for each the place in the list that it came from."""
    numbers = [one for one in references if isinstance(one, int)]
    if absent := [one for one in numbers if not 0 <= one < snapshot.next_id]:
        raise no_such("reference with id", absent)  # here, since Python's integers may not fit numpy's
    if len(numbers) == len(references):
        return live(snapshot, numbers), np.arange(len(numbers))
    names = [one for one in references if isinstance(one, str)]
    named = snapshot.named(names)
    if unknown := [name for name in names if name not in named]:
        raise no_such("reference named", unknown)
    groups = [named[one] if isinstance(one, str) else [one] for one in references]
    ids = live(snapshot, [reference for group in groups for reference in group])
    return ids, np.arange(len(groups)).repeat(list(map(len, groups)))


def matching(snapshot: Snapshot, wanted: Filter) -> Array:
    """The ids that pass a filter, ascending. For a change, a class that is not there is as wrong as an id."""
    check_classes(snapshot, wanted.classes or ())
    if not len(ids := snapshot.select(wanted).ids()):
        raise NotFoundError(f"No reference matches {wanted}.")
    return ids


def check_classes(snapshot: Snapshot, labels: Any) -> None:
    """Refuse a label that no reference has."""
    held = snapshot.labels
    if absent := [one for one in labels if one not in held.classes.codes or not held.counts[held.classes.codes[one]]]:
        raise no_such("class", absent)


def no_such(what: str, absent: list[Any]) -> NotFoundError:
    """The error that names the first few of them."""
    listed = ", ".join(f"{item!r:.200}" for item in absent[:3])
    more = f", nor {len(absent) - 3:,} more of those given" if len(absent) > 3 else ""
    return NotFoundError(f"The index holds no {what} {listed}{more}.")
