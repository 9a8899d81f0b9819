"""An index's answers to the queries, with any query that is itself a reference left out of its own vote.

A query is recognised by its content, not by where it came from: a lone folder may hold the references, or images that
were held out, or some of each. That needs only `classify`, so it works alike in process and through a server.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from nearvote.contract import Array, Classifier, IndexInfo, Neighbors, Votes
from nearvote.datasets import Dataset

if TYPE_CHECKING:
    from nearvote.index import Settings

_PROBES = 16
_COSINE_ROUNDING = 1e-12
_ENCODER_ROUNDING = 0.02  # of a usual neighbour's distance: an encoder's sums differ from one device to another


@dataclass(frozen=True)
class Answers:
    """Votes, less the probabilities of the classes that lost."""

    labels: Array
    confidence: Array
    known: Array
    neighbors: Neighbors
    left_out: int = 0  # queries that were left out of their own vote
    copies: int = 0  # queries that a reference equal to them voted on


def join(parts: Sequence[Answers]) -> Answers:
    """Batches' answers as one."""

    def joined(items: Sequence[object], name: str) -> Any:
        arrays = [getattr(item, name) for item in items]
        return None if arrays[0] is None else np.concatenate(arrays)

    found = [part.neighbors for part in parts]
    ids, distances, labels, names = (joined(found, name) for name in ("ids", "distances", "labels", "names"))
    return Answers(
        joined(parts, "labels"),
        joined(parts, "confidence"),
        joined(parts, "known"),
        Neighbors(ids, distances, labels, names, found[0].version),
        sum(part.left_out for part in parts),
        sum(part.copies for part in parts),
    )


def condensed(votes: Votes, info: IndexInfo) -> Answers:
    """The votes as they were cast."""
    copies = int(at_zero(votes.neighbors.distances, info)[:, 0].sum())
    return Answers(votes.labels, votes.probabilities.max(axis=1), votes.known, votes.neighbors, copies=copies)


def without_own(found: Neighbors, queries: Dataset, info: IndexInfo, settings: "Settings") -> Answers:
    """Vote again on k + 1 neighbours, less the query itself or, where it is not among them, less the last."""
    from nearvote.index import vote_by_label

    is_copy = at_zero(found.distances, info)
    # Among several copies the query is the one of its name or, if the source names them otherwise, one with its label.
    is_own = np.zeros_like(is_copy)
    if found.names is not None and queries.names is not None:
        is_own = is_copy & (found.names == queries.names[:, None])
    if not is_own.any():
        is_own = is_copy & (found.labels == queries.labels[:, None])
    # Failing that it is the first copy, relabelled since, unless copies fill the list and it may lie beyond them.
    otherwise = np.where(is_copy[:, 0] & ~is_copy[:, -1], 0, settings.k)
    dropped = np.where(is_own.any(axis=1), is_own.argmax(axis=1), otherwise)
    others = np.arange(settings.k) + (np.arange(settings.k) >= dropped[:, None])

    def kept(array: Array) -> Array:
        return np.take_along_axis(array, others, axis=1)

    names = None if found.names is None else kept(found.names)
    rest = Neighbors(kept(found.ids), kept(found.distances), kept(found.labels), names, found.version)
    votes = vote_by_label(rest, info.classes, info.class_sizes, settings)
    return Answers(votes.labels, votes.probabilities.max(axis=1), votes.known, rest, int(is_copy[:, 0].sum()))


def are_references(classifier: Classifier, images: Array, info: IndexInfo) -> bool:
    """Whether the index holds most of these images, as it does if it was built from a test split."""
    probes = images[:: -(-len(images) // _PROBES)]
    return bool(at_zero(classifier.search(probes, min(info.count, 5)).distances, info)[:, 0].mean() > 0.5)


def at_zero(distances: Array, info: IndexInfo) -> Array:
    """Which of these distances, (n, k), are those of an image to itself."""
    if info.features in ("pixels", "gradients"):
        return distances <= (_COSINE_ROUNDING if info.metric == "cosine" else 0)
    return distances <= max(_ENCODER_ROUNDING * float(np.median(distances[:, -1])), _COSINE_ROUNDING)


def settings_for(info: IndexInfo, overrides: Mapping[str, Any]) -> "Settings":
    """The index's stored defaults with `overrides`, checked."""
    from nearvote.index import Settings

    stored = Settings(info.k, info.weights, info.ties, info.balance, info.recall, max_distance=info.max_distance)
    return stored.overridden(overrides, info.metric, info.kind)
