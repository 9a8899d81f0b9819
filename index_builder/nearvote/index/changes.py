"""Learning without training: references come and go, and defaults change. Each step makes a new version."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from nearvote.contract import Array, ConflictError, InvalidInputError, Queries, UnsupportedError
from nearvote.index.contents import Contents, check_k, check_shard_size, warn_if_short
from nearvote.index.labels import as_labels, as_names, check_same_type
from nearvote.index.options import split_reject
from nearvote.index.rejection import after_drift, with_rejection
from nearvote.search import Amended, Searcher

_ROUNDING = 0.02  # how far two devices' embeddings of one image may lie apart, as a share of their length


def add(contents: Contents, images: Queries, labels: Any, names: Any, threads: int) -> tuple[Contents, Array]:
    """The contents with these references, and the id of each."""
    searcher, catalog = _single(contents), contents.catalog
    pixels = contents.intake.checked(images, threads)
    labels = as_labels(labels, len(pixels))
    check_same_type(labels, catalog.classes)
    names = None if names is None else as_names(names, len(pixels))
    if not len(pixels):
        return contents, np.empty(0, np.int64)
    vectors = contents.intake.extract(pixels, threads)

    ids = _assign_ids(contents, vectors, labels, names)
    new_ids, rows = np.unique(ids, return_index=True)
    rows = rows[new_ids >= len(catalog.positions)]
    if not len(rows):
        return contents, ids
    check_shard_size(catalog.count + len(rows))
    grown = contents.changed(
        searcher=searcher.added(vectors if len(rows) == len(ids) else vectors[rows], ids[rows], threads=threads),
        catalog=catalog.added(labels[rows], None if names is None else names[rows]),
    )
    return after_drift(grown, len(rows), threads), ids


def remove(contents: Contents, references: Any, threads: int) -> tuple[Contents, Array]:
    """The contents without these references, and their ids."""
    searcher, catalog = _single(contents), contents.catalog
    ids = catalog.find(references)
    if not len(ids):
        return contents, ids
    if len(ids) == catalog.count:
        raise InvalidInputError(f"That would remove all {len(ids):,} references, and an index needs at least 1.")
    shrunk = contents.changed(searcher=searcher.removed(ids, threads=threads), catalog=catalog.removed(ids))
    warn_if_short(contents.defaults.k, shrunk.catalog.count)
    return after_drift(shrunk, len(ids), threads), ids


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
    return replace(contents, searcher=searcher.folded(threads)) if isinstance(searcher, Amended) else contents


def _single(contents: Contents) -> Amended:
    searcher = contents.searcher
    if not isinstance(searcher, Searcher | Amended):
        raise UnsupportedError("References can't be added to or removed from a sharded index. Build it again.")
    return searcher if isinstance(searcher, Amended) else Amended(searcher)


def _assign_ids(contents: Contents, vectors: Array, labels: Array, names: Array | None) -> Array:
    """The next free ids, except that a row whose name is taken must repeat that reference, and gets its id."""
    catalog = contents.catalog
    first = len(catalog.positions)
    if names is None:
        return np.arange(first, first + len(vectors), dtype=np.int64)
    holders = catalog.named(names.tolist())
    old_ids = [reference for group in holders.values() for reference in group]
    old_labels = catalog.classes[catalog.positions[old_ids]]
    old_vectors = contents.searcher.vectors(np.array(old_ids, np.int64))
    held = dict(zip(old_ids, zip(old_labels, old_vectors, strict=True), strict=True))

    ids = np.empty(len(vectors), np.int64)
    for row, (name, label, vector) in enumerate(zip(names.tolist(), labels, vectors, strict=True)):
        if name in holders:
            same = [old for old in holders[name] if held[old][0] == label and _same(contents, held[old][1], vector)]
            if not same:
                raise ConflictError(
                    f"The name {name!r:.200} already belongs to another image or label. "
                    "Remove that reference first, or use another name."
                )
            ids[row] = same[0]
        else:
            ids[row] = first
            if name:
                holders[name], held[first] = [first], (label, vector)
            first += 1
    return ids


def _same(contents: Contents, old: Array, new: Array) -> bool:
    rounding = _ROUNDING if new.dtype.kind == "f" and not contents.intake.keeps_pixels else 1e-15
    old, new = (contents.space.values(vector[None]).astype(np.float64) for vector in (old, new))
    return bool(np.linalg.norm(old - new) <= rounding * np.linalg.norm(old))
