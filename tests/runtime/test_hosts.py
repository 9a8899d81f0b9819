"""Indexes inside a program that forks, or that searches from many threads."""

import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from nearvote.index import Index
from nearvote.runtime import cpu_budget

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and counts threads in /proc")

PATIENCE = 60  # seconds; only a failing test waits them out
RANDOM = np.random.default_rng(0)
REFERENCES, QUERIES = (RANDOM.normal(size=(count, 64)).astype(np.float32) for count in (1500, 40))
NEAREST = np.linalg.norm(QUERIES[:, None] - REFERENCES, axis=2).argsort(axis=1)[:, :3]


def built(kind):
    return Index.build(REFERENCES, np.arange(len(REFERENCES)) % 3, kind=kind, threads=2)


def use(index):
    index.search(QUERIES, k=3, recall=0.5)
    assert (index.search(QUERIES, k=3).ids == NEAREST).all()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("kind", ["flat", "ivf", "sieve"])
def test_a_forked_child_builds_and_searches_as_its_parent_did(kind):
    index = built(kind)
    use(index)
    child = multiprocessing.get_context("fork").Process(target=lambda: (use(index), use(built(kind))), daemon=True)
    child.start()
    child.join(PATIENCE)
    child.kill()
    assert child.exitcode == 0


@pytest.mark.parametrize("kind", ["flat", "ivf"])
def test_callers_share_one_budget_of_threads(kind):
    def running():
        return len(list(Path("/proc/self/task").iterdir()))

    index, callers = built(kind), cpu_budget() + 20
    meeting, before = threading.Barrier(callers, timeout=PATIENCE), running()
    with ThreadPoolExecutor(callers) as pool:
        list(pool.map(lambda _: (meeting.wait(), use(index)), range(callers)))
        assert running() <= before + callers + cpu_budget()
