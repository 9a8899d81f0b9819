import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from nearvote.index import MANIFEST, Index
from nearvote.store.manifest import OpenManifest, files_of
from tests.store import mishaps

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and SIGKILL")


def run(command):
    result = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
    return result.stdout


def names_in(folder):
    return {path.name for path in folder.iterdir()} - {"nearvote.lock"}


@pytest.fixture(scope="module")
def wreckage(tmp_path_factory):
    root = tmp_path_factory.mktemp("killed")
    run([sys.executable, mishaps.__file__, "kill", root])
    return root


@pytest.mark.parametrize("writer", mishaps.NEW)
def test_a_killed_writer_leaves_the_old_index_or_the_new(wreckage, writer):
    folders = sorted((wreckage / writer).iterdir(), key=lambda folder: int(folder.name))
    committed, littered = [], 0
    for folder in folders:
        index = Index.open(folder)
        ids = index.ids
        assert ids.tolist() in (list(mishaps.OLD), list(mishaps.NEW[writer]))
        committed.append(len(ids) != len(mishaps.OLD))
        found = index.search(mishaps.IMAGES[ids[::29]], 1)
        np.testing.assert_array_equal(found.ids[:, 0], ids[::29])
        np.testing.assert_array_equal(found.labels[:, 0], mishaps.LABELS[ids[::29]])

        manifest = OpenManifest(folder).content
        needed = {file["name"] for file in files_of(manifest)} | {MANIFEST, manifest["log"]}
        littered += bool(names_in(folder) - needed)
        with Index.edit(folder) as index:  # would wait for ever if the lock had outlived its process
            index.set(k=3)
        assert names_in(folder) == needed

    assert committed == sorted(committed)
    assert committed.count(False) >= 10
    assert committed.count(True) >= 2
    assert littered >= 10


def test_processes_that_write_at_once_lose_nothing(wreckage):
    index = Index.open(wreckage / "race")
    assert sorted(index.names_of(index.ids[300:])) == [str(row) for row in range(300, 306)]


def test_a_full_disk_is_named_and_leaves_the_old_index_whole(tmp_path):
    (tmp_path / "disk").mkdir()
    mount = 'mount -t tmpfs -o size=3m small "$0" && exec "$@"'
    on_small_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, tmp_path / "disk"]
    if not shutil.which("unshare") or subprocess.run([*on_small_disk, "true"], capture_output=True).returncode:
        pytest.skip("can't mount a small file system in a namespace")
    report = run([*on_small_disk, sys.executable, mishaps.__file__, "fill", tmp_path])
    failures = dict(line.split() for line in report.splitlines())
    assert failures.keys() == mishaps.NEW.keys()
    assert min(map(int, failures.values())) >= 3
