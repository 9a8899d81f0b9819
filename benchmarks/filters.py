"""Search under a filter, and after changes: `python -m benchmarks.filters [WORKLOAD...]`. All on one thread.

A filter's time is set against the unfiltered search, and against FAISS flat with an `IDSelectorBitmap`. A filter by
class keeps the first references in the order of their labels, and its queries are of every class.

The changed index has lost a tenth of its references and gained as many. It is a chain of the first searcher under
tombstones, a small one that is built like it, and a tail that is scanned. It is set against a fresh one.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from benchmarks.harness import Table
from benchmarks.peers import Peers, faiss
from benchmarks.rates import Contender, race, recall_of
from benchmarks.workloads import WORKLOADS, rows
from nearvote.search import Found, Mask, Queries, References, Scan, Searcher, Space, build_searcher

K = 10
SHARES = (0.5, 0.05, 0.001)
_CHANGED = 0.1
_TAIL_BYTES = 1 << 15
_PEER_BATCH = 32  # with a selector, FAISS takes a batch's queries one by one


def filters(labels: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Each filter's name, and the references that it keeps."""
    orders = {
        "random": np.random.default_rng(0).permutation(len(labels)),
        "by class": np.argsort(labels, kind="stable"),
    }
    for name, order in orders.items():
        for share in SHARES:
            yield f"{share * 100:g}% {name}", np.argsort(order) < share * len(labels)


def _ids(search: Callable[..., Found], queries: np.ndarray, **options: object) -> Contender:
    return Contender(lambda batch: search(batch, K, **options).ids, queries)


def compare_filters(
    table: Table, name: str, searcher: Searcher, labels: np.ndarray, queries: np.ndarray, recall: float
) -> None:
    """Add a row for each filter, in a batch and one a call."""
    flat = Peers(searcher.references.values, searcher.space.metric, 1)._index("Flat")
    for kept, allowed in filters(labels):
        mask, bits = Mask(allowed), np.packbits(allowed, bitorder="little")
        selected = partial(flat.search, k=K, params=faiss.SearchParameters(sel=faiss.IDSelectorBitmap(bits)))
        contenders = {
            "all": _ids(searcher.search, queries, recall=recall),
            "kept": _ids(searcher.search, queries, recall=recall, allowed=mask),
            "peer": Contender(lambda batch, selected=selected: selected(batch)[1], rows(queries), _PEER_BATCH),
        }
        found, exact = (searcher.search(queries, K, recall=asked, allowed=mask) for asked in (recall, 1))
        for single in (False, True):
            timed = race(contenders, single=single)
            whole, ours, peer = (timed[contender].rate for contender in contenders)
            if not allowed[timed["peer"].ids].all() or not allowed[timed["kept"].ids].all():
                raise SystemExit(f"An answer broke the filter {kept}.")
            calls, delivered = "single" if single else "batch", recall_of(found.distances, exact.distances)
            table.add(name, kept, calls, delivered, 1e6 / ours, whole / ours, ours / peer)


def compare_changed(table: Table, name: str, whole: Searcher, queries: np.ndarray, recall: float) -> None:
    """Add the rows of the changed index, with its tail full."""
    space, (values, ids) = whole.space, whole.references
    old = round(len(ids) / (1 + _CHANGED))
    tail = len(ids) - _TAIL_BYTES // values[0].nbytes
    main = build_searcher(References(values[:old], ids[:old]), space, whole.kind)
    live = Mask(np.random.default_rng(0).random(old) >= _CHANGED)
    added, like = References(values[old:tail], ids[old:tail]), main if main.kind == "sieve" else None
    chain = [
        (main, live),
        (build_searcher(added, space, "sieve", like=like, calibrate=False), None),
        (Scan(space, References(values[tail:], ids[tail:])), None),
    ]
    fresh = build_searcher(References.merged([(part.references, mask) for part, mask in chain]), space, whole.kind)

    def search(batch: np.ndarray, k: int, recall: float) -> Found:
        shared, best = Queries(batch, space), None
        for searcher, allowed in chain:
            best = searcher.search(shared, k, recall=recall, allowed=allowed, best=best)
        return best

    delivered = recall_of(search(queries, K, recall).distances, fresh.search(queries, K).distances)
    contenders = {"fresh": _ids(fresh.search, queries, recall=recall), "changed": _ids(search, queries, recall=recall)}
    for single in (False, True):
        before, after = (timed.rate for timed in race(contenders, single=single).values())
        table.add(name, "changed", "single" if single else "batch", delivered, 1e6 / after, before / after, "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["fashion", "dinov2"], help=", ".join(WORKLOADS))
    parser.add_argument("--kind", default="sieve")
    parser.add_argument("--recall", type=float, default=1.0)
    arguments = parser.parse_args()
    table = Table("Data", "References", "Calls", "Recall", "µs", "Time over unfiltered or fresh", "Speed over FAISS")
    for name in arguments.workloads:
        references, labels, queries = WORKLOADS[name]()
        references, queries = (part.reshape(len(part), -1) for part in (references, queries[:1000]))
        space = Space.fit(references, "cosine" if name == "dinov2" else "l2", "none")
        queries = queries if queries.dtype == np.uint8 else rows(queries)
        searcher = build_searcher(references, space, arguments.kind)
        compare_filters(table, name, searcher, labels, queries, arguments.recall)
        compare_changed(table, name, searcher, queries, arguments.recall)


if __name__ == "__main__":
    main()
