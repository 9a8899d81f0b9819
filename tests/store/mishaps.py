"""Writers that are killed or run out of disk. `test_mishaps.py` runs this as a process of its own.

Each writer that is to be killed is a fork, so that the imports and the kernels load only once.
"""

import itertools
import json
import logging
import mmap
import os
import shutil
import signal
import sys
import traceback
from pathlib import Path

from nearvote.contract import StorageError
from nearvote.index import Index
from nearvote.store import log
from tests.store import scenarios
from tests.store.scenarios import IMAGES, SCENARIOS, contents, litter, opened, stored

# Between two of these a folder stays the same, so to die after each is to die before every call to the disk.
_CHANGES_TO_DISK = {"mkdir", "writelines", "write", "flush", "pwrite", "ftruncate", "replace", "unlink"}
_PAGE = mmap.PAGESIZE


def fork(work, *arguments):
    if child := os.fork():
        return child
    try:
        work(*arguments)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def outcome(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def die_at(point, name, folder, acknowledged):
    calls = itertools.count()

    def watch(frame, event, function):
        if event == "c_return" and function.__name__ in _CHANGES_TO_DISK:
            is_to_disk = function.__self__ is sys.modules["posix"] or hasattr(function.__self__, "raw")
            if is_to_disk and next(calls) == point:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(watch)
    scenarios.run(name, folder, lambda result: acknowledged.write(b"."))


class Trial:
    """A copy of a scenario's first folder, and a reader that stays open throughout."""

    def __init__(self, name, first, folder, states):
        self.name, self.folder, self.states = name, folder, states
        self.follower = opened(shutil.copytree(first, folder), writable=False) if first.exists() else None

    def check(self, allowed):
        state = stored(self.folder)
        assert state in allowed
        if self.follower:
            followed = contents(self.follower)
            is_replaced = self.name in ("replace", "stream") and state != self.states[0]
            assert self.follower.is_replaced() == is_replaced
            assert followed == (self.states[0] if is_replaced else state)
        return state

    def repeat(self):
        scenarios.run(self.name, self.folder)
        self.check(self.states[-1:])
        assert not litter(self.folder)
        shutil.rmtree(self.folder)


def kill(name, first, folder, states):
    """Kill the writer at each point in turn. Count the kills, and what they left."""
    counts = {"kills": 0, "littered": 0, "unacknowledged": 0}
    while True:
        trial, acknowledged = Trial(name, first, folder, states), mmap.mmap(-1, _PAGE)
        status = outcome(fork(die_at, counts["kills"], name, folder, acknowledged))
        done = acknowledged[:].count(b".")
        counts["unacknowledged"] += trial.check(states[done : done + 2]) != states[done]
        counts["littered"] += bool(litter(folder))
        trial.repeat()
        if status == 0:
            return counts
        assert status == -signal.SIGKILL
        counts["kills"] += 1


def fill(name, first, folder, states):
    """On a small file system, give the writer one more page of room each time. Count how often it ran out."""
    filler = folder.parent / "filler"
    for pages in range(200):
        trial, acknowledged, warnings.messages = Trial(name, first, folder, states), [], []
        with filler.open("wb") as file:
            os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(folder.parent).free - pages * _PAGE)
        try:
            scenarios.run(name, folder, acknowledged.append)
        except StorageError as error:
            warnings.messages.append(str(error))
        assert all(f"{folder}/nearvote" in message and "No space left" in message for message in warnings.messages)
        trial.check([states[len(acknowledged)]])  # a write that failed has changed nothing
        assert not litter(folder)
        filler.unlink()
        trial.repeat()
        if not warnings.messages:
            return {"failures": pages}
    raise AssertionError("No room was enough.")


class Warnings(logging.Handler):
    def emit(self, record):
        if "compaction failed" in record.msg:
            self.messages.append(record.getMessage())


warnings = Warnings()


def race(folder):
    """Processes add at once, through edits and through handles that they inherit, while they all compact."""
    index = opened(scenarios.prepare("changes", folder))

    def add(rows):
        for row in rows:
            if row % 3:
                index.add(IMAGES[row], "fox", names=row)
            else:
                with Index.edit(folder, threads=1) as edited:
                    edited.add(IMAGES[row], "fox", names=row)
            if row % 7 == 0:
                index.compact()
        index.close()

    assert [outcome(child) for child in [fork(add, range(start, 80, 4)) for start in range(40, 44)]] == [0] * 4
    for reader in (index, opened(folder, writable=False)):
        ids = reader.ids[39:]
        rows = reader.names_of(ids).astype(int)
        assert sorted(rows) == list(range(40, 80))
        assert (reader.images_of(ids) == IMAGES[rows]).all()
    index.close()


def orphan(folder):
    """A writer forks inside an edit and is killed. Its child lives on, and must not keep the lock."""
    waiting, release = os.pipe()

    def wait():
        os.close(release)
        os.read(waiting, 1)

    def write():
        with Index.edit(folder, threads=1):
            fork(wait)
            os.kill(os.getpid(), signal.SIGKILL)

    scenarios.prepare("edit", folder)
    assert outcome(fork(write)) == -signal.SIGKILL
    signal.alarm(100)
    scenarios.run("edit", folder)
    os.close(release)


def each_scenario(mishap, root):
    logging.getLogger("nearvote").addHandler(warnings)
    os.fsync = log.flush = lambda file: None  # only a power cut could tell, and they take most of the time
    counts = {}
    with scenarios.in_the_foreground():
        for name in SCENARIOS:
            first, clean = scenarios.prepare(name, root / name), root / f"{name}, undisturbed"
            states = scenarios.history(name, shutil.copytree(first, clean) if first.exists() else clean)
            try:
                counts[name] = mishap(name, first, root / "disk" / "index", states)
            except Exception as error:
                error.add_note(f"in the scenario {name!r}")
                raise
    print(json.dumps(counts))


if __name__ == "__main__":
    action, root = sys.argv[1], Path(sys.argv[2])
    if action == "forks":
        orphan(root / "orphan")
        race(root / "race")
    else:
        each_scenario({"kill": kill, "fill": fill}[action], root)
