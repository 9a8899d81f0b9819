"""What search costs besides a query's time: `python -m benchmarks.costs [recall] [threads] [size] [start] [growth]`."""

import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import Table, in_turn, seconds
from benchmarks.rates import recall_of
from benchmarks.workloads import WORKLOADS, published
from nearvote.index import Index
from nearvote.runtime import native_threads

IMAGES = [(name, metric) for name in ("mnist", "fashion", "cifar") for metric in ("l2", "l1")]

_PREAMBLE = """
import json, re, sys, time
import numpy as np
from nearvote.index import Index
def memory(field):
    return 1024 * int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
def answer(folder):
    index = Index.open(folder)
    index.classify(np.zeros(index.info().shape, np.uint8))
    return index
"""


def _in_new_process(code: str, *arguments: object, **environment: str) -> list[float]:
    """The JSON list that `code` prints, if it prints one."""
    command = [sys.executable, "-c", _PREAMBLE + code, *map(str, arguments)]
    done = subprocess.run(command, check=True, stdout=subprocess.PIPE, env=os.environ | environment)
    return json.loads(done.stdout or "[]")


def _index(name: str, metric: str, **options: object) -> Index:
    return Index.build(*published(name)[:2], metric=metric, **options)


def recall() -> None:
    """The recall measured on 2,000 test images (or all there are), less the recall asked for."""
    cases = [(k, asked) for k in (1, 10, 100) for asked in (0.9, 0.95, 0.99)]
    table = Table("Data", "Metric", "Kind", *(f"k={k}, {asked}" for k, asked in cases))
    sieves = [(name, metric, "sieve") for name, metric in [*IMAGES, ("dinov2", "cosine")]]
    for name, metric, kind in [*sieves, ("fashion", "l2", "ivf"), ("dinov2", "cosine", "ivf")]:
        index, queries = _index(name, metric, kind=kind), published(name).queries[:2000]
        exact = index.search(queries, 100, recall=1).distances
        found = (
            recall_of(index.search(queries, k, recall=asked).distances, exact[:, :k]) - asked for k, asked in cases
        )
        table.add(name, metric, kind, *(f"{gap:+.3f}" for gap in found))


def threads() -> None:
    """The gain from a second thread, beside a matrix product's."""
    matrix = np.random.default_rng(0).random((2000, 2000), np.float32)

    def product(count: int) -> None:
        with native_threads(count):
            matrix @ matrix

    table = Table("Data", "Metric", "Search", "Matrix product", "Ratio")
    for name, metric in IMAGES:
        index, queries = _index(name, metric), published(name).queries[:4000]

        def search(count: int, index: Index = index, queries: np.ndarray = queries) -> None:
            index.threads = count
            index.search(queries, 10)

        # Apart, since the product's threads spin for a while after it ends.
        gains = [in_turn({"one": partial(call, 1), "two": partial(call, 2)}, 5) for call in (search, product)]
        ours, theirs = (gain["one"] / gain["two"] for gain in gains)
        table.add(name, metric, ours, theirs, ours / theirs)


def size() -> None:
    """Bytes on disk, and the memory that opening adds once the libraries are loaded, against FAISS flat's floats."""
    code = "kept = answer(sys.argv[2]); before = memory('VmRSS'); index = answer(sys.argv[1])\n"
    code += "print([memory('VmRSS') - before])"
    table = Table("Data", "Metric", "Disk", "Memory")
    with tempfile.TemporaryDirectory() as scratch:
        folder, tiny = Path(scratch, "index"), Path(scratch, "tiny")
        Index.build(*(part[:100] for part in published("mnist")[:2]), kind="sieve").save(tiny)
        for name, metric in IMAGES:
            _index(name, metric).save(folder, force=True)
            flat = 4 * published(name).references.size
            disk = sum(file.stat().st_size for file in folder.iterdir())
            table.add(name, metric, disk / flat, _in_new_process(code, folder, tiny)[0] / flat)


def start() -> None:
    """A new process's time to its first answer, with the kernel cache full and empty."""
    table = Table("A new process", "Seconds")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "index")
        _index("cifar", "l2").save(folder)
        opening = partial(_in_new_process, "answer(sys.argv[1])", folder)
        table.add("opens CIFAR-10's index and answers", in_turn({"warm": opening})["warm"])
        table.add("the same, compiling", seconds(partial(opening, NUMBA_CACHE_DIR=f"{scratch}/open")))
        code = "Index.build(np.eye(99, dtype=np.uint8), range(99), kind='sieve').warm()"
        building = partial(_in_new_process, code, NUMBA_CACHE_DIR=f"{scratch}/build")
        table.add("builds a tiny sieve and answers, compiling", seconds(building))


def growth() -> None:
    """Build time, and the whole building process's peak memory (its input included) against the input."""
    code = """
images = np.load(sys.argv[1])
Index.build(images[:99], range(99), kind="sieve")
began = time.perf_counter()
Index.build(images, np.arange(len(images)) % 10, metric=sys.argv[2])
print([time.perf_counter() - began, memory("VmHWM") / images.nbytes])
"""
    table = Table("References", "Metric", "Seconds", "Microseconds a reference", "Peak memory")
    with tempfile.NamedTemporaryFile(suffix=".npy") as file:
        for name in ("fashion", "fashion-250k", "fashion-1m"):
            references = WORKLOADS[name]().references
            np.save(file.name, references)
            for metric in ("l2", "l1"):
                taken, peak = _in_new_process(code, file.name, metric)
                table.add(f"{len(references):,}", metric, taken, 1e6 * taken / len(references), peak)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (recall, threads, size, start, growth)}
    for chosen in sys.argv[1:] or parts:
        parts[chosen]()
