"""Building and restoring a searcher of any kind. FAISS is imported only for the steps that use it."""

import time
from importlib import import_module

import numpy as np

from nearvote.contract import Array, InvalidInputError, Kind
from nearvote.runtime import step
from nearvote.search.references import References
from nearvote.search.request import Request
from nearvote.search.results import Stored
from nearvote.search.scan import Scan
from nearvote.search.searcher import Searcher
from nearvote.search.sieve import Sieve
from nearvote.search.space import Space

_MODULES = {"Flat": "flat", "Ivf": "ivf", "Scan": "scan", "Sieve": "sieve"}  # by class, as `export` names it
# What FAISS flat spends on one coordinate, in a plan's units, and the batch at which it reaches that pace.
_FLAT_COST, _FLAT_BATCH = {"l1": 12.0, "l2": 1.2, "cosine": 1.2}, {"l1": 16, "l2": 1024, "cosine": 1024}
_SURE = 3  # a kind that is expected to be this many times faster needs no race


def build_searcher(
    vectors: Array | References,
    space: Space,
    kind: Kind = "auto",
    *,
    ids: Array | None = None,
    like: Searcher | None = None,
    nlist: int | None = None,
    calibrate: bool = True,
    threads: int = 1,
) -> Searcher:
    """Index (n, d) vectors under ascending `ids`. Without calibration, search is exact at any recall.

    With `like`, a searcher of the same space, the result is of its kind and reuses what it learned: a sieve's
    projection and cells, or an ivf's centres. Left uncalibrated, that takes milliseconds for thousands of references.
    """
    if nlist is not None and kind != "ivf":
        raise InvalidInputError(f"nlist is for kind ivf, not {kind}.")
    if isinstance(vectors, References):
        references = vectors
    else:
        references = References.of(vectors, np.arange(len(vectors)) if ids is None else ids, space)
    searcher: Searcher
    if not len(references.ids):
        searcher = Scan(space, references)
    elif like is not None:
        searcher = like._like(references, threads)
    elif kind == "auto":
        searcher = _faster(space, references, threads)
    elif kind == "sieve":
        searcher = Sieve.build(space, references, threads)
    elif kind == "flat":
        searcher = _flat(space, references, threads)
    else:
        from nearvote.search.ivf import Ivf

        searcher = Ivf.build(space, references, threads, nlist)
    if calibrate:
        searcher.calibrate(threads)
    return searcher


def restore_searcher(stored: Stored, space: Space) -> Searcher:
    """The inverse of `Searcher.export`."""
    name = stored.settings["engine"]
    engine: type[Searcher] = getattr(import_module(f"nearvote.search.{_MODULES[name]}"), name)
    return engine.restore(stored, space)


def _flat(space: Space, references: References, threads: int) -> Searcher:
    from nearvote.search.flat import Flat

    return Flat.build(space, references, threads)


def _faster(space: Space, references: References, threads: int) -> Searcher:
    """The faster exact kind. Where the sieve's bounds prune little, the two kinds race."""
    if Scan.suits(space, references):
        return Scan(space, references)
    plan = Sieve.plan(space, references, threads)
    if plan.cost > _SURE * _FLAT_COST[space.metric]:
        return _flat(space, references, threads)
    sieve = Sieve.build(space, references, threads, plan)
    if _SURE * plan.cost < _FLAT_COST[space.metric]:
        return sieve
    queries = references.values[references.sample(_FLAT_BATCH[space.metric])]

    def seconds(searcher: Searcher) -> float:
        searcher._nearest(Request(queries[:1], 1, threads))
        start = time.perf_counter()
        searcher._nearest(Request(queries, min(10, len(searcher)), threads))
        return time.perf_counter() - start

    with step("Timing the exact kinds"):
        return min(sieve, _flat(space, references, threads), key=seconds)
