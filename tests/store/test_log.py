"""The log's end, its damage, and a disk that refuses a record."""

import errno
import itertools
import os
import re
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from nearvote.contract import DamagedIndexError, NotFoundError, StorageError
from nearvote.index import stored_info, stored_version
from nearvote.store import log
from nearvote.store.manifest import OpenManifest
from tests.store import scenarios
from tests.store.scenarios import IMAGES, contents, opened, stored

pytestmark = pytest.mark.usefixtures("in_the_foreground")


def three_records(folder):
    """The log's path, and for each of three more records its end and what the index then holds."""
    index, ends, states = opened(folder), [], []
    for row in (40, 41, 42):
        index.add(IMAGES[row], "new")
        (read := OpenManifest(folder).open_log()).read()
        ends.append(read.end)
        states.append(contents(index))
    return read.path, ends, states


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 16]) + data[at + 1 :]


def test_a_torn_last_record_is_dropped_and_written_over(folder):
    path, (_, start, end), states = three_records(folder)
    sound = path.read_bytes()
    for at in [*range(start, start + 22, 3), *range(start + 22, end, 67), end - 1]:
        headless = sound[:start] + bytes(at + 1 - start) + sound[at + 1 :]
        for data in (sound[:at], sound[:at] + bytes(1000), headless, flipped(sound, at)):
            path.write_bytes(data)
            follower = opened(folder, writable=False)
            assert contents(follower) == states[1]
            assert path.read_bytes() == data
            opened(folder).remove([41])  # a shorter record than the torn one
            assert contents(follower) == stored(folder)
            assert follower.ids[-1] == 40


def test_damage_before_a_sound_record_names_the_log_and_is_not_written_over(folder):
    early = opened(folder)
    path, (start, end, _), _ = three_records(folder)
    sound = path.read_bytes()
    for at in [*range(start, start + 22), *range(start + 22, end, 29), end - 1]:
        path.write_bytes(flipped(sound, at))
        for call in (opened, stored_info, stored_version, lambda folder: early.remove([5])):
            with pytest.raises(DamagedIndexError, match=re.escape(f"{path} is damaged: its record at byte {start:,}")):
                call(folder)
        assert path.read_bytes() == flipped(sound, at)
    path.unlink()
    with pytest.raises(DamagedIndexError, match=re.escape(f"{path} is missing")):
        opened(folder)


def test_a_disk_that_fills_within_any_record_leaves_none_of_it(folder, tmp_path, monkeypatch):
    states = scenarios.history("changes", shutil.copytree(folder, tmp_path / "undisturbed"))
    write, follower, failed = os.pwrite, opened(folder, writable=False), set()

    def write_below_the_limit(file, data, offset):
        if offset >= limit:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(file, data[: limit - offset], offset)

    monkeypatch.setattr(os, "pwrite", write_below_the_limit)
    for limit in itertools.chain(range(200, 5000, 900), itertools.count(5000, 41)):  # noqa: B007
        acknowledged = []
        try:
            scenarios.run("changes", folder, acknowledged.append)
            break
        except StorageError:
            failed.add(len(acknowledged))
        finally:
            assert contents(follower) == stored(folder) == states[len(acknowledged)]
    assert failed == set(range(len(states) - 1))


def test_a_record_whose_flush_fails_stays_for_those_who_have_read_it(folder, monkeypatch):
    index, other = opened(folder), opened(folder)
    index.remove([5])

    def fail(file):
        monkeypatch.setattr(log, "flush", os.fsync)
        assert other.ids[-1] == 40
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr(log, "flush", fail)
    with pytest.raises(StorageError, match=r"\.log: Input/output error. The change may or may not"):
        index.add(IMAGES[40], "new", request_id="once")
    assert index.add(IMAGES[41:43], "new").tolist() == [41, 42]
    assert other.add(IMAGES[43], "new").tolist() == [43]
    assert index.add(IMAGES[40], "new", request_id="once").tolist() == [40]
    assert contents(index) == contents(other) == stored(folder)


def test_threads_share_a_flush_and_a_refused_change_fails_alone(folder, monkeypatch):
    index, flushes, is_flushing = opened(folder), [], threading.Event()
    index.remove([5])

    def flush_once_all_wait(file):
        is_flushing.set()
        while not flushes and len(index._store._waiting) < 8:
            time.sleep(0.001)
        flushes.append(len(index))

    monkeypatch.setattr(log, "flush", flush_once_all_wait)
    with ThreadPoolExecutor(9) as pool:
        adds = [pool.submit(index.add, IMAGES[40], "new")]
        is_flushing.wait()
        refused = pool.submit(index.remove, [5])
        adds += [pool.submit(index.add, IMAGES[row], "new") for row in range(41, 48)]
    assert flushes == [38, 39]  # so no thread saw a change before it was on disk, either
    assert isinstance(refused.exception(), NotFoundError)
    assert (opened(folder).images_of([add.result()[0] for add in adds]) == IMAGES[40:48]).all()
