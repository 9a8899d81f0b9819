"""Neighbours and votes on the wire.

Replies are columns of plain values, so no Python loop runs over the queries. And since protobuf reads joined
messages as one with their lists joined, a batch's reply is just the bytes of its parts' replies.
"""

from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from nearvote.contract.results import Array, Neighbors, Votes
from nearvote.v1 import classifier_pb2 as pb


def encode_labels(labels: list[Any], are_strings: bool) -> dict[str, Any]:
    """The fields of a `Labels` message."""
    return {"strings": labels, "are_strings": True} if are_strings else {"integers": labels}


def decode_labels(message: pb.Labels, dtype: np.dtype[Any] | None = None) -> Array:
    """Labels as an index holds them: int64, or numpy strings."""
    if message.are_strings:
        return np.array(message.strings[:], np.str_ if dtype is None else dtype)
    return np.array(message.integers[:], np.int64)


def encode_neighbors(found: Neighbors, counts: list[int]) -> list[bytes]:
    """One `SearchResponse` for each run of `counts` queries."""
    return [
        pb.SearchResponse(version=found.version, neighbors=neighbors).SerializeToString()
        for neighbors in _neighbor_fields(found, _runs(counts))
    ]


def decode_neighbors(reply: pb.SearchResponse | pb.ClassifyResponse, dtype: np.dtype[Any] | None = None) -> Neighbors:
    """The neighbours in a reply of either kind."""
    found = reply.neighbors
    shape = (-1, found.k)
    return Neighbors(
        np.array(found.ids[:], np.int64).reshape(shape),
        np.array(found.distances[:], np.float64).reshape(shape),
        decode_labels(found.labels, dtype).reshape(shape),
        np.array(found.names[:], object).reshape(shape) if found.has_names else None,
        reply.version,
    )


def encode_votes(votes: Votes, counts: list[int]) -> list[bytes]:
    """One `ClassifyResponse` for each run of `counts` queries."""
    rows, columns = votes.probabilities.nonzero()
    voted, probabilities = votes.classes[columns].tolist(), votes.probabilities[rows, columns].tolist()
    voted_counts = np.bincount(rows).tolist()  # every query has a vote
    labels, known = votes.labels.tolist(), votes.known.tolist()
    runs, are_strings = _runs(counts), votes.classes.dtype.kind == "U"
    voted_runs = _runs(sum(voted_counts[run]) for run in runs)
    replies = []
    for run, voted_run, neighbors in zip(runs, voted_runs, _neighbor_fields(votes.neighbors, runs), strict=True):
        fields: dict[str, Any] = {
            "labels": encode_labels(labels[run], are_strings),
            "shares": {
                "counts": voted_counts[run],
                "labels": encode_labels(voted[voted_run], are_strings),
                "probabilities": probabilities[voted_run],
            },
        }
        reply = pb.ClassifyResponse(version=votes.neighbors.version, known=known[run], neighbors=neighbors, **fields)
        replies.append(reply.SerializeToString())
    return replies


def encode_classes(classes: Array) -> bytes:
    """What to append to a `ClassifyResponse` so that it lists all classes."""
    return pb.ClassifyResponse(
        classes=pb.Labels(**encode_labels(classes.tolist(), classes.dtype.kind == "U"))
    ).SerializeToString()


def decode_votes(reply: pb.ClassifyResponse, classes: Array) -> Votes:
    """The votes in a reply, with a column of probabilities for each of its version's `classes`."""
    labels, shares = decode_labels(reply.labels, classes.dtype), reply.shares
    probabilities = np.zeros((len(labels), len(classes)))
    rows = 0 if len(labels) == 1 else np.arange(len(labels)).repeat(shares.counts[:])
    probabilities[rows, classes.searchsorted(decode_labels(shares.labels, classes.dtype))] = shares.probabilities[:]
    known = np.array(reply.known[:], np.bool_)
    return Votes(labels, probabilities, classes, known, decode_neighbors(reply, classes.dtype))


def _runs(counts: Iterable[int]) -> list[slice]:
    return [slice(start, stop) for start, stop in pairwise(accumulate(counts, initial=0))]


def _neighbor_fields(found: Neighbors, runs: list[slice]) -> Iterator[Any]:
    """The fields of a `Neighbors` message for each run of queries."""
    k = found.ids.shape[1]
    ids, distances, labels = found.ids.ravel().tolist(), found.distances.ravel().tolist(), found.labels.ravel().tolist()
    names = [] if found.names is None else found.names.ravel().tolist()
    for run in runs:
        own = slice(run.start * k, run.stop * k)
        yield {
            "k": k,
            "ids": ids[own],
            "distances": distances[own],
            "labels": encode_labels(labels[own], found.labels.dtype.kind == "U"),
            "names": names[own],
            "has_names": found.names is not None,
        }
