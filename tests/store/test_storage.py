import json
import os
import re
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

from nearvote.contract import (
    ConflictError,
    DamagedIndexError,
    InvalidInputError,
    NearvoteError,
    NotFoundError,
    StorageError,
    UnsupportedError,
)
from nearvote.index import MANIFEST, Index, stored_version
from nearvote.store import check_destination, layout, writing
from nearvote.store.files import open_array, write_array

IMAGES = np.random.default_rng(0).integers(256, size=(80, 8, 8), dtype=np.uint8)
LABELS = np.array(["猫", "dog"] * 40)


@pytest.fixture
def folder(tmp_path):
    Index.build(IMAGES[:60], LABELS[:60], names=range(60), kind="sieve").save(tmp_path / "index")
    return tmp_path / "index"


def data_files(folder):
    return sorted(path for path in folder.iterdir() if path.suffix in (".npy", ".faiss"))


def snapshot(folder):
    return {path.name: (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.iterdir()}


@pytest.mark.parametrize("kind", ["flat", "ivf", "sieve"])
@pytest.mark.parametrize("mmap", [False, True])
def test_a_moved_folder_gives_the_same_answers(tmp_path, kind, mmap):
    built = Index.build(IMAGES[:60], LABELS[:60], kind=kind, normalize="minmax", k=np.int64(3), balance=np.True_)
    unsaved = built.info()
    built.save(str(tmp_path / "new" / "café"))
    moved = (tmp_path / "new" / "café").rename(tmp_path / "索引 1")
    before = snapshot(moved)

    index = Index.open(moved, mmap=mmap)

    assert index.info() == unsaved
    assert stored_version(moved) == built.version
    assert unsaved.size_bytes == sum(path.stat().st_size for path in data_files(moved))
    ours, theirs = index.classify(IMAGES[60:]), built.classify(IMAGES[60:])
    np.testing.assert_array_equal(ours.neighbors.distances, theirs.neighbors.distances)
    np.testing.assert_array_equal(ours.labels, theirs.labels)
    assert snapshot(moved) == before


def test_other_tools_read_the_files(tmp_path):
    import faiss

    Index.build(IMAGES, LABELS, kind="flat").save(tmp_path)
    assert faiss.read_index(str(*tmp_path.glob("*.faiss"))).ntotal == 80
    arrays = [np.load(path, allow_pickle=False).tolist() for path in tmp_path.glob("*.npy")]
    assert ["dog", "猫"] in arrays
    assert json.loads((tmp_path / MANIFEST).read_text())["format"] == 2


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("array", [IMAGES, IMAGES.T / 3, np.empty((0, 4)), np.array(2.5), LABELS, np.arange(300_000)])
def test_arrays_come_back_aligned_and_read_only(tmp_path, array, mapped):
    read = open_array(tmp_path, write_array(tmp_path, "part", "name", array), mapped)()
    np.testing.assert_array_equal(read, array, strict=True)
    assert read.size == 0 or read.ctypes.data % 64 == 0
    assert not read.flags.writeable


def test_an_index_is_replaced_only_with_force(folder):
    other, version = Index.build(IMAGES, LABELS), stored_version(folder)
    with pytest.raises(ConflictError, match=r"already holds an index.*force"):
        other.save(folder)
    assert stored_version(folder) == version
    other.save(folder, force=True)
    assert len(Index.open(folder)) == 80
    assert other.info().size_bytes == sum(path.stat().st_size for path in data_files(folder))


def test_files_that_the_index_does_not_own_are_kept(folder):
    mine = [folder / name for name in ("notes.txt", "manifest.json", "mine.npy", "nearvote-x.faiss", "a.partial")]
    mine.append(folder / f"{data_files(folder)[0].name}.bak")
    for path in mine:
        path.write_text("mine")
    Index.build(IMAGES, LABELS).save(folder, force=True)
    assert [path.read_text() for path in mine] == ["mine"] * 6


def test_a_save_over_a_version_that_changed_meanwhile_is_a_conflict(folder):
    first, second = Index.open(folder), Index.open(folder)
    for row in (60, 61):
        first.add(IMAGES[row], "fox")
        first.save(folder / ".." / folder.name)
    second.remove(0)
    with pytest.raises(ConflictError, match="Another writer has changed"):
        second.save(folder)
    assert len(Index.open(folder)) == 62


def test_writers_take_turns_and_readers_always_find_a_whole_index(folder):
    def add(rows):
        for row in rows:
            with Index.edit(folder) as index:
                index.add(IMAGES[row], "fox", names=row)

    writers = [threading.Thread(target=add, args=(range(start, 72, 3),)) for start in (60, 61, 62)]
    for writer in writers:
        writer.start()
    while any(writer.is_alive() for writer in writers):
        assert Index.open(folder).search(IMAGES[5], 1).ids == [[5]]
    index = Index.open(folder)
    assert index.names_of(index.ids[60:]).astype(int).sum() == sum(range(60, 72))


def test_a_reader_whose_files_are_cleared_reads_the_new_version(folder, monkeypatch):
    def read_after_a_write(*arguments):
        monkeypatch.undo()
        Index.build(IMAGES, LABELS).save(folder, force=True)
        return open_array(*arguments)

    monkeypatch.setattr(layout, "open_array", read_after_a_write)
    assert len(Index.open(folder)) == 80


def test_a_mapped_index_outlives_its_replacement(folder):
    mapped = Index.open(folder, mmap=True)
    Index.build(IMAGES[::-1], LABELS).save(folder, force=True)
    np.testing.assert_array_equal(mapped.search(IMAGES[:60], 1).ids[:, 0], range(60))


@pytest.mark.parametrize("change", [lambda index: index.set(k=7), lambda index: index.add(IMAGES[60], "dog")])
def test_an_edit_writes_to_the_log_alone(folder, change):
    before = snapshot(folder)
    with Index.edit(folder) as index:
        change(index)
    assert [name[-4:] for name, state in snapshot(folder).items() if state != before.get(name)] == [".log"]
    assert Index.open(folder).info() == index.info()


def test_an_edit_that_fails_or_changes_nothing_saves_nothing(folder):
    version = stored_version(folder)
    with Index.edit(folder) as index:
        index.set(k=5)
    with pytest.raises(NotFoundError), Index.edit(folder) as index:
        index.remove([index.remove(1)[0]])
    assert stored_version(folder) == version


@pytest.mark.parametrize("kind", ["flat", "sieve"])
@pytest.mark.parametrize("mmap", [False, True])
def test_any_cut_flipped_or_missing_file_is_named(tmp_path, kind, mmap):
    Index.build(IMAGES, LABELS, names=range(80), kind=kind).save(tmp_path)
    for path in [*data_files(tmp_path), tmp_path / MANIFEST]:
        sound = path.read_bytes()
        flipped = [
            sound[:at] + bytes([sound[at] ^ 64]) + sound[at + 1 :] for at in (0, len(sound) // 2, len(sound) - 1)
        ]
        for content in (b"", sound[:-2], sound + b"0", *flipped):
            path.write_bytes(content)
            with pytest.raises(DamagedIndexError, match=re.escape(str(path))):
                Index.open(tmp_path, mmap=mmap)
        path.unlink()
        with pytest.raises((DamagedIndexError, NotFoundError), match=re.escape(path.name)):
            Index.open(tmp_path, mmap=mmap)
        path.write_bytes(sound)
    assert len(Index.open(tmp_path)) == 80


def test_no_flipped_bit_changes_the_manifest_unnoticed(folder):
    path = folder / MANIFEST
    sound = path.read_bytes()
    for at in range(0, len(sound), 3):
        flipped = sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :]
        path.write_bytes(flipped)
        with suppress(ValueError):
            if json.loads(flipped) == json.loads(sound):  # a float's 17th digit
                continue
        with pytest.raises(NearvoteError, match=MANIFEST):
            stored_version(folder)


def test_line_ends_and_indentation_of_the_manifest_do_not_matter(folder):
    path = folder / MANIFEST
    path.write_text(json.dumps(json.loads(path.read_text()), indent=4, sort_keys=True), "utf-8-sig", newline="\r\n")
    assert len(Index.open(folder)) == 60


def test_saving_again_repairs_a_damaged_folder(folder):
    index = Index.open(folder)
    for path in [*data_files(folder), folder / MANIFEST]:
        path.write_bytes(bytes(path.stat().st_size))
    index.save(folder, force=True)
    assert Index.open(folder).info() == index.info()


def test_a_newer_format_says_to_upgrade_and_is_left_alone(folder):
    path = folder / MANIFEST
    path.write_text(json.dumps({"format": 3, "anything": "else"}))
    files = data_files(folder)
    with pytest.raises(UnsupportedError, match=r"format 3.*Upgrade"):
        Index.open(folder)
    with pytest.raises(ConflictError):
        Index.build(IMAGES, LABELS).save(folder)
    assert data_files(folder) == files


def test_a_folder_of_symbolic_links_opens(folder, tmp_path):
    (links := tmp_path / "links").mkdir()
    for path in folder.iterdir():
        (links / path.name).symlink_to(path)
    assert len(Index.open(links)) == 60


def test_wrong_paths_are_named(folder, tmp_path):
    with pytest.raises(NotFoundError, match="no such folder"), Index.edit(tmp_path / "typo"):
        pass
    assert not (tmp_path / "typo").exists()
    with pytest.raises(NotFoundError, match=f"holds no {MANIFEST}"):
        Index.open(tmp_path)
    with pytest.raises(InvalidInputError, match="is a file"):
        Index.open(folder).save(shutil.copy(folder / MANIFEST, tmp_path / "file"), force=True)
    with pytest.raises(InvalidInputError, match="path of a folder"):
        Index.open(None)


def test_a_first_write_that_fails_leaves_only_the_folders_that_were_there(tmp_path):
    (tmp_path / "old").mkdir()
    with pytest.raises(KeyboardInterrupt), writing(tmp_path / "old" / "new" / "index"):
        raise KeyboardInterrupt
    assert list(tmp_path.rglob("*")) == [tmp_path / "old"]


def test_a_writer_that_waited_for_a_failed_first_write_goes_on(tmp_path, caplog):
    index = Index.build(IMAGES, LABELS)
    with ThreadPoolExecutor(1) as pool:
        with writing(tmp_path / "index"):
            saving = pool.submit(index.save, tmp_path / "index")
            while "Waiting" not in caplog.text and not saving.done():
                time.sleep(0.01)
        saving.result()
    assert len(Index.open(tmp_path / "index")) == 80


def test_a_destination_that_cannot_be_written_is_refused_before_any_work(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(InvalidInputError, match="file is a file"):
        check_destination(tmp_path / "file" / "below" / "index")
    monkeypatch.setattr(os, "access", lambda path, mode: path != tmp_path)  # root may write anywhere
    with pytest.raises(StorageError, match="read-only"):
        check_destination(tmp_path / "new" / "index")
