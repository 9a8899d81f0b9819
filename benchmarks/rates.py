"""Queries a second, and recall, for searches that differ a thousandfold in speed."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from benchmarks.harness import in_turn, seconds

_LEAST_BATCH = 1000  # FAISS's L2 reaches its best pace only on batches this large
_PASS_SECONDS = 0.4


class Contender(NamedTuple):
    """A search that returns ids, and the queries in the form that it takes."""

    search: Callable[[np.ndarray], np.ndarray]
    queries: np.ndarray
    least_batch: int = _LEAST_BATCH


class Timed(NamedTuple):
    """Queries a second, and the ids that the timed calls gave for the first queries."""

    rate: float
    ids: np.ndarray


def race(contenders: Mapping[str, Contender], *, single: bool, rounds: int = 3) -> dict[str, Timed]:
    """Time each on as many of its queries as fill a pass, in turn: as one batch, or one query a call."""
    answers: dict[str, np.ndarray] = {}

    def run(name: str, count: int) -> None:
        search, queries, _ = contenders[name]
        if single:
            answers[name] = np.concatenate([search(queries[at : at + 1]) for at in range(count)])
        else:
            answers[name] = search(queries[:count])

    counts = {}
    for name, contender in contenders.items():
        trial = 4 if single else min(contender.least_batch, len(contender.queries))
        run(name, 1)
        filling = int(trial * _PASS_SECONDS / seconds(partial(run, name, trial)))
        counts[name] = min(max(trial, filling), len(contender.queries))
    times = in_turn({name: partial(run, name, count) for name, count in counts.items()}, rounds)
    return {name: Timed(counts[name] / times[name], answers[name]) for name in contenders}


def distances_to(references: np.ndarray, queries: np.ndarray, ids: np.ndarray, metric: str) -> np.ndarray:
    """The float64 distances from the first queries to the references named, by plain numpy. A missing one is far."""
    found = np.empty(ids.shape)
    for at, row in enumerate(ids):
        near, query = references[row].reshape(len(row), -1).astype(float), queries[at].ravel().astype(float)
        if metric == "cosine":
            found[at] = 1 - near @ query / np.linalg.norm(near, axis=1) / np.linalg.norm(query)
        else:
            found[at] = np.linalg.norm(near - query, 1 if metric == "l1" else 2, axis=1)
    return np.where(ids < 0, np.inf, found)


def recall_of(distances: np.ndarray, exact: np.ndarray) -> float:
    """The share of neighbours within the true k-th distance, so that a tie is no miss."""
    return float((distances <= exact[: len(distances), -1:] * (1 + 1e-9)).mean())
