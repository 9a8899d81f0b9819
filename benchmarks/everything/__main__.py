"""Times every feature beside the library that a user would otherwise call, or a floor. The worst ratio comes first.

    python -m benchmarks.everything [WORD...] [--no-readers] [--files DIR]

A row is run if its route, job or input has every WORD. Commas give alternatives: `python search,vote usual`.
Ratio is the peer's time over ours. A step marked `xN` did one Nth of the work, and its time is scaled up.
Memory is what a Python job adds to the process at its peak.
"""

import argparse
import ctypes
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from benchmarks import loading
from benchmarks.everything import commands, library, remote
from benchmarks.everything.bench import INPUTS, Bench, Race
from benchmarks.harness import Table, in_turn, seconds

ROUTES = {"python": library.JOBS, "cli": commands.JOBS, "grpc": remote.JOBS}
_SLOW_SECONDS, _QUICK_SECONDS = 0.7, 0.1  # a race is timed once above the first, and three times below the second

Wanted = Callable[[str, str, str], bool]


class Row(NamedTuple):
    """One job on one input, in seconds."""

    route: str
    job: str
    input: str
    ours: float
    peer_name: str
    peer: float
    megabytes: float | str = ""  # that our first call added to this process at its peak


def _resident(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1000


def measure(race: Race) -> tuple[float, str, float, float]:
    """Our seconds, the peer's name and seconds, and our megabytes. The first round is a warm-up, unless it is slow."""
    calls = {"": race.ours} | {step.name: step.call for step in race.peer}
    ctypes.CDLL(None).malloc_trim(0)  # or memory that earlier jobs freed would be used unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, times = _resident("VmRSS"), {"": seconds(race.ours)}
    megabytes = _resident("VmHWM") - before
    times |= {step.name: seconds(step.call) for step in race.peer}
    if (total := sum(times.values())) < _SLOW_SECONDS:
        times = in_turn(calls, 3 if total < _QUICK_SECONDS else 1)
    name = " + ".join(step.name + f" x{step.scale:.3g}" * (step.scale != 1) for step in race.peer)
    return times[""], name, sum(times[step.name] * step.scale for step in race.peer), megabytes


def feature_rows(wanted: Wanted) -> Iterator[Row]:
    for name, create in INPUTS.items():
        every = ((route, job) for route, jobs in ROUTES.items() for job in jobs if name in job.inputs)
        if chosen := [(route, job) for route, job in every if wanted(route, job.name, name)]:
            with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
                bench = Bench(create(), Path(folder), stack)
                for route, job in chosen:
                    row = Row(route, job.name, name, *measure(job.prepare(bench)))
                    yield row if route == "python" else row._replace(megabytes="")


def reader_rows(wanted: Wanted, files: Path) -> Iterator[Row]:
    files.mkdir(parents=True, exist_ok=True)
    for case in loading.CASES:
        for size in case.sizes:
            if wanted("python", job := f"read {case.name}", size):
                _, ours, peer = loading.measure(case, loading.prepare(case, size, files))
                yield Row("python", job, size, ours, case.peer_name, peer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", metavar="WORD")
    parser.add_argument("--no-readers", action="store_true", help="they take as long as all the rest")
    parser.add_argument("--files", type=Path, help="keep the readers' inputs here for the next run")
    arguments = parser.parse_args()

    def wanted(*titles: str) -> bool:
        own = set(" ".join(titles).lower().split())
        return all(own.intersection(word.lower().split(",")) for word in arguments.words)

    rows: list[Row] = []
    try:
        with tempfile.TemporaryDirectory() as scratch:
            readers = [] if arguments.no_readers else reader_rows(wanted, arguments.files or Path(scratch))
            for source in (feature_rows(wanted), readers):
                for row in source:
                    rows.append(row)
                    print(*row[:3], f"{row.ours:.3g} s against {row.peer:.3g} s", sep=", ", file=sys.stderr)
    finally:  # an interrupted run keeps what it measured
        table = Table("Route", "Job", "Input", "nearvote, ms", "Peer or floor", "Peer, ms", "Ratio", "Our MB")
        for row in sorted(rows, key=lambda row: row.peer / row.ours):
            table.add(*row[:3], 1000 * row.ours, row.peer_name, 1000 * row.peer, row.peer / row.ours, row.megabytes)


if __name__ == "__main__":
    main()
