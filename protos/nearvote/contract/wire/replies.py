"""Neighbours and votes on the wire.

Replies are columns of plain values, so no Python loop runs over the queries. And since protobuf reads joined
messages as one with their lists joined, a batch's reply is just the bytes of its parts' replies.
"""

from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np

from nearvote.contract.errors import UnsupportedError
from nearvote.contract.results import Array, Neighbors, Votes
from nearvote.contract.shares import Shares
from nearvote.contract.texts import is_text, text_array
from nearvote.contract.wire.values import decode_value, encode_value
from nearvote.v1 import classifier_pb2 as pb


def encode_labels(labels: list[Any], are_strings: bool) -> Any:
    """The fields of a `Labels` message."""
    return {"strings": labels, "are_strings": True} if are_strings else {"integers": labels}


def decode_labels(message: pb.Labels, dtype: np.dtype[Any] | None = None) -> Array:
    """Labels as an index holds them: int64, or numpy strings."""
    if message.are_strings:
        return text_array(message.strings[:]) if dtype is None else np.array(message.strings[:], dtype)
    return np.array(message.integers[:], np.int64)


def encode_neighbors(found: Neighbors, counts: list[int]) -> list[bytes]:
    """One `SearchResponse` for each run of `counts` queries."""
    return [
        pb.SearchResponse(version=found.version, neighbors=neighbors).SerializeToString()
        for neighbors in _neighbor_fields(found, counts)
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
        _attributes(found) if found.attributes else {},
    )


def _attributes(found: pb.Neighbors) -> dict[str, Array]:
    values = np.array(list(map(decode_value, found.attribute_values)), object)
    table = values.reshape(-1, found.k, len(found.attributes))
    return {name: table[..., place] for name, place in sorted(found.attributes.items(), key=itemgetter(1))}


def encode_votes(votes: Votes, counts: list[int]) -> list[bytes]:
    """One `ClassifyResponse` for each run of `counts` queries."""
    labels, known, are_strings = votes.labels.tolist(), votes.known.tolist(), is_text(votes.classes)
    counted, positions, values = votes.breakdown.shares()
    voted_counts, voted, probabilities = counted.tolist(), votes.classes.take(positions).tolist(), values.tolist()
    chances = votes.breakdown.chances().tolist()
    replies = []
    run = voted_run = slice(0)
    for count, neighbors in zip(counts, _neighbor_fields(votes.neighbors, counts), strict=True):
        run = slice(run.stop, run.stop + count)
        voted_run = slice(voted_run.stop, voted_run.stop + sum(voted_counts[run]))
        shares: Any = {
            "counts": voted_counts[run],
            "labels": encode_labels(voted[voted_run], are_strings),
            "probabilities": probabilities[voted_run],
            "chances": chances[voted_run],
        }
        reply = pb.ClassifyResponse(
            version=votes.neighbors.version,
            labels=encode_labels(labels[run], are_strings),
            known=known[run],
            shares=shares,
            neighbors=neighbors,
        )
        replies.append(reply.SerializeToString())
    return replies


def encode_classes(classes: Array) -> bytes:
    """What to append to a `ClassifyResponse` so that it lists all classes."""
    return pb.ClassifyResponse(classes=encode_labels(classes.tolist(), is_text(classes))).SerializeToString()


def decode_votes(reply: pb.ClassifyResponse, classes: Array) -> Votes:
    """The votes in a reply, given its version's `classes`."""
    labels, known = decode_labels(reply.labels, classes.dtype), np.array(reply.known[:], np.bool_)
    return Votes(labels, classes, known, decode_neighbors(reply, classes.dtype), _Received(reply.shares, classes))


@dataclass(slots=True)
class _Received:
    """A breakdown that is decoded when it is read."""

    message: pb.Shares
    classes: Array
    decoded: Shares | None = None

    def shares(self) -> Shares:
        if self.decoded is None:
            message = self.message
            positions = self.classes.searchsorted(decode_labels(message.labels, self.classes.dtype))
            self.decoded = Shares(np.array(message.counts[:], np.intp), positions, np.array(message.probabilities[:]))
        return self.decoded

    def chances(self) -> Array:
        if len(self.message.chances) != len(self.message.probabilities):
            raise UnsupportedError("This server gives no confidence. Upgrade nearvote there, or use probabilities.")
        return np.array(self.message.chances[:])


def _neighbor_fields(found: Neighbors, counts: list[int]) -> list[Any]:
    """The fields of a `Neighbors` message for each run of `counts` queries."""
    k, are_strings = found.ids.shape[1], is_text(found.labels)
    ids, distances, labels = found.ids.ravel().tolist(), found.distances.ravel().tolist(), found.labels.ravel().tolist()
    names = None if found.names is None else found.names.ravel().tolist()
    places = {name: place for place, name in enumerate(found.attributes)}
    values = list(map(encode_value, np.stack([*found.attributes.values()], -1).flat)) if places else []
    messages = []
    run = slice(0)
    for count in counts:
        run = slice(run.stop, run.stop + count * k)
        fields = {
            "k": k,
            "ids": ids[run],
            "distances": distances[run],
            "labels": encode_labels(labels[run], are_strings),
        }
        if places:
            own = values[run.start * len(places) : run.stop * len(places)]
            fields |= {"attributes": places, "attribute_values": own}
        messages.append(fields if names is None else {**fields, "names": names[run], "has_names": True})
    return messages
