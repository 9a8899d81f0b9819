"""Votes and neighbours as JSON. This runs in the engine's thread, once for a batch of many requests."""

from collections.abc import Iterator
from functools import cache
from itertools import islice
from typing import Any

import msgspec

from nearvote.contract import Neighbors, Votes
from nearvote.server.calls import Encoder
from nearvote.server.http.messages import Candidate, Matches, Neighbor, Vote

_encode = msgspec.json.Encoder().encode


@cache
def votes_encoder(top: int) -> Encoder:
    """The same function for all requests that list so many labels, which can then share a batch."""

    def encode_votes(votes: Votes, counts: list[int]) -> list[bytes]:
        labels, chances = votes.top(top)
        likeliest = _rows(map(Candidate, labels.ravel().tolist(), chances.ravel().tolist()), labels.shape[1])
        columns = votes.labels.tolist(), chances[:, 0].tolist(), votes.known.tolist()
        return _runs(map(Vote, *columns, likeliest, _neighbors(votes.neighbors)), counts)

    return encode_votes


def encode_neighbors(found: Neighbors, counts: list[int]) -> list[bytes]:
    """The results of each run of so many queries, with commas between them."""
    return _runs(map(Matches, _neighbors(found)), counts)


def _neighbors(found: Neighbors) -> Iterator[list[Neighbor]]:
    columns: list[Any] = [column.ravel().tolist() for column in (found.ids, found.distances, found.labels)]
    columns.append([msgspec.UNSET] * found.ids.size if found.names is None else found.names.ravel().tolist())
    if attributes := found.attributes:
        rows = zip(*(values.ravel().tolist() for values in attributes.values()), strict=True)
        columns.append(
            {name: value for name, value in zip(attributes, row, strict=True) if value is not None} for row in rows
        )
    return _rows(map(Neighbor, *columns), found.ids.shape[1])


def _rows(items: Iterator[Any], width: int) -> Iterator[list[Any]]:
    return map(list, zip(*[items] * width, strict=True))


def _runs(results: Iterator[Any], counts: list[int]) -> list[bytes]:
    return [_encode(list(islice(results, count)))[1:-1] for count in counts]
