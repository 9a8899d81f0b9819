"""Archives are unpacked safely, and leave nothing behind."""

import gc
import io
import shutil
import tarfile
import tempfile
import zipfile

import pytest

from nearvote.contract import DatasetError, LimitError
from nearvote.datasets import load
from tests.datasets.writers import check, encoded, noise, write, write_pictures


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def zipped(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "xztar"])
def test_the_files_last_as_long_as_the_data_set(tmp_path, scratch, kind):
    images = write_pictures(tmp_path / "in", "pets/猫/1.png", "pets/dog/1.png")
    found = load(shutil.make_archive(tmp_path / "pets", kind, tmp_path / "in"))
    gc.collect()
    check(found, images[::-1], ["dog", "猫"])
    assert found.names.tolist() == ["dog/1.png", "猫/1.png"]
    del found
    gc.collect()
    assert not any(scratch.iterdir())


def test_an_error_names_a_path_in_the_archive_that_loads(tmp_path):
    images = noise(1, 6, 6)
    path = zipped(tmp_path / "s.zip", {"images/1.png": encoded(images[0]), "a.csv": "1.png,x", "b.csv": "1.png,y"})
    with pytest.raises(DatasetError, match=f"{path}/a.csv, {path}/b.csv"):
        load(path)
    check(load(path / "b.csv"), images, ["y"])


@pytest.mark.parametrize(
    ("members", "error"),
    [
        (lambda: {"a/../../../1.png": b""}, DatasetError),
        (lambda: {"a/1.png": b"", "./a/1.png": b""}, DatasetError),
        (lambda: {"a/1.png": bytes(40 << 20)}, LimitError),
    ],
)
def test_hostile_archives(tmp_path, scratch, members, error):
    with pytest.raises(error, match=r"s\.zip"):
        load(zipped(tmp_path / "s.zip", members()))
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["s.zip", "scratch"]


def test_links_in_a_tar_are_named_and_never_followed(tmp_path, caplog):
    write_pictures(tmp_path, "private.png")
    with tarfile.open(tmp_path / "s.tar", "w") as archive:
        link, file = tarfile.TarInfo("a/2.png"), tarfile.TarInfo("a/1.png")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path / "private.png")
        file.size = len(content := encoded(noise(6, 6)))
        archive.addfile(link)
        archive.addfile(file, io.BytesIO(content))
    assert load(tmp_path / "s.tar").names.tolist() == ["a/1.png"]
    assert "a/2.png" in caplog.text


def test_a_damaged_archive(tmp_path):
    with pytest.raises(DatasetError, match=r"Can't read .*s\.zip"):
        load(write(tmp_path / "s.zip", b"PK\3\4"))
