"""Adding references. Their features are taken first, while others write; their ids are settled in their turn."""

import posixpath
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from nearvote.contract import Array, ConflictError, Queries, as_batch, is_text
from nearvote.contract.labels import as_labels, check_same_type, described
from nearvote.datasets import Dataset
from nearvote.features.pipeline import Pipeline
from nearvote.images import Pictures
from nearvote.index.building import check_shard_size, fit_first
from nearvote.index.catalog import fields_of
from nearvote.index.keeping import kept_pictures
from nearvote.index.state import keeps_pictures, state_of
from nearvote.store import NAMES, Change, Snapshot

_COPIES = 4  # of one picture, among which one with its label is looked for
_ROUNDING = 0.02  # how far two devices' embeddings of one image may lie apart, as a share of their length


@dataclass(frozen=True, eq=False)
class Addition:
    """References, checked and turned into features."""

    pipeline: Pipeline
    features: Array
    labels: Array
    fields: dict[str, list[Any]]
    pictures: list[bytes]
    are_pictures: bool
    has_own_names: bool  # and not those of their files
    settings: dict[str, Any]  # for an index that was made empty

    @classmethod
    def of(cls, snapshot: Snapshot, images: Queries, labels: Any, names: Any, attributes: Any, threads: int) -> Self:
        """Do all that does not depend on the index's other references."""
        pipeline, dataset = snapshot.pipeline, images if isinstance(images, Dataset) else None
        features, settings = None, dict[str, Any]()
        if (pending := state_of(snapshot).get("pending")) is not None:
            images = _first_batch(images, labels, pipeline)
            if len(images):
                pipeline, features, settings = fit_first(images, pending, threads)
        source = pipeline.source(images) if pipeline.form.shape else np.empty(0)
        are_pictures = isinstance(source, Pictures)
        has_own_names = names is not None or not are_pictures
        # Among the classes 1, 2 and A, a folder called 1 is text, also in a source that lacks A.
        if dataset and labels is None and dataset.from_text and "class_names" not in pipeline.choices:
            labels = list(map(str, dataset.labels.tolist())) if is_text(snapshot.everything.classes) else None
        labels, names, attributes = described(dataset, labels, names, attributes)
        labels, fields = as_labels(labels, len(source)), fields_of(names, attributes, len(source))
        check_same_type(labels, snapshot.everything.classes)
        if features is None:
            features = pipeline.vectors(source, threads) if len(source) else np.empty((0, 0))
        snapshot.geometry.check(features)
        pictures = list(kept_pictures(source, pipeline)) if keeps_pictures(snapshot) and len(source) else []
        return cls(pipeline, features, labels, fields, pictures, are_pictures, has_own_names, settings)

    def change(self, snapshot: Snapshot, threads: int) -> Change | Array:
        """The change that adds those which are new, or just their ids if none is."""
        check_same_type(self.labels, snapshot.labels.classes.labels)
        labels, fields = self.labels.tolist(), dict(self.fields)
        ids, rows = list(range(snapshot.next_id, snapshot.next_id + len(labels))), list(range(len(labels)))
        if NAMES in fields:
            holders = snapshot.named(names := [name for name in fields[NAMES] if name])
            if holders or len(set(names)) < len(names):
                fields[NAMES] = list(fields[NAMES])
                ids, rows = self._assign(snapshot, fields[NAMES], holders)
        if not rows:
            return np.array(ids, np.int64)
        features, pictures = self.features, self.pictures
        if len(rows) < len(labels):
            features, labels, pictures = features[rows], _at(labels, rows), pictures and _at(pictures, rows)
            fields = {key: _at(values, rows) for key, values in fields.items()}
        if self.are_pictures and snapshot.count:
            _check_not_held(snapshot, features, labels, rows, fields.get(NAMES), threads)
        if snapshot.members:
            check_shard_size(snapshot.members[0].count + len(rows))
        return Change("add", ids, labels, fields, self.settings, features=features, pictures=pictures)

    def _assign(
        self, snapshot: Snapshot, names: list[Any], holders: dict[str, list[int]]
    ) -> tuple[list[int], list[int]]:
        """Each row's id, and the rows that are new. One that repeats the reference of its name gets that one's id.

        A name that another image holds is a conflict if the caller chose it. A file's name is numbered instead.
        """
        ids: list[int] = []
        rows: list[int] = []
        first, labels = snapshot.next_id, self.labels.tolist()
        attributes = [key for key in self.fields if key != NAMES]

        def features_of(reference: int) -> Any:
            is_new = reference >= first
            return self.features[rows[reference - first]] if is_new else snapshot.features(np.array([reference]))[0]

        def told_of(reference: int) -> tuple[Any, list[Any]]:
            if reference >= first:
                return labels[rows[reference - first]], [
                    self.fields[key][rows[reference - first]] for key in attributes
                ]
            values = [snapshot.values(key)[reference] if key in snapshot.fields else None for key in attributes]
            return _label_of(snapshot, reference), values

        for row, given in enumerate(names):
            name, number, same = given, 1, []
            while name in holders:
                if same := [old for old in holders[name] if _same(snapshot, features_of(old), self.features[row])]:
                    break
                if self.has_own_names:
                    raise ConflictError(
                        f"The name {name!r:.200} already belongs to another image. "
                        "Remove that reference first, or use another name."
                    )
                stem, suffix = posixpath.splitext(given)
                number += 1
                names[row] = name = f"{stem} ({number}){suffix}"
                holders = holders if name in holders else snapshot.named([name]) | holders
            if not same:
                ids.append(first + len(rows))
                rows.append(row)
                if name:
                    holders[name] = [ids[-1]]
                continue
            ids.append(next((old for old in same if told_of(old)[0] == labels[row]), same[0]))
            label, values = told_of(ids[-1])
            if label != labels[row]:
                raise _held_otherwise("that image", repr(name), label, labels[row])
            if any(self.fields[key][row] not in (None, value) for key, value in zip(attributes, values, strict=True)):
                raise ConflictError(f"The index holds {name!r:.200} with other attributes. Remove it first.")
        return ids, rows


def _first_batch(images: Queries, labels: Any, pipeline: Pipeline) -> Any:
    """The first images of an index that may not know their shape. Only the labels then tell one from a batch."""
    if isinstance(images, Dataset | Pictures) or hasattr(images, "columns"):
        return images
    if isinstance(batch := as_batch(images), list):
        return batch
    if pipeline.form.shape:
        return pipeline.source(batch)
    is_one = batch.size > 0 and (batch.ndim == 1 or (np.size(labels) == 1 and len(batch) > 1 and batch.ndim < 4))
    return batch[None] if is_one else batch


def _check_not_held(
    snapshot: Snapshot, features: Array, labels: list[Any], rows: list[int], names: list[Any] | None, threads: int
) -> None:
    """Refuse a picture that the index holds with another label only: the two would cancel each other's votes."""
    found = snapshot.search(features, min(_COPIES, snapshot.count), snapshot.everything, threads=threads)
    for place, (ids, label, vector) in enumerate(zip(found.ids, labels, features, strict=True)):
        same = ids[[_same(snapshot, seen, vector) for seen in snapshot.features(ids)]].tolist()
        if same and label not in [_label_of(snapshot, reference) for reference in same]:
            image = repr(names[place]) if names and names[place] else f"the image of row {rows[place]}"
            raise _held_otherwise(image, f"id {same[0]}", _label_of(snapshot, same[0]), label)


def _label_of(snapshot: Snapshot, reference: int) -> Any:
    return snapshot.everything.classes.item(snapshot.labels.positions(np.array(reference)))


def _held_otherwise(image: str, reference: str, old: object, new: object) -> ConflictError:
    return ConflictError(
        f"The index already holds {image:.200} as {reference:.200}, labelled {old}. "
        f"To make it {new}, use relabel (`nearvote relabel`)."
    )


def _same(snapshot: Snapshot, old: Array, new: Array) -> bool:
    rounding = _ROUNDING if new.dtype.kind == "f" and not snapshot.pipeline.keeps_pixels else 1e-15
    is_given = snapshot.geometry.learned or not snapshot.members
    old, new = ((one if is_given else snapshot.geometry.space.values(one[None])).astype(float) for one in (old, new))
    return bool(np.linalg.norm(old - new) <= rounding * np.linalg.norm(old))


def _at(values: list[Any], rows: list[int]) -> list[Any]:
    return [values[row] for row in rows]
