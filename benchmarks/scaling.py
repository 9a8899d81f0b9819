"""Shards on Ray beside the same shards in one process: build memory, batch throughput and the cost of one call.

    python -m benchmarks.scaling [--count 2000000] [--only ray | stream]

The references are shifted and mirrored Fashion-MNIST training images, and the queries its test images. Ray is a
private one on this machine, as `--ray local` starts it. Peak memory is read from /proc, so this needs Linux.
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Table, in_turn, seconds
from benchmarks.workloads import published, shifted
from nearvote.cluster import build_on_ray, open_on_ray
from nearvote.index import Index, build_stored

K = 10
BATCH = 2_000
SINGLES = 200  # a round


def apart(call: Callable[..., Any], *arguments: object) -> Any:
    """Call in a new process, whose peak memory is then its own."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(call, *arguments).result()


def write_data(root: Path, count: int) -> None:
    references, labels, _ = shifted("fashion", count)
    np.save(root / "images.npy", references)
    np.save(root / "labels.npy", labels)


def build(root: Path, shards: int, on_ray: bool) -> tuple[float, int]:
    """The seconds that a build takes, Ray's start included, and this process's peak bytes."""
    data = np.load(root / "images.npy", mmap_mode="r"), np.load(root / "labels.npy")
    builder = partial(build_on_ray, root / "index", "local") if on_ray else partial(build_stored, root / "index")
    taken = seconds(lambda: builder(*data, shards=shards, force=True))
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return taken, int(status["VmHWM"].split()[0]) * 1024


def compare(folder: Path) -> None:
    queries = published("fashion").queries
    here = Index.open(folder, threads=2)
    with closing(open_on_ray(folder, "local", threads=1)) as there:
        sides = {"One process, 2 threads": here, "Ray, 2 actors of 1 thread": there}
        ours, theirs = (index.search(queries[-200:], K) for index in sides.values())
        if not (np.array_equal(ours.ids, theirs.ids) and np.array_equal(ours.distances, theirs.distances)):
            raise SystemExit("The answers differ.")
        batch = in_turn({name: partial(index.search, queries[:BATCH], K) for name, index in sides.items()}, 5)
        singles: dict[str, list[float]] = {name: [] for name in sides}
        for part in np.split(queries[BATCH : BATCH + 5 * SINGLES], 5):
            for name, index in sides.items():
                singles[name] += [seconds(partial(index.search, query, K)) for query in part]

    table = Table("Exact L2, k=10, 2 shards", "Batch, queries/s", "One query, p50 ms", "One query, p99 ms")
    for name in sides:
        table.add(name, BATCH / batch[name], *(1e3 * np.percentile(singles[name], [50, 99])).tolist())
    local, ray = sides
    extra = 1e3 * (statistics.median(singles[ray]) - statistics.median(singles[local]))
    print(f"\nRay's share of the batch throughput: {batch[local] / batch[ray]:.0%} (target: 80% or more)")
    print(f"Ray's extra time for one query: {extra:+.2f} ms (target: 2 ms at most)")
    print(f"Index: {here.info().size_bytes / len(here):,.0f} bytes an image")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=2_000_000)
    parser.add_argument("--only", choices=["ray", "stream"])
    arguments = parser.parse_args()
    builds = {"stream": ("In one process, 8 shards", 8, False), "ray": ("On Ray, 2 shards (the driver)", 2, True)}
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        apart(write_data, root, arguments.count)
        size = (root / "images.npy").stat().st_size
        table = Table(f"Build of {size / 1e6:,.0f} MB", "Seconds", "Peak MB", "Peak / data (target: under 0.5)")
        for key, (name, shards, on_ray) in builds.items():
            if arguments.only in (None, key):
                taken, peak = apart(build, root, shards, on_ray)
                table.add(name, taken, peak / 1e6, peak / size)
        if arguments.only != "stream":
            compare(root / "index")


if __name__ == "__main__":
    main()
