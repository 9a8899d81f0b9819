"""Counting the votes. A query costs k steps, however many classes there are."""

import math
from typing import Protocol

import numpy as np

from nearvote.contract import Array, InvalidInputError, Ties, Weights
from nearvote.contract.shares import Shares
from nearvote.runtime.jit import kernel, subroutine

TEMPERATURE = 0.07
ZERO = 1e-290  # a smaller distance counts as 0, since a sum of such reciprocals could overflow
_NO_ENTRIES = Shares(np.empty(0, np.intp), np.empty(0, np.intp), np.empty(0))


class Rule(Protocol):
    """How the neighbours vote."""

    @property
    def k(self) -> int: ...
    @property
    def weights(self) -> Weights: ...
    @property
    def ties(self) -> Ties: ...
    @property
    def balance(self) -> bool: ...


class Judgement(Rule, Protocol):
    """A rule, and how far off the nearest neighbour of a known image may lie."""

    @property
    def max_distance(self) -> float | None: ...


def vote(positions: Array, distances: Array, sizes: Array, rule: Rule) -> Array:
    """The winning class of each query, (n,), by the vote of its first `rule.k` neighbours.

    `positions` and `distances` are (n, k or more), nearest first. A negative position ends a row early, and may not
    come first. `sizes` is each class's number of references.
    """
    return _run(positions, distances, sizes, rule, _NO_ENTRIES)[0]


def share_out(positions: Array, distances: Array, sizes: Array, rule: Rule) -> tuple[Array, Shares]:
    """What `vote` returns, and each class's share of the vote."""
    room = len(positions) * min(rule.k, len(sizes))
    shares = Shares(np.empty(len(positions), np.intp), np.empty(room, np.intp), np.empty(room))
    winners, entries = _run(positions, distances, sizes, rule, shares)
    return winners, Shares(shares.counts, shares.positions[:entries], shares.values[:entries])


def _run(positions: Array, distances: Array, sizes: Array, rule: Rule, shares: Shares) -> tuple[Array, int]:
    count, found = positions.shape
    if found < rule.k or distances.shape != positions.shape:
        raise InvalidInputError(f"A vote with k={rule.k} needs that many neighbours, and got {found}.")
    winners = np.empty(count, np.intp)
    entries = _count(
        np.ascontiguousarray(positions, np.int32),
        np.ascontiguousarray(distances, np.float64),
        np.ascontiguousarray(sizes, np.int64),
        rule.k,
        rule.weights == "uniform",
        rule.weights == "softmax",
        rule.ties == "lowest",
        rule.balance,
        winners,
        *shares,
    )
    return winners, entries


@kernel
def _count(
    positions: Array,
    distances: Array,
    sizes: Array,
    k: int,
    uniform: bool,
    softmax: bool,
    lowest_wins: bool,
    balance: bool,
    winners: Array,
    counts: Array,
    entries: Array,
    shares: Array,
) -> int:
    """Fill `winners` and, unless `counts` is empty, the three arrays of `Shares`. Returns the number of entries.

    A neighbour at distance d weighs 1, or exp(-d / 0.07), or else 1/d. Under 1/d, neighbours at distance 0 vote alone.
    """
    scores = np.empty(len(sizes), np.float64)
    last_seen = np.empty(len(sizes), np.intp)  # the last query that gave each class a vote
    voted = np.empty(k, np.intp)  # this query's classes, ordered by their nearest neighbour
    for position in range(len(sizes)):
        last_seen[position] = -1

    filled = 0
    for query in range(len(positions)):
        nearest = distances[query, 0]
        rivals = 0
        for rank in range(k):
            distance, position = distances[query, rank], positions[query, rank]
            if position < 0:
                break
            if uniform:
                weight = 1.0
            elif softmax:
                weight = math.exp((nearest - distance) / TEMPERATURE)
            elif nearest < ZERO:
                weight = 1.0 if distance < ZERO else 0.0
            else:
                weight = 1.0 / distance
            if last_seen[position] != query:
                last_seen[position] = query
                scores[position] = 0.0
                voted[rivals] = position
                rivals += 1
            scores[position] += weight

        winner, total = voted[0], 0.0
        for rival in range(rivals):
            position = voted[rival]
            if balance:  # dividing the sum, not each vote, keeps 3 of 30 tied with 1 of 10
                scores[position] /= sizes[position]
            score = scores[position]
            total += score
            if score > scores[winner] or (lowest_wins and score == scores[winner] and position < winner):
                winner = position
        winners[query] = winner
        if len(counts):
            _sort(voted, rivals)
            first = filled
            for rival in range(rivals):
                if scores[voted[rival]] > 0:
                    entries[filled], shares[filled] = voted[rival], scores[voted[rival]] / total
                    filled += 1
            counts[query] = filled - first
    return filled


@subroutine
def _sort(values: Array, count: int) -> None:
    """Shell sort of the first values, which is quick for a few and compiles in a fraction of numba's own's time."""
    gap = count
    while gap > 1:
        gap = max(gap * 5 // 11, 1)
        for start in range(gap, count):
            value, at = values[start], start
            while at >= gap and values[at - gap] > value:
                values[at] = values[at - gap]
                at -= gap
            values[at] = value
