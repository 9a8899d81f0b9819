"""The vote's kernel. A query costs k steps, however many classes there are."""

import math

import numpy as np

from nearvote.contract import Array
from nearvote.runtime.jit import kernel

TEMPERATURE = 0.07
ZERO = 1e-290  # a smaller distance counts as 0, since a sum of such reciprocals could overflow


@kernel
def tally(
    positions: Array,
    distances: Array,
    sizes: Array,
    k: int,
    uniform: bool,
    softmax: bool,
    lowest_wins: bool,
    balance: bool,
    max_distance: float,
    winners: Array,
    shares: Array,
    known: Array,
) -> None:
    """Fill `winners`, `known` and, unless it has no rows, the zeroed `shares`.

    A neighbour at distance d weighs 1, or exp(-d / 0.07), or else 1/d. Under 1/d, neighbours at distance 0 vote alone.
    """
    scores = np.empty(len(sizes), np.float64)
    last_seen = np.empty(len(sizes), np.intp)  # the last query that gave each class a vote
    voted = np.empty(k, np.intp)  # this query's classes, ordered by their nearest neighbour
    for position in range(len(sizes)):
        last_seen[position] = -1

    for query in range(len(positions)):
        nearest = distances[query, 0]
        rivals = 0
        for rank in range(k):
            distance, position = distances[query, rank], positions[query, rank]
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
        known[query] = nearest <= max_distance
        if len(shares):
            for rival in range(rivals):
                shares[query, voted[rival]] = scores[voted[rival]] / total
