"""One bounded pool for all parallel work, sized to the CPUs that this process may really use."""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from threading import Lock, RLock, local

from nearvote.contract import whole_number

_NICENESS = 5  # a third of an ordinary thread's share of a busy core

_limiting = RLock()
_thread = local()


@cache
def cpu_budget() -> int:
    """The usable CPUs: the least of the machine's count, the affinity mask and the container's quota."""
    from joblib import cpu_count

    return int(cpu_count())


def thread_count(threads: int | None) -> int:
    """Check a user's `threads`. None stands for the whole budget."""
    return cpu_budget() if threads is None else whole_number("threads", threads)


def free_at_fork(lock: Lock) -> Lock:
    """Make a fork wait for this lock, or the child could find it held by a thread that it does not have.

    For locks that last as long as the process, and whose holders wait for no other such lock.
    """
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


@contextmanager
def native_threads(threads: int) -> Iterator[None]:
    """Hold the loaded BLAS and OpenMP libraries to `threads`. Entering costs milliseconds: not for hot paths.

    BLAS has one limit for the whole process. While another thread holds it, that thread's stands: a second holder
    would take it for the host's own, and put it back last.
    """
    from threadpoolctl import threadpool_limits

    with ExitStack() as held:
        if _limiting.acquire(blocking=False):
            held.callback(_limiting.release)
            held.enter_context(threadpool_limits(threads))
        yield


@cache
def _pool(gives_way: bool) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(cpu_budget(), "nearvote", give_way if gives_way else None)


def give_way() -> None:
    """From now on this thread, and those that help it in `run_parts`, yield the cores to the process's others."""
    _thread.gives_way = True
    if sys.platform == "linux":  # elsewhere a priority is the whole process's
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, 0, os.getpriority(os.PRIO_PROCESS, os.getpid()) + _NICENESS)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)  # a forked child inherits none of the threads


def run_parts(work: Callable[[slice], object], count: int, part_size: int, threads: int) -> None:
    """Call `work` on consecutive slices of `range(count)`, from up to `threads` threads.

    The caller's thread takes parts too, so calls may nest and a busy pool delays nobody. The first
    failure, Ctrl-C included, stops the parts that have not begun and is raised.
    """
    waiting = deque(slice(start, min(start + part_size, count)) for start in range(0, count, part_size))

    def drain() -> None:
        try:
            while part := _take(waiting):
                work(part)
        finally:
            waiting.clear()

    helpers = []
    try:
        if (more := min(threads, len(waiting)) - 1) > 0:
            with suppress(RuntimeError):  # the pool takes no work once the interpreter has begun to exit
                for _ in range(more):
                    helpers.append(_pool(hasattr(_thread, "gives_way")).submit(drain))
        drain()
    finally:
        started = [helper for helper in helpers if not helper.cancel()]
        wait(started)
    for helper in started:
        helper.result()


def _take(waiting: deque[slice]) -> slice | None:
    try:
        return waiting.popleft()
    except IndexError:
        return None
