"""The vote: from the neighbours' classes and distances to a winner and probabilities.

A class is given by its position among the sorted labels. The kernel has a folder to itself, since an edit to any file
beside a kernel compiles it anew.
"""

import math
from typing import Any

import numpy as np

from nearvote.contract import Array, InvalidInputError, Neighbors, Votes
from nearvote.index.options import Settings
from nearvote.index.voting.tally import tally


def vote(
    positions: Array, distances: Array, sizes: Array, settings: Settings, *, probabilities: bool = True
) -> tuple[Array, Array, Array]:
    """Let the first `settings.k` neighbours of each query vote.

    `positions` and `distances` are (n, k or more), nearest first, and `sizes` is each class's number of references.
    Returns the winners' positions (n,), the probabilities (n, classes), or (0, classes) if they are not wanted, and
    whether each query is known (n,).
    """
    count, found = positions.shape
    if found < settings.k or distances.shape != positions.shape:
        raise InvalidInputError(f"A vote with k={settings.k} needs that many neighbours, and got {found}.")
    winners = np.empty(count, np.intp)
    shares = np.zeros((count if probabilities else 0, len(sizes)))
    known = np.empty(count, np.bool_)
    tally(
        np.ascontiguousarray(positions, np.int32),
        np.ascontiguousarray(distances, np.float64),
        np.ascontiguousarray(sizes, np.int64),
        settings.k,
        settings.weights == "uniform",
        settings.weights == "softmax",
        settings.ties == "lowest",
        settings.balance,
        math.inf if settings.max_distance is None else settings.max_distance,
        winners,
        shares,
        known,
    )
    return winners, shares, known


def vote_by_label(neighbors: Neighbors, classes: Any, sizes: Any, settings: Settings) -> Votes:
    """Vote without the index at hand, given its sorted `classes` and their `sizes` as `IndexInfo` lists them."""
    classes = np.asarray(classes)
    if len(sizes) != len(classes) or not np.isin(neighbors.labels, classes).all():
        raise InvalidInputError("Every neighbour's label must be among the classes, and each class needs a size.")
    winners, shares, known = vote(np.searchsorted(classes, neighbors.labels), neighbors.distances, sizes, settings)
    return Votes(classes[winners], shares, classes, known, neighbors)
