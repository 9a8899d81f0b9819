"""Every way to write to a folder, for the tests that interrupt them.

A scenario is a generator that yields each time a call has returned. It may be run again from its start, as a caller
would after a crash, and must then end as if it had run once.
"""

import shutil
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np

from nearvote.index import MANIFEST, Index, build_stored, rebuild
from nearvote.store import Store, durable, log
from nearvote.store.folder import COMPACTION_LOCK, LOCK
from nearvote.store.manifest import OpenManifest, files_of

IMAGES = np.random.default_rng(0).integers(256, size=(80, 14, 14), dtype=np.uint8)
LABELS = np.array(["ant", "bee", "cow", "dog"] * 20)
OPTIONS = {"kind": "flat", "threads": 1}
FORMAT_1 = Path(__file__).parent / "format-1"


@contextmanager
def in_the_foreground():
    """No thread compacts, so that each run makes the same calls. The zeros ahead of a log are few."""
    with patch.object(Store, "_wake", lambda store: None), patch.object(log, "_AHEAD", 2048):
        yield


def opened(folder, writable=True):
    return Index.open(folder, writable=writable, threads=1)


def add(index, start, stop):
    names = [f"n{row}" for row in range(start, stop)]
    return index.add(IMAGES[start:stop], "new", names=names, attributes={"shop": "b"}, request_id=f"add {start}")


def changes(folder):
    index = opened(folder)
    yield add(index, 40, 65)
    yield index.add(IMAGES[65], "new", request_id="nameless")
    yield index.remove([3, 41], request_id="remove")
    yield index.relabel([4, 42], "fox", request_id="relabel")
    yield index.rename({"ant": "bee", "bee": "ant"}, request_id="swap")
    yield index.set(k=3, request_id="set")


def edit(folder):
    with Index.edit(folder, threads=1) as index:
        add(index, 40, 65)
        index.remove(index.ids[3], request_id="remove")
        index.set(k=3, request_id="set")
    yield


def _compaction(folder, compact, acknowledge):
    index, other, write = opened(folder), opened(folder), durable.write_snapshot
    waiting = [partial(index.remove, [40], request_id="meanwhile"), partial(add, other, 60, 65)]

    def make(count):
        for _ in waiting[:count]:
            acknowledge(waiting.pop(0)())

    def write_amid_changes(*arguments, **options):
        make(1)
        manifest = write(*arguments, **options)
        make(1)
        return manifest

    yield add(index, 40, 45)
    with patch.object(durable, "write_snapshot", write_amid_changes), patch.object(durable, "_LOG_CHANGES_AT_REST", 1):
        compact(index)
    make(2)  # where the compaction did not get so far, or had nothing to do
    yield other.relabel([4], "fox", request_id="after")


def save(folder):
    index = opened(folder, writable=False)
    add(index, 40, 65)
    yield index.save(folder)


def replace(folder):
    yield Index.build(IMAGES[::-1], LABELS, **OPTIONS).save(folder, force=True)


def stream(folder):
    yield build_stored(folder, IMAGES[::-1], LABELS, force=True, shards=2, **OPTIONS)


def new_features(folder):
    yield rebuild(folder, size=(7, 7), threads=1)


def run(name, folder, acknowledge=lambda result: None):
    """Run a scenario, and call `acknowledge` after each of its changes."""
    scenario = SCENARIOS[name][1]
    steps = _compaction(folder, scenario, acknowledge) if scenario in (Index.close, Index.compact) else scenario(folder)
    for result in steps:
        acknowledge(result)


SCENARIOS = {  # what the folder holds at first, and what is done to it
    "changes": ("format 2", changes),
    "edit": ("format 2", edit),
    "checkpoint": ("format 2", Index.close),
    "compact": ("format 2", Index.compact),
    "migrate": ("format 1", edit),
    "save": ("format 2", save),
    "first save": ("nothing", replace),
    "replace": ("format 2", replace),
    "stream": ("format 2", stream),
    "rebuild": ("pictures", new_features),
}


def prepare(name, folder):
    """Make the folder that a scenario begins with."""
    start = SCENARIOS[name][0]
    if start == "format 1":
        shutil.copytree(FORMAT_1 / "ivf", folder)
    elif start != "nothing":
        Index.build(IMAGES[:40], LABELS[:40], keep_pictures=start == "pictures", **OPTIONS).save(folder)
        opened(folder).remove([1])
    return folder


def contents(index):
    """All that an index holds, and some answers."""
    ids = index.ids
    names, found = index.names_of(ids), index.search(IMAGES[::9], 2, recall=1)
    return {
        "labels": dict(zip(ids.tolist(), index.labels_of(ids).tolist(), strict=True)),
        "names": None if names is None else names.tolist(),
        "attributes": {name: values.tolist() for name, values in index.attributes_of(ids).items()},
        "vectors": index.vectors_of(ids).tobytes(),
        "pictures": index.pictures_of(ids),
        "k": index.resolve().k,
        "nearest": found.ids.tolist(),
    }


def stored(folder):
    return contents(opened(folder, writable=False)) if (folder / MANIFEST).exists() else None


def history(name, folder):
    """What the folder holds at first, and after each change of an undisturbed run."""
    states = [stored(folder)]
    run(name, folder, lambda result: states.append(stored(folder)))
    assert all(states.count(state) == 1 for state in states)
    return states


def litter(folder):
    """The files that the folder's index does not need."""
    needed = {MANIFEST, LOCK, COMPACTION_LOCK}
    if (folder / MANIFEST).exists():
        manifest = OpenManifest(folder).content
        needed |= {manifest["log"], *(file["name"] for file in files_of(manifest))}
    return {path.name for path in folder.glob("*")} - needed
