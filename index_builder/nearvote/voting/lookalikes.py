"""Repeated shots: telling whether data has them, and keeping them together.

People photograph one scene several times. If the shots land on both sides of a split, each is labelled by its twin,
and the score flatters. Yet holding out whole clusters of data that has no such twins is too gloomy.
"""

from collections.abc import Callable, Iterable
from typing import TypeAlias

import numpy as np
import xxhash

from nearvote.contract import Array
from nearvote.contract.limits import WIDE
from nearvote.features.learning import class_means, rows_by_class
from nearvote.runtime import native_threads

Fetch: TypeAlias = Callable[[Array], Array]
"""Gives the (n, d) features of these rows."""

_MOST_VALUES = 1 << 21  # of one class that are held at a time
_MOST_MEMBERS, _MOST_CLASSES, _PROBES = 1024, 32, 32
_MOST_PROBED = 1 << 22  # values
_GROUP_SIZE = 32
# A thousand images of handwriting, clothes or CIFAR-10 measure 0.89 or more, and shots of shop shelves 0.83 or less.
_INDEPENDENT, _REPEATED = 0.87, 0.83
# A long burst shows only further out, as a step from one rank to four times it. A class's own shape shows there too.
_SLACK = {1: 1.0, 4: 1.3, 16: 1.5}


def repetition(fetch: Fetch, classes: Array) -> float:
    """How surely the data holds repeated shots, from 0 to 1.

    In a smooth cloud of m dimensions, a point's nearest classmate lies 4^(-1/m) times as far as its fourth. Repeated
    shots lie much nearer than that, for the m that the classes' scatter has.
    """
    rng = np.random.default_rng(0)
    large = [rows for rows in rows_by_class(classes) if len(rows) > 4]
    if not large:
        return 0.0
    # Each class's first rows, since a random sample would thin the repeats out. One fetch, since each may read a shard.
    most, width = _most_members(fetch)
    members = [large[chosen][:most] for chosen in rng.permutation(len(large))[:_MOST_CLASSES]]
    ends = np.cumsum([len(rows) for rows in members])
    ends = ends[: max(2, ends.searchsorted(_MOST_PROBED // width))]
    ratios: dict[int, list[float]] = {rank: [] for rank in _SLACK}
    residuals = []
    with native_threads(1):
        for points in map(_centred, np.split(fetch(np.concatenate(members)[: ends[-1]]), ends[:-1])):
            probes = points[rng.permutation(len(points))[:_PROBES]]
            squares = _squared_distances(probes, points)
            squares[squares <= 1e-9 * squares.max()] = np.inf  # itself, and its copies
            nearest = np.sqrt(np.sort(squares, axis=1))
            for rank, found in ratios.items():
                if (far := min(4 * rank, len(points) - 1)) >= max(4, 2 * rank):
                    reached = nearest[np.isfinite(nearest[:, far - 1])]
                    found += (reached[:, rank - 1] / reached[:, far - 1]).tolist()
            residuals.append(probes)
        if not ratios[1]:
            return 0.0
        pooled = np.concatenate(residuals)
        products = pooled @ pooled.T
    products /= products.max()
    dimensions = np.trace(products) ** 2 / (products**2).sum()  # the participation ratio
    measured = min(np.median(found) * _SLACK[rank] for rank, found in ratios.items() if found) / 4 ** (-1 / dimensions)
    return float(np.clip((_INDEPENDENT - measured) / (_INDEPENDENT - _REPEATED), 0, 1))


def lookalike_groups(fetch: Fetch, classes: Array, only: Array | None = None, least: int = 5) -> Array:
    """A group for each row: Ward's clusters within its class, `least` or more. A group is named by its first row.

    Classes that are not among `only` stay unclustered, with a group for each row.
    """
    from scipy.cluster.hierarchy import fcluster, linkage

    groups, most, rng = np.arange(len(classes)), _most_members(fetch)[0], np.random.default_rng(0)
    wanted = set((classes if only is None else only).tolist())
    with native_threads(1):
        for rows in rows_by_class(classes):
            if len(rows) <= least or classes[rows[0]] not in wanted:
                continue
            sample = fetch(rows if len(rows) <= most else np.sort(rng.choice(rows, most, replace=False)))
            points = _centred(sample)
            tree = linkage(np.sqrt(_squared_distances(points, points)[np.triu_indices(len(points), 1)]), "ward")
            clusters = fcluster(tree, max(least, len(points) // _GROUP_SIZE), "maxclust") - 1
            if len(rows) > most:
                centres, mean = class_means(points, clusters), sample.mean(axis=0, dtype=np.float64)
                parts = (fetch(rows[start : start + most]) - mean for start in range(0, len(rows), most))
                clusters = np.concatenate([_squared_distances(part, centres).argmin(axis=1) for part in parts])
            _, firsts, places = np.unique(clusters, return_index=True, return_inverse=True)
            groups[rows] = rows[firsts][places]
    return groups


def copy_groups(vectors: Iterable[Array]) -> Array:
    """For each row, the first row that equals it. Short vectors count as different."""
    firsts: dict[object, int] = {}
    keys = (xxhash.xxh3_128_digest(row.tobytes()) if len(row) >= WIDE else object() for row in vectors)
    return np.array([firsts.setdefault(key, row) for row, key in enumerate(keys)], np.intp)


def numbered(groups: Array) -> Array:
    """Name each of a user's groups by its first row. A row whose value is None, NaN or "" is a group of its own."""
    firsts: dict[object, int] = {}
    keys = (object() if value is None or value != value or value == "" else value for value in groups.tolist())
    return np.array([firsts.setdefault(key, row) for row, key in enumerate(keys)], np.int64)


def deal(classes: Array, groups: Array, folds: int, seed: int = 0) -> Array:
    """A fold for each row. A group stays whole, and the groups of a class go to the folds in turn."""
    _, firsts, places = np.unique(groups, return_index=True, return_inverse=True)
    shuffled = np.random.default_rng(seed).permutation(len(firsts))
    turns = np.empty(len(firsts), np.intp)
    turns[shuffled[np.argsort(classes[firsts[shuffled]], kind="stable")]] = np.arange(len(firsts)) % folds
    return np.asarray(turns[places])


def _most_members(fetch: Fetch) -> tuple[int, int]:
    """How many rows of a class may be held at a time, and their width."""
    width = fetch(np.zeros(1, np.intp)).shape[1]
    return int(np.clip(_MOST_VALUES // width, 2 * _GROUP_SIZE, _MOST_MEMBERS)), width


def _centred(vectors: Array) -> Array:
    return np.asarray(vectors - vectors.mean(axis=0, dtype=np.float64))


def _squared_distances(first: Array, second: Array) -> Array:
    squares = (first**2).sum(axis=1)[:, None] + (second**2).sum(axis=1) - 2 * first @ second.T
    return np.asarray(np.maximum(squares, 0))
