"""The jobs through the command line. A peer is a process that imports its library, and then the library's steps."""

import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from itertools import count

import numpy as np

from benchmarks.everything import library
from benchmarks.everything.bench import SIZES, Bench, Job, Race
from benchmarks.everything.rivals import CHANGED, Step, plots, start

_FAISS = start("faiss")


def nearvote(*arguments: object) -> Callable[[], object]:
    command = [sys.executable, "-m", "nearvote.cli", *map(str, arguments)]

    def run() -> None:
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise SystemExit(done.stderr)

    return run


def _reading(bench: Bench) -> Step:
    return Step("np.load", partial(lambda path: dict(np.load(path)), bench.data))


def build(bench: Bench) -> Race:
    ours = nearvote("build", bench.data, "--out", bench.folder / "built", "--force")
    return Race(ours, [_FAISS, _reading(bench), bench.rivals.build("auto"), bench.rivals.save("ivf")])


def classify(bench: Bench) -> Race:
    np.save(queries := bench.folder / "queries.npy", bench.test.images)
    rivals = bench.rivals
    return Race(nearvote("classify", bench.stored(), queries), [_FAISS, rivals.open(), rivals.search(), rivals.vote()])


def _changing(bench: Bench, command: str, arguments: Callable[[int], list[object]], *steps: Step) -> Race:
    """`arguments` takes the number of the round, since a change can't be made twice."""
    folder, rounds = shutil.copytree(bench.stored(), bench.folder / command), count()
    return Race(lambda: nearvote(command, folder, *arguments(next(rounds)))(), [_FAISS, *steps])


def add(bench: Bench) -> Race:
    rivals = bench.rivals
    np.savez(new := bench.folder / "new.npz", images=bench.test.images[:CHANGED], labels=bench.test.labels[:CHANGED])
    return _changing(bench, "add", lambda _: [new], rivals.open(), rivals.add(), rivals.save())


def remove(bench: Bench) -> Race:
    steps = bench.rivals.open(), bench.rivals.remove(), bench.rivals.save()
    return _changing(bench, "remove", lambda at: [*range(at * CHANGED, (at + 1) * CHANGED)], *steps)


def set_default(bench: Bench) -> Race:
    return _changing(bench, "set", lambda at: ["--k", 6 + at])


def info(bench: Bench) -> Race:
    return Race(nearvote("info", bench.stored()), [_FAISS, bench.rivals.open()])


def tune(bench: Bench) -> Race:
    ours = nearvote("tune", bench.data, "--k", ",".join(map(str, library.TUNED_KS)))
    return Race(ours, [start("sklearn.model_selection"), _reading(bench), *library.tuning_floor(bench)])


def audit(bench: Bench) -> Race:
    return Race(nearvote("audit", bench.stored()), [_FAISS, bench.rivals.open(), *library.audit_floor(bench)])


def evaluate(bench: Bench) -> Race:
    ours = nearvote(
        "evaluate", bench.stored(), "--data", bench.data, "--recall", 1, "--report", bench.folder / "a.html"
    )
    steps = [_reading(bench), bench.rivals.open(), *library.evaluation_floor(bench), plots(2)]
    return Race(ours, [start("faiss", "matplotlib.figure"), *steps])


JOBS = [
    Job("--help", lambda _: Race(nearvote("--help"), [start("typer")]), ["small"]),
    *(Job(job.__name__, job, SIZES) for job in (build, classify, add, remove, info, tune, audit)),
    Job("set", set_default, SIZES),
    Job("evaluate report", evaluate, SIZES),
]
