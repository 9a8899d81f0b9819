"""Bounds on L1 distance: sums over groups of coordinates that vary together.

Groups are learned, so they suit plain vectors and shuffled pixels as well as images, where they come out as patches.
"""

from collections.abc import Sequence

import numpy as np

from nearvote.contract import Array
from nearvote.search.kernels.distance import LANES
from nearvote.search.sieve import levels

_SAMPLE = 1024  # points
_PAIRS, _LEAST_WINDOW = 4096**2, 512  # pairs compared in a round; past that, only groups in one window are
_PARTNERS = 6  # considered for each group


class Groups:
    """Nested partitions of the coordinates, made by merging pairs of groups, the least harmful first."""

    def __init__(self, points: Array, most: int) -> None:
        self._width = width = points.shape[1]
        self.widths = [w for w in sorted({*levels.WIDTHS, width}) if w <= min(width, most)]
        self._group_of: dict[int, Array] = {}
        sums, group_of = np.ascontiguousarray(points[:_SAMPLE].T), np.arange(width)
        for target in reversed(self.widths):
            while len(sums) > target:
                first, second = _cheapest_pairs(sums, min(len(sums) - target, max(len(sums) // 2, 1))).T
                sums[first] += sums[second]
                stays = np.ones(len(sums), bool)
                stays[second] = False
                renumbered = np.cumsum(stays) - 1
                renumbered[second] = renumbered[first]
                sums, group_of = sums[stays], renumbered[group_of]
            self._group_of[target] = group_of

    def fields(self, widths: Sequence[int]) -> tuple[Array, float, Array]:
        """See `levels.Bounds`. Each level is summed from the next wider one."""
        padded = self._width + -self._width % LANES
        steps, terms = [], np.arange(self._width)
        for width, start in reversed(list(zip(widths, levels.starts(widths), strict=False))):
            sums = padded + start + self._group_of[width]
            pairs = np.unique(np.column_stack([sums, terms]), axis=0)
            # Take each sum's first term, then each one's second, so that no addition waits for the one before.
            turn = np.arange(len(pairs)) - np.searchsorted(pairs[:, 0], pairs[:, 0])
            steps.append(pairs[np.argsort(turn, kind="stable"), ::-1])
            terms = sums
        return np.empty((0, 0, 0, 0), np.int16), 1.0, np.concatenate(steps).astype(np.int32)


def _cheapest_pairs(sums: Array, count: int) -> Array:
    """Up to `count` disjoint pairs of groups, (pairs, 2), and at least one."""
    size = max(_PAIRS // len(sums), _LEAST_WINDOW)
    windows = np.array_split(np.arange(len(sums)), -(-len(sums) // size))
    found = [_partners(sums[window[0] : window[-1] + 1], window[0]) for window in windows]
    pairs, losses = (np.concatenate(parts) for parts in zip(*found, strict=True))
    chosen: list[tuple[int, int]] = []
    taken: set[int] = set()
    for first, second in pairs[np.argsort(losses, kind="stable")].tolist():
        if first not in taken and second not in taken:
            chosen.append((first, second))
            taken.update((first, second))
            if len(chosen) == count:
                break
    return np.array(chosen)


def _partners(sums: Array, offset: int) -> tuple[Array, Array]:
    """Pair each group with those most correlated with it. Merging a and b loses about sd(a) + sd(b) - sd(a + b)."""
    groups = np.arange(len(sums))
    spreads = np.linalg.norm(sums, axis=1)
    units = sums / np.maximum(spreads, 1e-30)[:, None]
    correlations = units @ units.T
    correlations[groups[:-1], groups[1:]] += 1e-6  # so constant coordinates choose different partners
    correlations[groups, groups] = -2
    first, second, alike = [], [], []
    for _ in range(min(_PARTNERS, len(sums) - 1)):
        best = correlations.argmax(axis=1)
        first.append(groups)
        second.append(best)
        alike.append(correlations[groups, best])
        correlations[groups, best] = -2
    pairs = np.column_stack([np.concatenate(first), np.concatenate(second)])
    a, b = spreads[pairs].T
    merged = np.sqrt(np.maximum(a * a + b * b + 2 * a * b * np.concatenate(alike), 0))
    return pairs + offset, a + b - merged
