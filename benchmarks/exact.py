"""Exact search beside FAISS: `python -m benchmarks.exact [WORKLOAD...] [--all-peers]`."""

import argparse
from functools import partial

import numpy as np

from benchmarks.harness import Table
from benchmarks.peers import Peers, faiss
from benchmarks.rates import Contender, Timed, distances_to, race
from benchmarks.workloads import WORKLOADS, Workload, rows
from nearvote.index import Index
from nearvote.runtime import cpu_budget

_CHECKED = 100  # queries of each timed pass


def _check(workload: Workload, metric: str, ours: Timed, theirs: Timed) -> None:
    """No neighbour that the peer found may be nearer than ours at the same rank, nor much further."""
    count = min(_CHECKED, len(ours.ids), len(theirs.ids))
    mine, other = (distances_to(workload.references, workload.queries, t.ids[:count], metric) for t in (ours, theirs))
    other.sort(axis=1)
    if (mine > other + 1e-9).any() or not np.allclose(mine, other, rtol=1e-2):
        raise SystemExit(f"The answers differ under {metric}.")


def _on_one_thread(search, queries, k):
    faiss.omp_set_num_threads(1)
    try:
        return search(queries, k)
    finally:
        faiss.omp_set_num_threads(cpu_budget())


def compare(table: Table, name: str, workload: Workload, metric: str, ks: list[int], all_peers: bool) -> None:
    """Add one workload's rows."""
    index = Index.build(workload.references, workload.labels, metric=metric)
    peers, queries = Peers(workload.references, metric, cpu_budget()), rows(workload.queries)
    flat, least = peers.flat(), 16 if metric == "l1" else 1000
    panorama = peers.panorama() if all_peers and metric == "l2" else {}

    def add_row(k: int, single: bool, others: dict) -> None:
        contenders = {peer: Contender(partial(search, k=k), queries, least) for peer, search in others.items()}
        contenders["nearvote"] = Contender(lambda batch: index.search(batch, k).ids, workload.queries)
        timed = race(contenders, single=single)
        ours = timed.pop("nearvote")
        best = max(timed, key=lambda peer: timed[peer].rate)
        _check(workload, metric, ours, timed[best])
        calls, ratio = "single" if single else "batch", ours.rate / timed[best].rate
        table.add(name, metric, k, calls, index.info().kind, ours.rate, best, timed[best].rate, ratio)

    for k in ks:
        add_row(k, False, {"Flat": flat})
    add_row(10, True, {"Flat": flat, "Flat, one thread": partial(_on_one_thread, flat), **panorama})
    if all_peers:
        add_row(10, False, {"scikit-learn": peers.scikit_learn()})
        if panorama:
            add_row(10, False, panorama)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads", nargs="*", default=["mnist", "fashion", "cifar", "dinov2"], help=", ".join(WORKLOADS)
    )
    parser.add_argument("--k", type=int, nargs="+", default=[10], help="for batches")
    parser.add_argument("--all-peers", action="store_true", help="also Panorama and scikit-learn")
    arguments = parser.parse_args()
    table = Table("Data", "Metric", "k", "Calls", "Kind", "nearvote, q/s", "Fastest peer", "Peer, q/s", "Ratio")
    for name in arguments.workloads:
        workload = WORKLOADS[name]()
        for metric in ["cosine"] if name == "dinov2" else ["l2", "l1"]:
            compare(table, name, workload, metric, arguments.k, arguments.all_peers)


if __name__ == "__main__":
    main()
