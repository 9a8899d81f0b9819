"""What the store reads, writes and leaves in a folder."""

import io
import os
import shutil
import subprocess
import sys

import faiss
import numpy as np
import pytest
from PIL import Image

from nearvote.contract import DamagedIndexError
from nearvote.index import MANIFEST, Index, stored_info
from tests.store.scenarios import FORMAT_1, IMAGES, LABELS, contents, opened, stored

OLD = sorted(path.name for path in FORMAT_1.iterdir() if path.is_dir())


def state(folder):
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in (folder, *folder.iterdir())}


def png(image):
    Image.fromarray(image).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.mark.parametrize("kind", ["flat", "ivf", "sieve"])
@pytest.mark.parametrize("options", [{}, {"shards": 2}, {"learn": True}], ids=str)
def test_compact_leaves_no_trace_of_a_removed_reference_in_any_file(tmp_path, kind, options):
    def told(rows):
        return {"names": [f"name-{row}-" for row in rows], "attributes": {"owner": [f"owner-{row}-" for row in rows]}}

    pictures, labels = list(map(png, IMAGES)), [*LABELS[:79], "a class of one"]
    Index.build(pictures[:70], labels[:70], **told(range(70)), kind=kind, keep_pictures=True, **options).save(tmp_path)

    def traces(row):
        data = b"".join(path.read_bytes() for path in tmp_path.iterdir())
        vectors = (IMAGES[row].astype(dtype).tobytes() for dtype in (np.uint8, np.float32, np.float64))
        texts = (f"name-{row}-".encode(), f"owner-{row}-".encode(), pictures[row])
        return [any(vector in data for vector in vectors), *(text in data for text in texts)]

    with opened(tmp_path) as index:
        index.add(pictures[70:75], labels[70:75], **told(range(70, 75)))
        index.compact()
        index.add(pictures[75:], labels[75:], **told(range(75, 80)), request_id="last")
        gone = [0, 69, 72, 79]  # from the build, from a merge, and from the log
        assert all(all(traces(row)) for row in gone)
        index.remove(gone)
        index.compact()
        assert not any(any(traces(row)) for row in gone)
        assert all(traces(78))
        encodings = ["a class of one".encode(encoding) for encoding in ("ascii", "utf-32-le")]
        assert not any(text in path.read_bytes() for path in tmp_path.iterdir() for text in encodings)


@pytest.mark.parametrize("kind", ["flat", "sieve"])
def test_describing_and_setting_do_not_read_the_references(tmp_path, kind):
    images = np.random.default_rng(0).integers(256, size=(400, 14, 14), dtype=np.uint8)
    Index.build(images, np.resize(LABELS, 400), kind=kind).save(tmp_path)
    opened(tmp_path).add(IMAGES[0], "ant")
    for path in (*tmp_path.glob("*-references-*"), *tmp_path.glob("*.faiss")):  # reading one would now fail
        path.write_bytes(bytes(path.stat().st_size))
    with Index.edit(tmp_path) as index:
        index.set(k=7)
    assert (stored_info(tmp_path).count, stored_info(tmp_path).k) == (401, 7)
    with pytest.raises(DamagedIndexError):
        Index.open(tmp_path)


@pytest.mark.parametrize("name", OLD)
def test_format_1_is_left_alone_until_its_first_change_which_copies_no_shard(tmp_path, name):
    folder = shutil.copytree(FORMAT_1 / name, tmp_path / name)
    before, follower = state(folder), opened(folder, writable=False)
    old = contents(follower)
    assert stored_info(folder).count == len(follower)
    follower.close()
    assert state(folder) == before

    with opened(folder) as index:
        assert state(folder)[MANIFEST] == before[MANIFEST]
        index.set(k=2)
    assert contents(follower) == contents(index) == stored(folder) == old | {"k": 2}
    follower.close()
    shards = {file: held for file, held in before.items() if "-shard" in file}
    assert shards.items() <= state(folder).items()
    assert not list(folder.glob("*-engine-*"))


@pytest.mark.parametrize(("link", "changed"), [(os.link, 0), (os.link, 1), (os.symlink, 1)])
def test_a_change_does_not_reach_a_copy_that_is_made_of_links(folder, tmp_path, link, changed):
    original = opened(folder)
    original.remove([2])
    folders = [folder, shutil.copytree(folder, tmp_path / "copy", copy_function=link)]
    index, follower = [original, opened(folders[1])][changed], opened(folders[changed], writable=False)
    before = stored(folder)
    with index, follower:
        index.remove([3])
        index.remove([4])
        assert follower.ids[:2].tolist() == [0, 5]
        assert contents(index) == contents(follower) == stored(folders[changed])
        assert stored(folders[1 - changed]) == before


READ_ONLY = """
import os, sys, numpy as np
from nearvote.contract import StorageError
from nearvote.index import Index

for folder in sys.argv[1:]:
    assert not os.access(folder, os.W_OK)
    for mmap in (False, True):
        with Index.open(folder, mmap=mmap) as index:
            print(index.classify(np.zeros((14, 14), np.uint8)).neighbors.ids.tolist())
            index.remove(index.ids[0])  # in memory
    for write in (lambda: Index.open(folder, writable=True), lambda: Index.edit(folder).__enter__()):
        try:
            write()
        except StorageError as error:
            print(str(error).startswith(f"Can't write to {folder}"))
"""


def test_both_formats_open_from_a_folder_that_the_user_may_not_write_to(folder, tmp_path):
    # In a namespace that maps no user, root is bound by permissions like anybody else.
    as_user = ["unshare", "--user"] if os.getuid() == 0 else []
    if as_user and (not shutil.which("unshare") or subprocess.run([*as_user, "true"], capture_output=True).returncode):
        pytest.skip("can't give up root's rights")
    folders, expected = [shutil.copytree(FORMAT_1 / "ivf", tmp_path / "old"), folder], []
    for one in folders:
        ids = Index.open(one).classify(np.zeros((14, 14), np.uint8)).neighbors.ids.tolist()
        expected += [str(ids), str(ids), "True", "True"]
        for path in (*one.iterdir(), one):
            path.chmod(path.stat().st_mode & ~0o222)
    command = [*as_user, sys.executable, "-c", READ_ONLY, *folders]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert (result.stderr, result.stdout.splitlines()) == ("", expected)


def test_a_removed_outlier_does_not_stay_as_the_centre_of_a_cell(tmp_path):
    vectors = np.random.default_rng(0).normal(size=(3000, 32)).astype(np.float32)
    vectors[5] += 30
    Index.build(vectors, np.arange(3000) % 5, kind="ivf", normalize="none").save(tmp_path)

    def gap():
        cells = faiss.read_index(str(next(tmp_path.glob("*.faiss"))))
        return np.linalg.norm(cells.quantizer.reconstruct_n(0, cells.nlist) - vectors[5], axis=1).min()

    before = gap()
    with opened(tmp_path) as index:
        index.remove([5])
        index.compact()
    assert before < 10 < 100 < gap()
