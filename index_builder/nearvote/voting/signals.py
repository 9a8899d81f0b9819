"""What the neighbours say for each class that got votes, and the chances that follow.

The classes are tried in turn, the winner first and then by their shares. Each one's *signals* weigh it against those
still to come, and a logistic model of them gives its chance, should all before it be wrong. Distances enter as
logarithms, so one model suits any metric and scale.
"""

import math

import numpy as np

from nearvote.contract import Array
from nearvote.runtime.jit import kernel, subroutine

SIGNALS = 8
DEPTH = 64  # the neighbours that signals are read from, at most
_NEAR = 0.05  # of the typical distance; keeps the logarithm of a copy's distance finite
_BELOW = 1 - 1e-9  # chances fall strictly, so that sorting by them gives the order of the vote


@kernel
def weigh(
    positions: Array,
    distances: Array,
    k: int,
    classes: int,
    winners: Array,
    counts: Array,
    entries: Array,
    shares: Array,
    model: Array,
    chances: Array,
    signals: Array,
) -> None:
    """Fill `chances` for the entries of `Shares` and, unless it is empty, `signals` (entries, SIGNALS).

    `model` is (3, SIGNALS): the weights for a winner, those for a later class, and a row that starts with the typical
    distance to a nearest neighbour and the typical spread of the neighbours' log distances.
    """
    typical, spread = model[2, 0], model[2, 1]
    room = min(k, classes)
    slots = np.empty(classes, np.intp)
    for position in range(classes):
        slots[position] = -1
    order = np.empty(room, np.intp)
    # For each class: its neighbours, their closeness to the query, and the log distance of the nearest.
    own, later = np.empty((room, 3)), np.empty((room, 3))
    row = np.empty(SIGNALS)

    first = 0
    for query in range(len(positions)):
        rivals = counts[query]
        for slot in range(rivals):
            slots[entries[first + slot]] = slot
            own[slot, 0], own[slot, 1], own[slot, 2] = 0.0, 0.0, np.inf
        nearest = farthest = math.log(distances[query, 0] / typical + _NEAR)
        for rank in range(min(k, DEPTH)):
            if positions[query, rank] < 0:
                break
            farthest = math.log(distances[query, rank] / typical + _NEAR)
            slot = slots[positions[query, rank]]
            if slot >= 0:
                own[slot, 0] += 1
                own[slot, 1] += math.exp((nearest - farthest) / spread)
                own[slot, 2] = min(own[slot, 2], farthest)
        _order(shares, first, own, slots[winners[query]], rivals, order)

        count, closeness, closest = 0.0, 0.0, farthest
        for turn in range(rivals - 1, -1, -1):
            slot = order[turn]
            slots[entries[first + slot]] = -1
            own[slot, 2] = min(own[slot, 2], farthest)
            later[slot, 0], later[slot, 1], later[slot, 2] = count, closeness, closest
            count, closeness, closest = count + own[slot, 0], closeness + own[slot, 1], min(closest, own[slot, 2])

        left, ceiling = 1.0, 1.0
        for turn in range(rivals):
            slot = order[turn]
            row[0] = 1.0
            row[1] = math.log((own[slot, 0] + 0.5) / (later[slot, 0] + 0.5))
            row[2] = math.log((own[slot, 1] + 0.05) / (later[slot, 1] + 0.05))
            row[3] = math.asinh((later[slot, 2] - own[slot, 2]) / spread)
            row[4] = math.asinh((farthest - own[slot, 2]) / spread)
            row[5] = 1.0 if turn == rivals - 1 else 0.0
            row[6] = math.asinh(own[slot, 2] / spread)
            row[7] = max(row[6], 0.0)
            logit = 0.0
            for signal in range(SIGNALS):
                logit += model[min(turn, 1), signal] * row[signal]
                if len(signals):
                    signals[first + slot, signal] = row[signal]
            chance = left if turn == classes - 1 else left / (1 + math.exp(-max(logit, -30.0)))
            ceiling = min(chance, ceiling * _BELOW)
            chances[first + slot] = ceiling
            left = max(left - ceiling, 0.0)
        first += rivals


@subroutine
def _order(shares: Array, first: int, own: Array, winner: int, count: int, order: Array) -> None:
    """Fill `order` with the winner's slot, and then the others by falling share and rising distance. Shell sort."""
    for slot in range(count):
        order[slot] = slot
    order[0], order[winner] = winner, 0
    gap = count
    while gap > 1:
        gap = max(gap * 5 // 11, 1)
        for start in range(1 + gap, count):
            slot, at = order[start], start
            while at > gap:
                other = order[at - gap]
                ahead = shares[first + slot] - shares[first + other]
                if ahead < 0 or (ahead == 0 and own[slot, 2] >= own[other, 2]):
                    break
                order[at] = other
                at -= gap
            order[at] = slot
