import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from threadpoolctl import threadpool_info, threadpool_limits

from nearvote.contract import InvalidInputError
from nearvote.runtime import cpu_budget, free_at_fork, give_way, native_threads, run_parts, thread_count

PATIENCE = 30  # seconds; only a failing test waits them out


@given(count=st.integers(0, 200), size=st.integers(1, 50), threads=st.integers(1, 9))
def test_parts_cover_the_range_once_on_no_more_threads_than_allowed(count, size, threads):
    calls = []
    run_parts(lambda part: calls.append((part, threading.get_ident())), count, size, threads)
    assert sorted(row for part, _ in calls for row in range(part.start, part.stop)) == list(range(count))
    assert all(0 < part.stop - part.start <= size for part, _ in calls)
    assert len({thread for _, thread in calls} | {threading.get_ident()}) <= threads


def meet_on_two_threads():
    meeting = threading.Barrier(2, timeout=PATIENCE)
    run_parts(lambda _: meeting.wait(), 2, 1, 2)


def test_parts_run_side_by_side():
    meet_on_two_threads()


def test_calls_nest_deeper_than_the_pool_is_wide():
    leaves = []

    def descend(depth):
        return run_parts(lambda _: descend(depth - 1), 3, 1, 64) if depth else leaves.append(1)

    descend(5)
    assert len(leaves) == 3**5


@pytest.mark.parametrize("failure", [ValueError, KeyboardInterrupt])
def test_a_failure_stops_the_parts_that_have_not_begun(failure):
    begun = []

    def work(part):
        begun.append(part.start)
        if part.start == 3:
            raise failure

    with pytest.raises(failure):
        run_parts(work, 100, 1, 1)
    assert begun == [0, 1, 2, 3]


@pytest.mark.parametrize("caller_fails", [True, False])
def test_either_threads_failure_is_raised_once_the_other_has_finished(caller_fails):
    caller, meeting, finished = threading.get_ident(), threading.Barrier(2, timeout=PATIENCE), []

    def work(_):
        meeting.wait()
        if (threading.get_ident() == caller) == caller_fails:
            raise ValueError("this one")
        threading.Event().wait(0.05)
        finished.append(1)

    with pytest.raises(ValueError, match="this one"):
        run_parts(work, 2, 1, 2)
    assert finished == [1]


@pytest.mark.skipif(sys.platform != "linux", reason="forking beside threads is unsafe elsewhere")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_threads_of_its_own():
    meet_on_two_threads()
    child = multiprocessing.get_context("fork").Process(target=meet_on_two_threads, daemon=True)
    child.start()
    child.join(2 * PATIENCE)
    assert child.exitcode == 0


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs an affinity mask")
def test_the_budget_follows_the_cpus_that_the_process_may_use():
    pin = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    code = f"{pin}; from nearvote.runtime import cpu_budget; print(cpu_budget())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "1\n"


def test_thread_counts():
    assert [thread_count(None), thread_count(3), thread_count(np.int64(2))] == [cpu_budget(), 3, 2]


@pytest.mark.parametrize("threads", [0, -1, 1.5, "2"])
def test_other_thread_counts_are_refused(threads):
    with pytest.raises(InvalidInputError, match="whole number from 1"):
        thread_count(threads)


def test_native_libraries_are_held_and_then_released():
    def counts():
        return {library["filepath"]: library["num_threads"] for library in threadpool_info()}

    before = counts()
    if not before:
        pytest.skip("numpy's BLAS has no thread pool to limit")
    with native_threads(1):
        assert set(counts().values()) == {1}
    assert counts() == before


def test_overlapping_limits_give_the_host_its_own_back():
    def counts():
        return {found["num_threads"] for found in threadpool_info() if found.get("threading_layer") == "pthreads"}

    if not counts():
        pytest.skip("no BLAS has one limit for the whole process")
    with ExitStack() as host:
        with ThreadPoolExecutor(1) as earlier:  # threadpoolctl lets one living thread at a time set limits
            host.callback(earlier.submit(threadpool_limits, 3).result().restore_original_limits)
        first, second = native_threads(1), native_threads(2)
        first.__enter__()
        with ThreadPoolExecutor(1) as other:
            other.submit(second.__enter__).result()
            assert counts() == {1}
            first.__exit__(None, None, None)
            other.submit(second.__exit__, None, None, None).result()
        assert counts() == {3}


@pytest.mark.skipif(sys.platform != "linux", reason="forking beside threads is unsafe elsewhere")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_finds_a_lock_free():
    lock = free_at_fork(threading.Lock())
    lock.acquire()
    threading.Timer(0.1, lock.release).start()
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(lock.locked()), daemon=True)
    child.start()
    child.join(PATIENCE)
    assert child.exitcode == 0


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere threads have no priority of their own")
def test_a_thread_that_gives_way_takes_its_helpers_along_and_no_other():
    def priorities():
        both, found = threading.Barrier(2), set()
        run_parts(lambda _: (both.wait(30), found.add(os.getpriority(os.PRIO_PROCESS, 0))), 2, 1, 2)
        return found

    own = os.getpriority(os.PRIO_PROCESS, 0)
    with ThreadPoolExecutor(1, initializer=give_way) as patient:
        assert patient.submit(priorities).result() == {min(own + 5, 19)}
    assert priorities() == {own}
