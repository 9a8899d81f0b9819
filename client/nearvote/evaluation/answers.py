"""An index's answers to the queries, with any query that is itself a reference left out of its own vote.

A query is recognised by its content, not by where it came from: a lone folder may hold the references, or images that
were held out, or some of each. That needs only `classify`, so it works alike in process and through a server.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from nearvote.contract import LIMITS, WIDE, Array, Classifier, IndexInfo, Neighbors, Votes
from nearvote.datasets import Dataset
from nearvote.evaluation.efforts import is_encoder

if TYPE_CHECKING:
    from nearvote.index import Settings

TOP = 3
_PROBES = 16
_WIDENING = 4
_COSINE_ROUNDING = 1e-12
_ENCODER_ROUNDING = 0.04  # of a usual neighbour's distance: an encoder's sums differ from one device to another


@dataclass(frozen=True)
class Answers:
    """Votes, less the shares of the classes that lost."""

    labels: Array
    share: Array  # the winner's, of the vote
    confidence: Array  # NaN where the index could give none
    top: Array  # (n, up to TOP) labels; of no meaning where the confidence is NaN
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
        joined(parts, "share"),
        joined(parts, "confidence"),
        joined(parts, "top"),
        joined(parts, "known"),
        Neighbors(ids, distances, labels, names, found[0].version),
        sum(part.left_out for part in parts),
        sum(part.copies for part in parts),
    )


def condensed(votes: Votes, info: IndexInfo) -> Answers:
    """The votes as they were cast."""
    copies = int(at_zero(votes.neighbors.distances, info)[:, 0].sum())
    top, chances = votes.top(TOP)
    return Answers(votes.labels, winning_share(votes), chances[:, 0], top, votes.known, votes.neighbors, copies=copies)


def winning_share(votes: Votes) -> Array:
    """Each winner's share of its vote, without making the dense table."""
    shares = votes.breakdown.shares()
    return shares.greatest(shares.values)


def without_own(
    classifier: Classifier, found: Neighbors, queries: Dataset, info: IndexInfo, settings: "Settings"
) -> Answers:
    """Vote again without the query itself or any copy of it. `found` holds k + 1 neighbours of each query."""
    from nearvote.index import Index, vote_by_label

    k, own = settings.k, at_zero(found.distances, info)
    is_new, left_out = ~own[:, 0], int(own[:, 0].sum())
    if math.prod(info.shape) < WIDE:
        own = _itself(own, found, queries)
    rest = _others(found, own, k)
    crowded, width = np.flatnonzero(own.sum(axis=1) > 1), k + 1
    while len(crowded) and width < min(info.count, LIMITS.k):
        width = min(_WIDENING * width, info.count, LIMITS.k)
        found = classifier.search(queries.images[crowded], width, recall=settings.recall)
        own = at_zero(found.distances, info)
        more = _others(found, own, k)
        for name in ("ids", "distances", "labels", *(() if rest.names is None else ("names",))):
            setattr(rest, name, _with_rows(getattr(rest, name), crowded, getattr(more, name)))
        crowded = crowded[own.sum(axis=1) > width - k]
    if isinstance(classifier, Index):
        return replace(condensed(classifier.vote(rest, settings), info), left_out=left_out, copies=0)
    # A server keeps its calibration to itself, so only the images that it does not hold get a confidence.
    votes = vote_by_label(rest, info.classes, info.class_sizes, settings)
    confidence, top = np.full(len(is_new), np.nan), votes.labels[:, None].repeat(min(TOP, len(info.classes)), axis=1)
    if is_new.any():
        top[is_new], chances = classifier.classify(queries.images[is_new], **settings.as_options()).top(TOP)
        confidence[is_new] = chances[:, 0]
    return Answers(votes.labels, winning_share(votes), confidence, top, votes.known, rest, left_out)


def _itself(is_equal: Array, found: Neighbors, queries: Dataset) -> Array:
    """Among short vectors, which can be equal by chance, the one of the query's name or else one with its label."""
    is_own = np.zeros_like(is_equal)
    if found.names is not None and queries.names is not None:
        is_own = is_equal & (found.names == queries.names[:, None])
    if not is_own.any():
        is_own = is_equal & (found.labels == queries.labels[:, None])
    # Failing that it is the first, relabelled since, unless equal ones fill the list and it may lie beyond them.
    is_own[:, 0] |= ~is_own.any(axis=1) & is_equal[:, 0] & ~is_equal[:, -1]
    return np.asarray(is_own & (is_own.cumsum(axis=1) == 1))


def _others(found: Neighbors, dropped: Array, k: int) -> Neighbors:
    places = np.argsort(dropped, axis=1, kind="stable")[:, :k]
    parts: tuple[Array, ...] = found.ids, found.distances, found.labels
    ids, distances, labels = (np.take_along_axis(part, places, 1) for part in parts)
    names = None if found.names is None else np.take_along_axis(found.names, places, 1)
    return Neighbors(ids, distances, labels, names, found.version)


def _with_rows(array: Array, rows: Array, values: Array) -> Array:
    array = array.astype(np.result_type(array, values), copy=False)  # a longer label must not be cut
    array[rows] = values
    return array


def are_references(classifier: Classifier, images: Array, info: IndexInfo) -> bool:
    """Whether the index holds most of these images, as it does if it was built from a test split."""
    probes = images[:: -(-len(images) // _PROBES)]
    return bool(at_zero(classifier.search(probes, min(info.count, 5)).distances, info)[:, 0].mean() > 0.5)


def at_zero(distances: Array, info: IndexInfo) -> Array:
    """Which of these distances, (n, k), are those of an image to itself."""
    if not is_encoder(info):
        return distances <= (_COSINE_ROUNDING if info.metric == "cosine" else 0)
    share = _ENCODER_ROUNDING**2 if info.metric == "cosine" else _ENCODER_ROUNDING  # cosine distance is a square
    return distances <= max(share * float(np.median(distances[:, -1])), _COSINE_ROUNDING)


def settings_for(info: IndexInfo, overrides: Mapping[str, Any]) -> "Settings":
    """The index's stored defaults with `overrides`, checked."""
    from nearvote.index import Settings

    k = min(info.k, max(info.count, 1))  # as the index shrinks its default
    stored = Settings(k, info.weights, info.ties, info.balance, info.recall, max_distance=info.max_distance)
    return stored.overridden(overrides, info.metric, info.kind)
