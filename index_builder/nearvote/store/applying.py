"""From one snapshot to the next. An add or a removal costs nothing for the references that it leaves alone."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np

from nearvote.contract import Array, Normalize
from nearvote.features.pipeline import Pipeline
from nearvote.search import Mask, References, Space, Stored
from nearvote.store.changes import Change
from nearvote.store.labels import Labels
from nearvote.store.members import Member
from nearvote.store.segment import Tail
from nearvote.store.snapshot import Drift, Snapshot

FIRST_FIT = "first_fit"
"""Among an add's settings, the pipeline and the space of an index that was made empty."""


def first_fit(pipeline: Pipeline, space: Space, normalize: Normalize) -> dict[str, Any]:
    """The settings that give an empty index this pipeline and space."""
    settings, arrays = space.export()
    return {
        FIRST_FIT: [pipeline.export(), normalize, settings, {name: array.tolist() for name, array in arrays.items()}]
    }


def replayed(snapshot: Snapshot, changes: Iterable[Change], threads: int) -> Snapshot:
    """The snapshot after all these changes."""
    for change in changes:
        snapshot = applied(snapshot, change, threads)
    return snapshot


def applied(snapshot: Snapshot, change: Change, threads: int) -> Snapshot:
    """The snapshot after a change that was checked against it, or against one with the same references."""
    updates: dict[str, Any] = {"version": change.version}
    if settings := dict(change.settings):
        if FIRST_FIT in settings:
            pipeline, normalize, about, arrays = settings.pop(FIRST_FIT)
            space = Space.restore(Stored(about, {name: np.array(values) for name, values in arrays.items()}))
            geometry = replace(snapshot.geometry, space=space, normalize=normalize)
            snapshot = replace(snapshot, pipeline=Pipeline.restore(pipeline), geometry=geometry)
        updates["settings"] = {**snapshot.settings, **settings}
    if change.request_id is not None:
        updates["receipts"] = snapshot.receipts.extended([_runs(change.ids)], [change.request_id])

    old, members, ids = snapshot.labels, snapshot.members, np.array(change.ids, np.int64)
    labels, touched = old, len(ids)
    if change.action == "add" and change.features is not None:
        labels, touched = old.added(change.labels), len(change.labels)
        members = _with_added(snapshot, change, change.features, threads)
        updates["shown"] = snapshot.shown.after(snapshot.next_id, len(labels.codes))
        updates["fields"] = tuple(dict.fromkeys([*snapshot.fields, *change.fields]))
    elif change.action == "remove":
        labels, members = old.removed(ids), tuple(member.without(ids) for member in members)
    elif change.action in ("relabel", "rename"):
        labels = old.relabelled(ids, change.labels) if change.action == "relabel" else old.renamed(dict(change.labels))
        members = tuple(Member(member.segment, member.alive) for member in members)  # forgets their filters' masks
    if labels is not old:
        updates["drift"] = _drift(snapshot, labels, touched, change.action == "rename")
    return replace(snapshot, labels=labels, members=members, **updates)


def _drift(snapshot: Snapshot, labels: Labels, touched: int, is_rename: bool) -> Drift:
    old, (references, classes) = snapshot.labels, snapshot.drift
    if is_rename:  # only a merge changes anything but names
        merged = 1 - len(labels.sizes) / max(1, len(old.sizes))
        return Drift(references + merged, classes + merged)
    before = np.zeros(len(labels.counts), np.int64)
    before[: len(old.counts)] = old.counts
    doubled = np.count_nonzero((labels.counts > before) & (labels.counts ^ before > before))  # a higher leading bit
    size = max(int(labels.counts.sum()), touched, 1)
    return Drift(references + touched / size, classes + doubled / max(1, len(labels.classes.order)))


def _with_added(snapshot: Snapshot, change: Change, features: Array, threads: int) -> tuple[Member, ...]:
    geometry, members = snapshot.geometry, list(snapshot.members)
    ids = np.arange(snapshot.next_id, snapshot.next_id + len(features))
    vectors = geometry.vectors(features, threads)
    values = geometry.space.values(vectors)
    if values.dtype == np.float64:
        values = References.of(vectors, ids, geometry.space).values  # float32, where that loses nothing
    for rows, own in _by_type(values, members[0].segment.dtype if members else values.dtype):
        tails = (one for one in members if isinstance(one.segment, Tail) and one.segment.dtype == own.dtype)
        old = next(tails, None)
        tail = Tail.grown(
            old.segment if old and isinstance(old.segment, Tail) else None,
            geometry.space,
            [_at(ids, rows), own, *([_at(features, rows)] if geometry.learned else [])],
            {key: _at(column, rows) for key, column in change.fields.items()},
            change.pictures and _at(change.pictures, rows),
        )
        alive = None if old is None or old.alive is None else Mask(np.append(old.alive.array, [True] * len(own)))
        members = [*(one for one in members if one is not old), Member(tail, alive)]
    return tuple(members)


def _by_type(values: Array, usual: np.dtype[Any]) -> Iterator[tuple[Array | None, Array]]:
    """The rows that the index's usual type holds without loss, in it; and the rest, which must not widen them."""
    if values.itemsize <= usual.itemsize:
        yield None, values.astype(usual, copy=False)
        return
    with np.errstate(invalid="ignore", over="ignore"):
        narrow = values.astype(usual)
    fits = (narrow == values).all(axis=1)
    for rows, source in ((np.flatnonzero(fits), narrow), (np.flatnonzero(~fits), values)):
        if len(rows):
            yield rows, source[rows]


def _at(values: Any, rows: Array | None) -> Any:
    if rows is None:
        return values
    return values[rows] if isinstance(values, np.ndarray) else [values[row] for row in rows.tolist()]


def _runs(ids: Sequence[int]) -> list[tuple[int, int]]:
    runs = ([one for _, one in run] for _, run in groupby(enumerate(ids), lambda pair: pair[1] - pair[0]))
    return [(run[0], run[-1] + 1) for run in runs]
