"""A power cut, simulated: whatever was written and not yet flushed may be lost, in any part and in any order.

The model promises no more than POSIX does. A flush of a file covers its bytes and its size, and a flush of a folder its
names. A sector is written whole or not at all.
"""

import os
import random
import shutil
import stat
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import pytest

from nearvote.contract import NearvoteError
from nearvote.index import MANIFEST
from nearvote.store import log
from nearvote.store.files import flush_folder
from tests.store import scenarios
from tests.store.scenarios import SCENARIOS, add, opened, stored

SECTOR = 512
CUTS = 12  # at each moment


class Moment(NamedTuple):
    """What a program would see in the folder, just before a flush or just after a call has returned."""

    names: dict  # the inode of each; None while there is no folder
    files: dict  # the bytes of each inode
    acknowledged: int
    flushed: object  # an inode, "folder", "parent" or None
    caller: str  # the line that flushes


class Killed(BaseException):
    pass


class Recording:
    def __init__(self, folder):
        self.folder, self.moments, self.acknowledged = folder, [], 0
        self.is_fatal, self.is_dead = lambda moment: False, False
        self._open, self._closing = {}, ExitStack()  # an inode that stays open is not used again

    def note(self, flushed=None, caller=""):
        names = {path.name: path.stat().st_ino for path in self.folder.glob("nearvote*") if path.suffix != ".lock"}
        for name, inode in names.items():
            if inode not in self._open:
                self._open[inode] = self._closing.enter_context((self.folder / name).open("rb")).fileno()
        files = {inode: os.pread(self._open[inode], os.fstat(self._open[inode]).st_size, 0) for inode in names.values()}
        moment = Moment(names if self.folder.exists() else None, files, self.acknowledged, flushed, caller)
        self.is_dead = self.is_dead or self.is_fatal(moment)
        self.moments.append(moment._replace(flushed=None) if self.is_dead else moment)

    def acknowledge(self, result):
        self.acknowledged += 1
        self.note()

    def flush(self, file):
        status, frame = os.fstat(file), sys._getframe(1)
        frame = frame.f_back if frame.f_code is flush_folder.__code__ else frame
        flushed = status.st_ino
        if stat.S_ISDIR(status.st_mode):
            flushed = "folder" if os.path.samestat(status, self.folder.stat()) else "parent"
        self.note(flushed, f"{frame.f_code.co_name}:{frame.f_lineno}")
        if self.is_dead:  # and so at every later flush, which keeps its `finally` clauses from tidying up
            raise Killed

    @contextmanager
    def running(self):
        with self._closing, patch.object(os, "fsync", self.flush), patch.object(log, "flush", self.flush):
            self.note()
            yield self
            self.note()


def torn(versions, rng):
    """A file whose size, and each of whose sectors, comes from any of its versions."""
    if len(versions) == 1 or rng.random() < 0.3:
        return rng.choice(versions)
    size = len(rng.choice(versions))
    sectors = (rng.choice(versions)[at : at + SECTOR].ljust(SECTOR, b"\0") for at in range(0, size, SECTOR))
    return b"".join(sectors)[:size]


def wrecks(moments, without=None):
    """The folders that a cut may leave, each with the changes acknowledged by then. `without` takes out a flush."""
    rng, first = random.Random(0), moments[0]
    # For each name and each inode, what the disk is sure to hold and then what it may hold instead.
    names = {name: [inode] for name, inode in (first.names or {}).items()}
    files = {inode: [data] for inode, data in first.files.items()}
    is_sure = first.names is not None  # that the folder itself is there
    for moment in moments:
        now = moment.names or {}
        for versions, seen, keys in ((names, now, {*names, *now}), (files, moment.files, moment.files)):
            for key in sorted(keys):
                if versions.setdefault(key, [None if versions is names else b""])[-1] != seen.get(key):
                    versions[key].append(seen.get(key))
        for cut in range(CUTS):
            share = cut / (CUTS - 1)  # of the latest names: from none to all
            chosen = {
                name: held[-1] if rng.random() < share else rng.choice(held[:-1] or held)
                for name, held in names.items()
            }
            for inode in names.get(MANIFEST, [None]) if is_sure or cut else [None]:
                text = torn(files[inode], rng) if inode else None
                # A reader opens no file that the manifest does not name.
                named = {name: one for name, one in chosen.items() if one and text and name.encode() in text}
                wreck = {name: torn(files[one], rng) for name, one in named.items()}
                yield moment.acknowledged, wreck | ({MANIFEST: text} if inode else {})
        if moment.caller != without:
            if moment.flushed == "folder":
                names = {name: inodes[-1:] for name, inodes in names.items()}
            elif moment.flushed == "parent":
                is_sure = True
            elif moment.flushed:
                del files[moment.flushed][:-1]


def first_fault(moments, states, scratch, without=None):
    seen = {}
    for acknowledged, wreck in wrecks(moments, without):
        if (key := frozenset(wreck.items())) not in seen:
            scratch.mkdir()
            for name, data in wreck.items():
                (scratch / name).write_bytes(data)
            try:
                seen[key] = stored(scratch)
            except NearvoteError as error:
                return str(error)
            finally:
                shutil.rmtree(scratch)
        if seen[key] not in states[acknowledged : acknowledged + 2]:
            return f"It does not hold just the {acknowledged} acknowledged changes, or one more."
    return None


def record_scenario(name, root):
    folder, clean = scenarios.prepare(name, root / "index"), root / "undisturbed"
    states = scenarios.history(name, shutil.copytree(folder, clean) if folder.exists() else clean)
    with Recording(folder).running() as recording:
        scenarios.run(name, folder, recording.acknowledge)
    return recording.moments, states


def record_succession(name, root):
    """A writer is killed before its last flush, and another goes on from what it finds."""
    folder = scenarios.prepare("changes", root / "index")
    first, second, states = opened(folder), opened(folder), [stored(folder)]
    manifest = (folder / MANIFEST).stat().st_ino
    with Recording(folder).running() as recording:
        recording.is_fatal = lambda moment: (
            moment.names[MANIFEST] != manifest if "compaction" in name else moment.caller.startswith("append")
        )
        with suppress(Killed):
            first.compact() if "compaction" in name else add(first, 40, 65)
        assert recording.is_dead
        recording.is_fatal, recording.is_dead = lambda moment: False, False
        if name.endswith("opened"):
            second = opened(folder)
        recording.acknowledge(add(second, 40, 65))
        states.append(stored(folder))
    return recording.moments, states


SUCCESSIONS = ["an add is repeated", "a compaction is written to", "a compaction is opened"]


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    with scenarios.in_the_foreground():
        recorders = dict.fromkeys(SUCCESSIONS, record_succession) | dict.fromkeys(SCENARIOS, record_scenario)
        return {name: record(name, tmp_path_factory.mktemp("recording")) for name, record in recorders.items()}


@pytest.mark.parametrize("name", [*SCENARIOS, *SUCCESSIONS])
def test_a_power_cut_leaves_every_acknowledged_change_and_no_half_of_one(recordings, name, tmp_path):
    assert first_fault(*recordings[name], tmp_path / "wreck") is None


def test_taking_out_any_one_flush_shows_a_fault(recordings, tmp_path):
    callers = {moment.caller for moments, _ in recordings.values() for moment in moments if moment.flushed}
    sources = "".join(path.read_text() for path in Path(log.__file__).parent.glob("*.py"))
    calls = sum(sources.count(f"  {call}(") for call in ("flush", "flush_folder", "os.fsync"))
    assert len(callers) == calls - 1  # all of them; that in `flush_folder` counts for its callers
    for caller in callers:
        runs = (run for run in recordings.values() if any(moment.caller == caller for moment in run[0]))
        assert any(first_fault(*run, tmp_path / "wreck", without=caller) for run in runs), caller
