"""Writers that are killed, race each other or run out of disk. `test_mishaps.py` runs this as a process of its own.

Each writer is a fork, so that the imports and the kernels load only once.
"""

import itertools
import os
import shutil
import signal
import sys
from pathlib import Path

import numpy as np

from nearvote.contract import StorageError
from nearvote.index import Index, build_stored

IMAGES = np.random.default_rng(0).integers(256, size=(400, 16, 16), dtype=np.uint8)
LABELS = np.arange(400) % 7
OPTIONS = {"kind": "sieve", "threads": 1}
OLD = range(300)
NEW = {"save": range(400), "stream": range(400), "add": range(310), "remove": range(10, 300)}

_DISK_CALLS = {"flock", "writelines", "write", "fsync", "replace", "unlink"}


def writers():
    rebuilt = Index.build(IMAGES, LABELS, **OPTIONS)

    def add(folder):
        with Index.edit(folder, threads=1) as index:
            index.add(IMAGES[300:310], LABELS[300:310])

    def remove(folder):
        with Index.edit(folder, threads=1) as index:
            index.remove(range(10))

    return {
        "save": lambda folder: rebuilt.save(folder, force=True),
        "stream": lambda folder: build_stored(folder, IMAGES, LABELS, force=True, shards=2, **OPTIONS),
        "add": add,
        "remove": remove,
    }


def fork(work, *arguments):
    if child := os.fork():
        return child
    status = 1
    try:
        work(*arguments)
        status = 0
    finally:
        os._exit(status)


def outcome(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def die_at(point, write, folder):
    calls = itertools.count()

    def watch(frame, event, function):
        if event == "c_call" and function.__name__ in _DISK_CALLS and next(calls) == point:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(watch)
    write(folder)


def kill(root):
    """Leave root/WRITER/N as the writer left it when it was killed before its Nth call to the disk."""
    for name, write in writers().items():
        write(shutil.copytree(root / "old", root / "warm" / name))
        for point in itertools.count(step=3 if name == "stream" else 1):
            # Links will do for copies, since no write may change a file in place.
            folder = shutil.copytree(root / "old", root / name / str(point), copy_function=os.link)
            status = outcome(fork(die_at, point, write, folder))
            if status == 0:
                break
            assert status == -signal.SIGKILL

    def add_one(row):
        with Index.edit(root / "race", threads=1) as index:
            index.add(IMAGES[row], LABELS[row], names=row)

    shutil.copytree(root / "old", root / "race")
    assert [outcome(child) for child in [fork(add_one, row) for row in range(300, 306)]] == [0] * 6


def fill(root):
    """With root/disk a small file system, give each writer more and more room. Print how often it ran out."""
    for name, write in writers().items():
        for attempt in itertools.count():
            folder = shutil.copytree(root / "old", root / "disk" / "index")
            before = set(folder.glob("nearvote-*"))
            (root / "disk" / "filler").write_bytes(bytes(shutil.disk_usage(folder).free - attempt * 20_480))
            try:
                write(folder)
                message = None
            except StorageError as error:
                message = str(error)
            assert Index.open(folder).ids.tolist() == list(OLD if message else NEW[name])
            if message:
                assert f"{folder}/nearvote" in message
                assert "No space left" in message
                assert set(folder.glob("nearvote-*")) == before
            shutil.rmtree(folder)
            (root / "disk" / "filler").unlink()
            if not message:
                print(name, attempt)
                break


if __name__ == "__main__":
    root = Path(sys.argv[2])
    Index.build(IMAGES[OLD], LABELS[OLD], **OPTIONS).save(root / "old")
    {"kill": kill, "fill": fill}[sys.argv[1]](root)
