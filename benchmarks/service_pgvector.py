"""Searches and durable writes over the wire, beside pgvector with HNSW: `python -m benchmarks.service_pgvector`.

On 20,000 DINOv2 embeddings. Both search at a recall of 0.99, for which pgvector gets the least `ef_search` that reaches
it on these very queries. Each of pgvector's callers has a connection of its own.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from itertools import count, cycle
from queue import LifoQueue

import numpy as np

from benchmarks.harness import Table, seconds
from benchmarks.postgres import Vectors, postgres
from benchmarks.rates import distances_to, recall_of
from benchmarks.service import CALLERS, plain_call, race, served
from benchmarks.workloads import first
from nearvote.client import Client
from nearvote.index import Index

K, RECALL = 10, 0.99
LONE_ADDS, ADDS = 1000, 19_000  # which double the index


class Pool:
    """Lends each calling thread one of some connections."""

    def __init__(self, connections: list) -> None:
        self._free = LifoQueue()  # so that a lone caller keeps one
        for connection in connections:
            self._free.put(connection)

    def call(self, method: str, *arguments: object, **options: object) -> object:
        connection = self._free.get()
        try:
            return getattr(connection, method)(*arguments, **options)
        finally:
            self._free.put(connection)


def teach(add: Callable[[int], object]) -> tuple[float, float, float]:
    """The p50 and p99 in ms of adds from one caller, and the rate of those from many."""
    times = [seconds(partial(add, row)) * 1e3 for row in range(LONE_ADDS)]

    def caller(first_row: int) -> None:
        for row in range(first_row, LONE_ADDS + ADDS, CALLERS):
            add(row)

    with ThreadPoolExecutor(CALLERS) as threads:
        taken = seconds(lambda: list(threads.map(caller, range(LONE_ADDS, LONE_ADDS + CALLERS))))
    return float(np.median(times)), float(np.quantile(times, 0.99)), ADDS / taken


def main() -> None:
    references, labels, queries = first("dinov2", 20_000)
    references, queries = references.astype(np.float32), queries.astype(np.float32)
    index = Index.build(references, labels, metric="cosine", recall=RECALL)
    exact = index.search(queries, K, recall=1).distances

    def recall(search) -> float:
        ids = np.array([search(query) for query in queries])
        return recall_of(distances_to(references, queries, ids, "cosine"), exact + 1e-7)

    with ExitStack() as stack:
        address = stack.enter_context(postgres())
        tables = [stack.enter_context(closing(Vectors(address))) for _ in range(CALLERS)]
        tables[0].create(references, labels)
        for effort in (10, 15, 20, 25, 30, 40, 50, 60, 80, 120, 200):
            for table in tables:
                table.set_effort(effort)
            if (theirs := recall(lambda query: [row[0] for row in tables[0].search(query, K)])) >= RECALL:
                break
        server = stack.enter_context(served(index, "--writable"))
        client, empty = stack.enter_context(Client(server.address)), plain_call(stack, "threads")
        ours = recall(lambda query: client.search(query, K).ids[0])
        print(f"Recall: nearvote {ours:.4f}, and pgvector {theirs:.4f} at ef_search={effort}.")

        pool = Pool(tables)
        searches = {
            "nearvote": lambda row: client.search(queries[row], K),
            "pgvector": lambda row: pool.call("search", queries[row], K),
            "empty": lambda row: empty(queries[row].tobytes(), timeout=30),
        }
        read = race(searches, cycle(range(len(queries))))

        noise = np.random.default_rng(0).normal(0, references.std() / 2, references.shape)
        new, names = (references + noise).astype(np.float32), map("new {}".format, count())
        writes = {
            "nearvote": lambda row: client.add(new[row], labels[row], names=[next(names)]),
            "pgvector": lambda row: pool.call("add", new[row], labels[row], next(names)),
        }
        # One after the other, and long enough to hold the work that each does in the background. Ours comes last,
        # since a compaction may outlast it.
        written = {name: teach(writes[name]) for name in reversed(writes)}

    table = Table("Call", "Server", "p50, ms", "p99, ms", f"A second, {CALLERS} callers")
    for name in searches:
        table.add("Search", name, *(figures[name] for figures in read))
    for name in writes:
        table.add("Durable add", name, *written[name])
    table = Table("Ratio", "Measured", "Target")
    table.add("Search's p50 over the empty call's", read[0]["nearvote"] / read[0]["empty"], "1.5 at most")
    table.add("Search's p50 over pgvector's", read[0]["nearvote"] / read[0]["pgvector"], "below 1")
    table.add("Adds a second over pgvector's", written["nearvote"][2] / written["pgvector"][2], "2")


if __name__ == "__main__":
    main()
