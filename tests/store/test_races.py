"""Threads, handles and compactions that get in each other's way."""

import errno
import gc
import itertools
import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from nearvote.contract import ConflictError, StorageError
from nearvote.index import Index, rebuild, upkeep
from nearvote.store import compaction, durable, layout, log, memory
from nearvote.store import folder as locking
from tests.store import scenarios
from tests.store.scenarios import IMAGES, LABELS, contents, litter, opened, stored

foreground = pytest.mark.usefixtures("in_the_foreground")


@pytest.fixture
def eager(monkeypatch):
    """Merges and checkpoints come after a few changes."""
    monkeypatch.setattr(compaction, "_TAIL_BYTES", 60)
    monkeypatch.setattr(durable, "_LOG_CHANGES", 6)
    monkeypatch.setattr(memory, "_PAUSE_SECONDS", 0.001)


def once_after(monkeypatch, owner, name, work):
    """The next call of a function is followed by `work`, in another thread."""
    function = getattr(owner, name)

    def followed(*arguments, **options):
        monkeypatch.setattr(owner, name, function)
        result = function(*arguments, **options)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(work).result()
        return result

    monkeypatch.setattr(owner, name, followed)


def test_every_acknowledged_change_is_seen_at_once_through_every_handle(folder, eager):
    handles = [opened(folder), opened(folder), opened(folder, writable=False)]

    def write(number):
        for row in range(40 + number, 80, 4):
            if number == 3:
                with Index.edit(folder, threads=1) as index:
                    (new,) = index.add(IMAGES[row], "fox", names=row)
            else:
                (new,) = handles[number % 2].add(IMAGES[row], "fox", names=row)
            handles[row % 2].relabel([new], f"c{row}")
            for handle in handles:
                found = handle.search(IMAGES[row], 1)
                assert (found.ids.item(), found.names.item(), found.labels.item()) == (new, str(row), f"c{row}")
            if row % 13 == 0:
                handles[1].compact()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(4)))
    for handle in handles:
        handle.close()
        assert contents(handle) == stored(folder)
        assert len(handle) == 79
    assert not litter(folder)


@foreground
def test_a_call_waits_for_the_record_that_another_thread_has_read_and_not_yet_applied(folder, monkeypatch):
    follower, behind = opened(folder, writable=False), []
    opened(folder).remove([5])
    once_after(monkeypatch, log.Log, "read", lambda: behind.append(follower.is_behind()))
    assert len(follower) == 38
    assert behind == [True]
    assert not follower.is_behind()


@foreground
@pytest.mark.parametrize("call", ["add", "follow", "commit a checkpoint"])
def test_ctrl_c_at_any_point_leaves_a_handle_that_agrees_with_its_folder(folder, call, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda file: None)
    monkeypatch.setattr(log, "flush", lambda file: None)
    index, other, rng = opened(folder), opened(folder), np.random.default_rng(0)
    watched = {module.__file__ for module in (durable, log, memory)}
    within = {"commit a checkpoint": ("_write_checkpoint", "_adopt")}.get(call)

    def interrupt(frame, event, function):
        # Python raises it as a function begins, or once a call has returned.
        caller = frame.f_back if event == "call" else frame if event == "c_return" else None
        if (
            caller is None
            or caller.f_code.co_filename not in watched
            or (within and caller.f_code.co_name not in within)
        ):
            return
        # No code can close the gap at the edge of a `with`, and Python ignores what a finalizer raises.
        is_edge = {"__enter__", "__exit__", "__call__"} & {frame.f_code.co_name, getattr(function, "__name__", "")}
        if not is_edge and next(calls) == point:
            raise KeyboardInterrupt

    for point in itertools.count():
        calls, images = itertools.count(), rng.integers(256, size=(3, 14, 14), dtype=np.uint8)
        other.add(images[0], "fox", names=f"other {point}")
        is_interrupted = True
        with suppress(KeyboardInterrupt):
            sys.setprofile(interrupt)
            try:
                index.add(images[1], "fox", names=point) if call == "add" else index.compact() if within else len(index)
            finally:
                sys.setprofile(None)
            is_interrupted = False
        ids = index.add(images[1:], "fox", names=[point, f"next {point}"])
        assert (other.images_of(ids) == images[1:]).all()
        assert index.names_of(index.ids).tolist() == other.names_of(other.ids).tolist()
        if not is_interrupted:
            break
    assert point > 10
    assert len(index) == 39 + 3 * (point + 1)
    assert contents(index) == stored(folder)


@foreground
@pytest.mark.parametrize("rival", ["save", "force", "rebuild", "clear"])
def test_a_compaction_gives_way_to_whatever_was_stored_meanwhile(tmp_path, rival, monkeypatch):
    folder = scenarios.prepare("rebuild", tmp_path / "index")
    index, states = opened(folder), []

    def store():
        if rival == "save":
            scenarios.run("save", folder)
        elif rival == "force":
            scenarios.run("replace", folder)
        elif rival == "rebuild":
            rebuild(folder, size=(7, 7), threads=1)
        else:
            locking.clear(folder)
        states.append(stored(folder))

    once_after(monkeypatch, durable, "write_snapshot", store)
    if rival == "force":
        with pytest.raises(ConflictError, match="now holds another index"):
            index.compact()
        with pytest.raises(ConflictError):
            index.remove([5])
        index.close()
    else:
        index.compact()
        assert contents(index) == states[0]
    assert [stored(folder)] == states
    assert not litter(folder)


@foreground
def test_clearing_spares_the_files_of_a_first_compaction_that_begins_meanwhile(folder, monkeypatch):
    (folder / locking.COMPACTION_LOCK).unlink()
    was_free = []

    def begin():
        with locking.locked(folder, locking.COMPACTION_LOCK, wait=False) as is_free:
            was_free.append(is_free)

    once_after(monkeypatch, locking, "_litter", begin)
    locking.clear(folder)
    assert was_free == [False]


@foreground
def test_force_cuts_off_no_follower_where_nothing_is_overwritten(folder):
    follower, index = opened(folder, writable=False), opened(folder, writable=False)
    index.remove([5])
    index.save(folder, force=True)
    assert contents(follower) == contents(index)
    assert not follower.is_replaced()


@foreground
def test_a_restored_copy_is_read_without_the_names_of_what_came_after_it(folder, tmp_path):
    index = opened(folder)
    index.add(IMAGES[40], "fox", names="first")
    copy = shutil.copytree(folder, tmp_path / "copy")
    opened(copy).add(IMAGES[41], "fox", names="kept")
    assert index.names_of(index.add(IMAGES[42], "fox", names="lost")).tolist() == ["lost"]
    shutil.rmtree(folder)
    copy.rename(folder)
    assert not index.is_replaced()
    assert index.names_of([41]).tolist() == ["kept"]
    assert contents(index) == stored(folder)


def test_a_checkpoint_that_fails_waits_and_is_tried_again_while_the_tail_is_still_merged(
    folder, eager, monkeypatch, caplog
):
    index, write, clock = opened(folder), layout.write_array, [0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])

    def add(rows):
        for row in rows:
            index.add(IMAGES[row], "fox")
            memory.Store.close(index._store)  # only waits

    def fail(*arguments):
        write(*arguments)
        raise StorageError(os.strerror(errno.ENOSPC))

    monkeypatch.setattr(layout, "write_array", fail)
    add(range(40, 70))
    assert caplog.text.count("A compaction failed") == 1
    assert not litter(folder)
    assert compaction.tail_fullness(index._store.snapshot) < 1
    caplog.clear()

    monkeypatch.setattr(layout, "write_array", write)
    clock[0] += 10
    add([70])
    assert index._store._log.changes == 0
    assert len(opened(folder)) == 70


@foreground
def test_a_follower_that_cannot_read_on_says_so_and_does_not_try_at_every_call(folder, monkeypatch, caplog):
    follower, clock = opened(folder, writable=False), [0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    scenarios.run("save", folder)
    (path,) = folder.glob("*-positions-*")
    hidden = path.rename(folder / "hidden")
    assert [len(follower) for _ in range(3)] == [39] * 3
    assert caplog.text.count(f"{path} is missing") == 1
    hidden.rename(path)
    clock[0] += 10
    assert len(follower) == 64


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="counts descriptors in /proc")
def test_the_log_the_descriptors_and_the_receipts_stay_bounded(tmp_path, eager, monkeypatch):
    monkeypatch.setattr(memory, "_RECEIPTS", 10)
    images = np.random.default_rng(0).integers(256, size=(440, 14, 14), dtype=np.uint8)  # enough to be mapped
    in_memory = Index.build(images[:400], np.resize(LABELS, 400), kind="flat", threads=1)
    in_memory.save(tmp_path)
    index, follower = (Index.open(tmp_path, writable=one, mmap=True, threads=1) for one in (True, False))
    descriptors = []
    for row in range(400, 440):
        for handle in (index, in_memory):
            handle.add(images[row], "fox", request_id=str(row))
            memory.Store.close(handle._store)
        assert len(follower) == row + 1
        follower.close()
        assert index._store._log.changes < 6
        if row % 10 == 9:
            gc.collect()
            descriptors.append(len(list(Path("/proc/self/fd").iterdir())))
    assert descriptors[-1] <= descriptors[0] + 1
    assert all(len(handle._store.snapshot.receipts) < 20 for handle in (index, follower, in_memory))
    assert len(list(tmp_path.glob("*.log"))) == 1


def test_a_change_is_acknowledged_although_no_thread_can_start(folder, eager, monkeypatch, caplog):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    with opened(folder) as index:
        assert index.add(IMAGES[40:60], "fox").tolist() == list(range(40, 60))
    assert "can't start new thread" in caplog.text
    caplog.clear()


EXITING = """
import atexit, sys, threading, numpy as np
from nearvote.index import Index
from nearvote.store import durable

def write_once_exiting(*arguments, **options):
    durable.write_snapshot = write
    threading.main_thread().join()
    return write(*arguments, **options)

write, durable.write_snapshot = durable.write_snapshot, write_once_exiting
index = Index.open(sys.argv[1], writable=True, threads=2)
index.add(np.random.default_rng(1).integers(256, size=(200, 14, 14), dtype=np.uint8), "fox")
atexit.register(lambda: (index.remove([5]), index.compact()))
"""


def test_the_interpreter_may_exit_during_a_compaction(folder):
    result = subprocess.run([sys.executable, "-c", EXITING, folder], capture_output=True, text=True, timeout=200)
    assert (result.returncode, result.stderr) == (0, "")
    assert len(opened(folder)) == 238
    assert not litter(folder)


def test_a_reject_that_is_set_during_a_refit_is_measured_again_under_the_new_metric(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    labels = np.arange(400) % 4
    vectors = rng.normal(size=(400, 12)) + np.eye(12)[labels] * np.where(labels == 3, 9, 3)[:, None]
    Index.build(vectors[labels < 3], labels[labels < 3], learn=True).save(tmp_path)
    with opened(tmp_path) as index:
        once_after(monkeypatch, upkeep, "reshaped", lambda: index.set(reject=0.1))
        index.add(vectors[labels == 3], 3)
    raced = index.info().max_distance
    index.set(reject=0.1)
    assert raced == index.info().max_distance
