"""A stored index that is taught and filtered, through `Index`: `python -m benchmarks.store PART... [--data NAME]`.

writes   Durable adds of one named vector, in turn with pgvector's HNSW and with a bare write and flush.
growth   The same add at 50,000 and at a million references, and batches of them.
filters  Searches with `where` and `classes`, against the unfiltered one and FAISS flat with an `IDSelectorBitmap`.
changes  Searches after a tenth was added and a tenth removed, one at a time, and while that is being compacted.
"""

import argparse
import itertools
import os
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import Table, seconds
from benchmarks.rates import Contender, race
from benchmarks.workloads import WORKLOADS, Workload, rows
from nearvote.index import Index

K = 10
SHARES = (0.5, 0.05, 0.001)
_CHANGED = 0.1
_ADDS, _ROUNDS = 500, 5  # together more than a log holds, so that a checkpoint is among what is timed
_PEER_BATCH = 32  # with a selector, FAISS takes a batch's queries one by one


def _metric(data: Workload) -> str:
    return "l2" if data.references.dtype == np.uint8 else "cosine"


def _build(data: Workload, **options: object) -> Index:
    return Index.build(data.references, data.labels, metric=_metric(data), normalize="none", learn=False, **options)


def _stored(data: Workload, folder: Path) -> Index:
    _build(data, names=[f"old {row}" for row in range(len(data.labels))]).save(folder)
    return Index.open(folder, writable=True)


def _grown(data: Workload, count: int) -> Workload:
    """`count` references, each a step from one of the data's towards another."""
    rng, source = np.random.default_rng(count), data.references
    references = np.empty((count, *source.shape[1:]), source.dtype)
    for start in range(0, count, len(source)):
        block = references[start : start + len(source)]
        block[:] = 0.8 * source[: len(block)] + 0.2 * source[rng.permutation(len(source))[: len(block)]]
    return Workload(references, np.resize(data.labels, count), data.queries)


def _time_adds(adders: dict[str, Callable[[np.ndarray, str], object]], vectors: np.ndarray) -> None:
    """The adders take turns, and each gets the same vectors. The rate is over all of an adder's time."""
    times: dict[str, list[float]] = {name: [] for name in adders}
    for turn, (name, add) in itertools.product(range(_ROUNDS), adders.items()):
        times[name] += [
            seconds(partial(add, vectors[at % len(vectors)], f"new {at}"))
            for at in range(turn * _ADDS, (turn + 1) * _ADDS)
        ]
    table = Table("Adder", "Adds a second", "Median µs", "p99 µs")
    for name, taken in times.items():
        table.add(name, len(taken) / sum(taken), *(np.percentile(taken, [50, 99]) * 1e6))


def _adder(index: Index) -> Callable[[np.ndarray, str], object]:
    return lambda vector, name: index.add(vector, 0, names=[name])


def writes(data: Workload, folder: Path) -> None:
    from benchmarks.postgres import Vectors, postgres

    with postgres() as address, _stored(data, folder / "index") as index, (folder / "bare").open("wb", 0) as bare:
        peer = Vectors(address, _metric(data))
        peer.create(rows(data.references), data.labels)
        adders = {
            "nearvote": _adder(index),
            "pgvector, HNSW": lambda vector, name: peer.add(rows(vector[None])[0], 0, name),
            "a write and a flush": lambda vector, _: (bare.write(vector.tobytes()), os.fdatasync(bare.fileno())),
        }
        _time_adds(adders, data.queries)


def growth(data: Workload, folder: Path) -> None:
    indexes = {f"{count:,}": _stored(_grown(data, count), folder / str(count)) for count in (50_000, 1_000_000)}
    _time_adds({name: _adder(index) for name, index in indexes.items()}, data.queries)
    more, table = _grown(data, 100_000), Table("References", "Batch", "Vectors a second", "With all compaction")
    for (name, index), size in itertools.product(indexes.items(), (1000, 10_000)):
        names = [f"{size} {row}" for row in range(len(more.labels))]
        start = time.perf_counter()
        for batch in (slice(at, at + size) for at in range(0, len(names), size)):
            index.add(more.references[batch], more.labels[batch], names=names[batch])
        acknowledged = time.perf_counter() - start
        index.close()
        table.add(name, size, len(names) / acknowledged, len(names) / (time.perf_counter() - start))


def _searching(index: Index, queries: np.ndarray, **options: object) -> Contender:
    return Contender(lambda batch: index.search(batch, K, **options).ids, queries)


def filters(data: Workload, _: Path, **options: object) -> None:
    """A filter by class keeps the first references in the order of their labels. Its queries are of every class."""
    from benchmarks.peers import Peers, faiss

    count, queries = len(data.labels), data.queries[:1000]
    ranks = {"where": np.random.default_rng(0).permutation(count), "classes": data.labels.argsort().argsort()}
    bands = {by: np.digitize(rank, sorted(share * count for share in SHARES)) for by, rank in ranks.items()}
    index = _build(data._replace(labels=bands["classes"]), attributes={"band": bands["where"]}, threads=1, **options)
    flat = Peers(data.references, _metric(data), 1)._index("Flat")
    table = Table("Filter", "Keeps", "Calls", "µs", "Time over unfiltered", "Speed over FAISS")
    for by, (band, share) in itertools.product(ranks, enumerate(sorted(SHARES))):
        allowed, kept = bands[by] <= band, list(range(band + 1))
        bits = np.packbits(allowed, bitorder="little")
        selected = partial(flat.search, k=K, params=faiss.SearchParameters(sel=faiss.IDSelectorBitmap(bits)))
        contenders = {
            "all": _searching(index, queries),
            "kept": _searching(index, queries, **{by: {"band": kept} if by == "where" else kept}),
            "peer": Contender(lambda batch, selected=selected: selected(batch)[1], rows(queries), _PEER_BATCH),
        }
        for single in (False, True):
            whole, ours, peer = race(contenders, single=single).values()
            if not allowed[peer.ids].all() or not allowed[ours.ids].all():
                raise SystemExit(f"An answer broke the filter by {by}.")
            calls = "single" if single else "batch"
            table.add(by, f"{share:.1%}", calls, 1e6 / ours.rate, whole.rate / ours.rate, ours.rate / peer.rate)


def _latencies(index: Index, queries: np.ndarray, goes_on: Callable[[int], bool]) -> list[float]:
    calls = itertools.takewhile(goes_on, itertools.count())
    return [seconds(partial(index.search, queries[at % len(queries)], K)) for at in calls]


def changes(data: Workload, folder: Path) -> None:
    (references, labels, queries), old = data, round(len(data.labels) / (1 + _CHANGED))
    _build(Workload(references[:old], labels[:old], queries)).save(folder)
    with Index.open(folder, writable=True, threads=1) as index:
        for added, removed in zip(range(old, len(labels)), np.random.default_rng(0).permutation(old), strict=False):
            index.add(references[added], labels[added])
            index.remove([removed])
    kept, queries = index.ids, queries[:1000]
    fresh = _build(Workload(references[kept], labels[kept], queries), threads=1)
    table = Table("Recall", "Calls", "Fresh µs", "Changed µs", "Time over fresh")
    for recall, single in itertools.product((1.0, 0.95), (False, True)):
        contenders = {name: _searching(one, queries, recall=recall) for name, one in (("a", fresh), ("b", index))}
        before, after = (1e6 / timed.rate for timed in race(contenders, single=single, rounds=9).values())
        table.add(recall, "single" if single else "batch", before, after, after / before)

    compaction = threading.Thread(target=index.compact)
    at_rest = _latencies(fresh, queries, lambda at: at < 5000)
    compaction.start()
    during = _latencies(index, queries, lambda _: compaction.is_alive())
    table = Table("One query a call", "Calls", "Median µs", "p99 µs", "Longest µs")
    for name, taken in {"fresh": at_rest, "during a compaction": during}.items():
        table.add(name, len(taken), *(np.percentile(taken, [50, 99, 100]) * 1e6))


def main() -> None:
    parts = {part.__name__: part for part in (writes, growth, filters, changes)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--data", default="dinov2", choices=WORKLOADS)
    parser.add_argument("--kind", default="auto", help="for filters")
    parser.add_argument("--recall", type=float, default=1.0, help="for filters")
    arguments = parser.parse_args()
    parts["filters"] = partial(filters, kind=arguments.kind, recall=arguments.recall)
    for part in arguments.parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[part](WORKLOADS[arguments.data](), Path(folder))


if __name__ == "__main__":
    main()
