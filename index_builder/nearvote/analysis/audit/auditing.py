"""Finding wrong labels, duplicates and leaked test images, from one exact search of an index against itself."""

from dataclasses import dataclass
from numbers import Real

import numpy as np

from nearvote.analysis.audit.duplicates import Graph, find_groups
from nearvote.contract import Array, InvalidInputError, Queries
from nearvote.index.index import Index
from nearvote.index.options import Settings
from nearvote.runtime import step
from nearvote.voting import vote

_NEIGHBORS = 20
_NEAR = 0.2  # of the usual distance to the last of those neighbours
_COSINE_ROUNDING = 1e-9  # an encoder's embeddings of one image differ in their last digits from batch to batch
_BATCH = 4096


@dataclass(frozen=True)
class Suspect:
    """A reference whose neighbours vote for another label."""

    id: int
    name: str | None
    label: int | str
    suggested: int | str
    score: float  # from 0 to 1: how far the references around it favour the suggested label over its own
    neighbors: tuple[int, ...]  # the ids that voted, nearest first


@dataclass(frozen=True)
class Duplicates:
    """References that are copies of each other, or nearly so."""

    ids: tuple[int, ...]  # ascending
    names: tuple[str, ...] | None
    labels: tuple[int | str, ...]
    exact: bool
    distance: float  # of the longest link that joins the group


@dataclass(frozen=True)
class Leak:
    """A test image, and the reference that it is a copy or a near copy of."""

    position: int  # among the test images
    id: int
    name: str | None
    label: int | str
    distance: float
    exact: bool


@dataclass(frozen=True)
class Audit:
    """What an audit found, the surest findings first."""

    count: int  # references
    suspects: tuple[Suspect, ...]
    duplicates: tuple[Duplicates, ...]
    leaks: tuple[Leak, ...] | None  # None if no test images were given
    near_distance: float


def audit(index: Index, test: Queries | None = None, *, near_distance: float | None = None) -> Audit:
    """Find likely wrong labels and duplicates among the references, and the `test` images that repeat one of them.

    Images count as near copies up to `near_distance`. By default that is a fifth of the way to the 20th neighbour, as
    the median reference sees it.
    """
    if near_distance is not None and not (isinstance(near_distance, Real) and 0 <= near_distance < np.inf):
        raise InvalidInputError(f"near_distance must be a number from 0, not {near_distance!r}.")
    if len(index) < 2:
        raise InvalidInputError(f"An audit compares references with each other, and the index holds {len(index)}.")
    tested = None if test is None else index.prepare(test)  # a mistake here should not wait for the search
    index = index.unlearned()  # a learned metric has drawn each reference toward its label, right or wrong
    graph = _search_self(index)
    cosine = index.info().metric == "cosine"
    same = _COSINE_ROUNDING if cosine else 0.0
    near = max(_near_distance(graph, same, cosine) if near_distance is None else float(near_distance), same)
    blank = _blank_rows(index, graph) if cosine else np.empty(0, np.intp)

    duplicates = []
    for rows, distance in sorted(find_groups(index, graph, near, blank), key=lambda group: (group[1], group[0][0])):
        ids = graph.ids[rows]
        names = index.names_of(ids)
        named = None if names is None else tuple(names.tolist())
        labels = tuple(index.labels_of(ids).tolist())
        duplicates.append(Duplicates(tuple(ids.tolist()), named, labels, distance <= same, distance))
    leaks = None if tested is None else _leaks(index, tested, near, same, graph.ids[blank])
    return Audit(len(graph.ids), _suspects(index, graph), tuple(duplicates), leaks, near)


def _search_self(index: Index) -> Graph:
    ids = index.ids
    settings = Settings(k=min(_NEIGHBORS, len(ids) - 1))
    graph = Graph(ids, np.empty((len(ids), settings.k), np.intp), np.empty((len(ids), settings.k)))
    with step("Searching the index against itself", len(ids)) as advance:
        for start in range(0, len(ids), _BATCH):
            part = slice(start, start + _BATCH)
            found = index.search_references(ids[part], settings)
            graph.rows[part], graph.distances[part] = np.searchsorted(ids, found.ids), found.distances
            advance(len(found.ids))
    return graph


def _near_distance(graph: Graph, same: float, cosine: bool) -> float:
    reach = graph.distances[:, -1]
    reach = reach[reach > same]
    # A cosine distance is the square of a length.
    return float(np.median(reach)) * _NEAR ** (2 if cosine else 1) if len(reach) else 0.0


def _blank_rows(index: Index, graph: Graph) -> Array:
    """The references that are all zeros. Cosine puts them at distance 1 from everything, each other included."""
    lonely = np.flatnonzero(graph.distances[:, 0] == 1)
    return np.asarray(lonely[~index.vectors_of(graph.ids[lonely]).any(axis=1)])


def _suspects(index: Index, graph: Graph) -> tuple[Suspect, ...]:
    classes = index.classes
    own = np.searchsorted(classes, index.labels_of(graph.ids))
    sizes = np.bincount(own, minlength=len(classes))
    # A small class gets a vote small enough to win. A class of one can win none, so it faces the usual vote.
    most = graph.rows.shape[1]
    voters = np.where(sizes > 1, np.minimum(2 * sizes - 3, most), most)[own]
    suggested = np.empty_like(own)
    for k in np.unique(voters).tolist():
        rows = np.flatnonzero(voters == k)
        positions = own[graph.rows[rows]]
        suggested[rows] = vote(positions, graph.distances[rows], sizes, Settings(k=k))

    voting = np.arange(most) < voters[:, None]
    against, support = (_witnesses(graph, voting, own, labels) for labels in (suggested, own))
    scores = (against - support) / (against + support + 2)  # Laplace's rule: 40 to 0 says more than 1 to 0
    rows = np.flatnonzero(scores > 0)
    rows = rows[np.lexsort((graph.distances[rows, 0], -scores[rows]))]
    ids = graph.ids[rows]
    neighbors = (tuple(graph.ids[graph.rows[row, : voters[row]]].tolist()) for row in rows)
    labels, suggestions = classes[own[rows]].tolist(), classes[suggested[rows]].tolist()
    return tuple(map(Suspect, ids.tolist(), _names(index, ids), labels, suggestions, scores[rows].tolist(), neighbors))


def _witnesses(graph: Graph, voting: Array, own: Array, labels: Array) -> Array:
    """How many of each reference's neighbours, and of those whose neighbour it is, have its entry of `labels`.

    The second kind tells a wrong label from a hard image. Both have neighbours of another class, but only the first
    is an ordinary member of that class, which the other members find near them in turn.
    """
    outward = voting & (own[graph.rows] == labels[:, None])
    inward = voting & (labels[graph.rows] == own[:, None])
    return np.asarray(outward.sum(axis=1) + np.bincount(graph.rows[inward], minlength=len(own)))


def _leaks(index: Index, tested: Array, near: float, same: float, blank_ids: Array) -> tuple[Leak, ...]:
    with step("Searching for the test images"):
        found = index.search_vectors(tested, Settings(k=1))
    ids, distances = found.ids[:, 0], found.distances[:, 0]
    if len(blank_ids):
        blank = ~tested.any(axis=1)
        ids[blank], distances[blank] = blank_ids[0], 0
    rows = np.flatnonzero(distances <= near)
    rows = rows[np.argsort(distances[rows], kind="stable")]
    ids, distances = ids[rows], distances[rows]
    labels, exact = index.labels_of(ids).tolist(), (distances <= same).tolist()
    return tuple(map(Leak, rows.tolist(), ids.tolist(), _names(index, ids), labels, distances.tolist(), exact))


def _names(index: Index, ids: Array) -> list[str | None]:
    names = index.names_of(ids)
    return [None] * len(ids) if names is None else [name or None for name in names.tolist()]
