"""Learning without training: references come and go, and defaults change. Each step makes a new version."""

import posixpath
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from nearvote.contract import Array, ConflictError, InvalidInputError, Queries, UnsupportedError, is_text
from nearvote.datasets import Dataset
from nearvote.images import Pictures
from nearvote.index.building import labels_of
from nearvote.index.catalog import Catalog
from nearvote.index.contents import Contents, check_k, check_shard_size, warn_if_short
from nearvote.index.labels import as_labels, as_names, check_same_type
from nearvote.index.learning import Learned, fit_metric
from nearvote.index.options import Settings, split_reject
from nearvote.index.rejection import after_drift, with_rejection
from nearvote.index.shards import Engine
from nearvote.runtime import step
from nearvote.search import Amended, Searcher, Space, build_searcher
from nearvote.search.space import check_values

_COPIES = 4  # of one picture, among which one with its label is looked for
_ROUNDING = 0.02  # how far two devices' embeddings of one image may lie apart, as a share of their length


def add(contents: Contents, images: Queries, labels: Any, names: Any, threads: int) -> tuple[Contents, Array]:
    """The contents with these references, and the id of each."""
    searcher, catalog = _single(contents), contents.catalog
    source, dataset = contents.pipeline.source(images), images if isinstance(images, Dataset) else None
    has_own_names = names is not None or not isinstance(source, Pictures)
    if dataset and labels is None:
        # Among the classes 1, 2 and A, a folder called 1 is text, also in a source that lacks A.
        is_named = dataset.from_text and is_text(catalog.classes) and "class_names" not in contents.pipeline.choices
        labels = list(map(str, dataset.labels.tolist())) if is_named else None
    labels, names = labels_of(dataset, labels, names)
    labels = as_labels(labels, len(source))
    check_same_type(labels, catalog.classes)
    names = None if names is None else as_names(names, len(source))
    if not len(source):
        return contents, np.empty(0, np.int64)
    vectors = contents.pipeline.vectors(source, threads)
    if contents.learned:
        check_values(vectors)

    ids = _assign_ids(contents, vectors, labels, names, has_own_names)
    new_ids, rows = np.unique(ids, return_index=True)
    rows = rows[new_ids >= len(catalog.positions)]
    if not len(rows):
        return contents, ids
    if isinstance(source, Pictures):
        _check_not_held(contents, vectors[rows], labels[rows], threads)
    check_shard_size(catalog.count + len(rows))
    vectors, ids_added = vectors if len(rows) == len(ids) else vectors[rows], ids[rows]
    grown = catalog.added(labels[rows], None if names is None else names[rows])
    if learned := contents.learned:
        growth = np.bincount(grown.positions[ids_added], minlength=len(grown.sizes))
        learned, vectors = learned.added(vectors, ids_added, grown.sizes, growth), learned.metric(vectors, threads)
    return _following(contents, searcher.added(vectors, ids_added, threads=threads), grown, learned, threads), ids


def remove(contents: Contents, references: Any, threads: int) -> tuple[Contents, Array]:
    """The contents without these references, and their ids."""
    searcher, catalog = _single(contents), contents.catalog
    ids = catalog.find(references)
    if not len(ids):
        return contents, ids
    if len(ids) == catalog.count:
        raise InvalidInputError(f"That would remove all {len(ids):,} references, and an index needs at least 1.")
    shrunk, learned = catalog.removed(ids), contents.learned and contents.learned.removed(len(ids) / catalog.count)
    warn_if_short(contents.defaults.k, shrunk.count)
    return _following(contents, searcher.removed(ids, threads=threads), shrunk, learned, threads), ids


def _following(
    contents: Contents, searcher: Engine, catalog: Catalog, learned: Learned | None, threads: int
) -> Contents:
    """The next version, with whatever was fitted to the references renewed as far as they have drifted."""
    old = contents.catalog
    changed = abs(catalog.count - old.count)
    drift = max(changed / old.count, abs(len(catalog.classes) / len(old.classes) - 1))
    confidence = contents.confidence.after(drift, only_added=catalog.count > old.count)
    contents = contents.changed(searcher=searcher, catalog=catalog, learned=learned, confidence=confidence)
    if learned and learned.is_stale:
        return after_drift(_learned_again(contents, learned, threads), catalog.count, threads)
    return after_drift(contents, changed, threads)


def _learned_again(contents: Contents, learned: Learned, threads: int) -> Contents:
    labelled = contents.labelled()
    with step("Learning the metric again"):
        learned = Learned(fit_metric(labelled, labelled.ids), learned.holding(labelled.ids).kept, learned.nlist)
        vectors = learned.metric(learned.kept.values, threads)
    space = Space.fit(vectors, contents.metric, contents.normalize)
    nlist = learned.nlist and min(learned.nlist, len(vectors))
    searcher = build_searcher(vectors, space, contents.searcher.kind, ids=labelled.ids, nlist=nlist, threads=threads)
    return replace(contents, learned=learned, space=space, searcher=searcher)


def set_defaults(contents: Contents, given: Mapping[str, Any], threads: int) -> Contents:
    """The contents with other stored defaults."""
    changes, reject = split_reject(given)
    defaults = contents.defaults.overridden(changes, contents.metric, contents.searcher.kind)
    if "k" in changes:
        check_k(defaults.k, contents.catalog.count)
    if reject is not None:
        return with_rejection(contents.changed(defaults=defaults), reject, threads)
    return contents if defaults == contents.defaults else contents.changed(defaults=defaults)


def folded(contents: Contents, threads: int) -> Contents:
    """The same version, in the form that is stored."""
    searcher = contents.searcher
    if contents.learned:
        contents = replace(contents, learned=contents.learned.holding(contents.catalog.ids()))
    return replace(contents, searcher=searcher.folded(threads)) if isinstance(searcher, Amended) else contents


def _single(contents: Contents) -> Amended:
    searcher = contents.searcher
    if not isinstance(searcher, Searcher | Amended):
        raise UnsupportedError("References can't be added to or removed from a sharded index. Build it again.")
    return searcher if isinstance(searcher, Amended) else Amended(searcher)


def _assign_ids(contents: Contents, vectors: Array, labels: Array, names: Array | None, are_fixed: bool) -> Array:
    """The next free ids, except that a row which repeats the reference of its name gets that one's id.

    A name that another image holds is a conflict if the names `are_fixed`. A file's name, which nobody chose for the
    index, is numbered in `names` instead.
    """
    catalog = contents.catalog
    first = len(catalog.positions)
    if names is None:
        return np.arange(first, first + len(vectors), dtype=np.int64)
    holders = catalog.named(names.tolist())
    new: dict[int, tuple[Any, Array]] = {}

    def held(reference: int) -> tuple[Any, Array]:
        if reference in new:
            return new[reference]
        return catalog.classes[catalog.positions[reference]], contents.features_of(np.array([reference]))[0]

    ids = np.empty(len(vectors), np.int64)
    for row, (given, label, vector) in enumerate(zip(names.tolist(), labels, vectors, strict=True)):
        name, number, same = given, 1, {}
        while name in holders:
            same = {own: old for old in holders[name] for own, seen in [held(old)] if _same(contents, seen, vector)}
            if same:
                break
            if are_fixed:
                raise ConflictError(
                    f"The name {name!r:.200} already belongs to another image. "
                    "Remove that reference first, or use another name."
                )
            number += 1
            stem, suffix = posixpath.splitext(given)
            names[row] = name = f"{stem} ({number}){suffix}"
            holders = catalog.named([name]) | holders
        if label in same:
            ids[row] = same[label]
        elif same:
            raise _held_otherwise(repr(name), min(same), label)
        else:
            ids[row] = first
            if name:
                holders[name], new[first] = [first], (label, vector)
            first += 1
    return ids


def _check_not_held(contents: Contents, vectors: Array, labels: Array, threads: int) -> None:
    """Refuse a picture that the index holds with another label only: the two would cancel each other's votes."""
    found = contents.describe(contents.find(vectors, Settings(k=min(_COPIES, contents.catalog.count)), threads))[0]
    for ids, held, label, vector in zip(found.ids, found.labels, labels, vectors, strict=True):
        same = [_same(contents, seen, vector) for seen in contents.features_of(ids)]
        if any(same) and label not in held[same]:
            raise _held_otherwise(f"id {ids[same][0]}", held[same][0], label)


def _held_otherwise(reference: str, old: object, new: object) -> ConflictError:
    return ConflictError(
        f"The index already holds that image as {reference:.200}, labelled {old}. "
        f"To make it {new}, use relabel (`nearvote relabel`)."
    )


def _same(contents: Contents, old: Array, new: Array) -> bool:
    rounding = _ROUNDING if new.dtype.kind == "f" and not contents.pipeline.keeps_pixels else 1e-15
    as_held = np.asarray if contents.learned else contents.space.values
    old, new = (as_held(vector[None]).astype(np.float64) for vector in (old, new))
    return bool(np.linalg.norm(old - new) <= rounding * np.linalg.norm(old))
