"""Groups of references that are copies of each other, or nearly so."""

from typing import NamedTuple

import numpy as np

from nearvote.contract import Array
from nearvote.index.index import Index
from nearvote.index.options import Settings

_WIDENING = 4


class Graph(NamedTuple):
    """Each reference's nearest others. A reference is given by its row: its place among the ascending `ids`."""

    ids: Array  # (n,)
    rows: Array  # (n, k)
    distances: Array  # (n, k)


class _Links(NamedTuple):
    """Pairs of rows that are near each other."""

    first: Array
    second: Array
    distances: Array


def find_groups(index: Index, graph: Graph, near: float, blank: Array) -> list[tuple[Array, float]]:
    """The rows of each group that links no longer than `near` join, and its longest link.

    The rows in `blank` are equal, although the metric does not say so.
    """
    count, k = graph.rows.shape
    links = [
        _within(np.arange(count), graph.rows, graph.distances, near),
        _Links(blank[:-1], blank[1:], np.zeros(len(blank[1:]))),
    ]
    # Where all k neighbours are near, more may lie behind them. One member looks further for its whole group, so
    # that a thousand copies cost one wide search and not a thousand.
    crowded = np.flatnonzero(graph.distances[:, -1] <= near)
    while len(crowded) and k < count - 1:
        crowded = crowded[np.unique(_components(count, links)[crowded], return_index=True)[1]]
        k = min(k * _WIDENING, count - 1)
        found = index.search_references(graph.ids[crowded], Settings(k=k))
        links.append(_within(crowded, np.searchsorted(graph.ids, found.ids), found.distances, near))
        crowded = crowded[found.distances[:, -1] <= near]

    component = _components(count, links)
    longest = np.zeros(count)
    for link in links:
        np.maximum.at(longest, component[link.first], link.distances)
    members = np.flatnonzero(np.bincount(component)[component] > 1)
    members = members[np.argsort(component[members], kind="stable")]
    groups = np.split(members, np.flatnonzero(np.diff(component[members])) + 1) if len(members) else []
    return [(rows, float(longest[component[rows[0]]])) for rows in groups]


def _within(rows: Array, neighbors: Array, distances: Array, near: float) -> _Links:
    close = distances <= near
    return _Links(rows[close.nonzero()[0]], neighbors[close], distances[close])


def _components(count: int, links: list[_Links]) -> Array:
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    first, second, _ = map(np.concatenate, zip(*links, strict=True))
    adjacent = coo_array((np.ones(len(first), np.bool_), (first, second)), shape=(count, count))
    return np.asarray(connected_components(adjacent, directed=False)[1])
