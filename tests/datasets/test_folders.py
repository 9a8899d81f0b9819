"""Class folders, and finding the one data set under a path."""

import logging
import os
import sys
import unicodedata

import numpy as np
import pytest

from nearvote.contract import DatasetError, InvalidInputError, NotFoundError
from nearvote.datasets import find_pictures, load, splits
from nearvote.images import Recipe
from nearvote.index import Index
from tests.datasets.writers import check, encoded, noise, write, write_cifar, write_idx, write_pictures

JUNK = [".DS_Store", "cat/Thumbs.db", "cat/._1.png", "__MACOSX/cat/1.png", ".ipynb_checkpoints/1.png", "dog/.git/1.png"]


def test_a_folder_for_each_class_without_the_junk(tmp_path, caplog):
    names = ["cat/1.png", "cat/old/2.PNG", "dog/1.jpeg", "猫/é.png"]
    images = write_pictures(tmp_path, *names)
    for name in JUNK:
        write(tmp_path / name, b"junk")
    (tmp_path / "empty").mkdir()
    found = load(tmp_path)
    check(found, images, ["cat", "cat", "dog", "猫"])
    assert found.names.tolist() == names
    assert splits(tmp_path) == ("train",)
    assert not caplog.text
    assert find_pictures([tmp_path / "cat", tmp_path / JUNK[0]]) == [tmp_path / name for name in (*names[:2], JUNK[0])]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_names_that_are_not_utf_8_become_text(tmp_path):
    write_pictures(tmp_path, os.fsdecode(b"caf\xe9/\xff.png"))
    found = load(tmp_path)
    assert (found.labels[0], found.names[0]) == (r"caf\xe9", r"caf\xe9/\xff.png")


def test_what_is_left_out_is_reported(tmp_path, caplog):
    write_pictures(tmp_path, "cat/1.png", "dog/1.png", "loose.png", "dog/download")
    assert len(load(tmp_path)) == 2
    assert "'loose.png': in no class folder" in caplog.text
    assert "'dog/download': not named as a picture" in caplog.text


@pytest.mark.parametrize(
    ("train", "val", "test"),
    [
        ("train", "val", "test"),
        ("Training", "Validation", "Testing"),
        ("data/train", "data/valid", "data/test"),
        ("seg_train/seg_train", "seg_val/seg_val", "seg_test/seg_test"),
    ],
)
def test_splits_above_the_classes(tmp_path, train, val, test):
    names = [f"{train}/cat/1.png", f"{train}/dog/1.png", f"{val}/cat/1.png", f"{test}/dog/1.png"]
    images = write_pictures(tmp_path, *names)
    write(tmp_path / ("data" if "data" in train else "") / "class_dict.csv", "class,count\ncat,1\n")
    assert splits(tmp_path) == ("train", "val", "test")
    check(load(tmp_path), images[:2], ["cat", "dog"])
    check(load(tmp_path, "val"), images[2:3], ["cat"])
    check(found := load(tmp_path, "test"), images[3:], ["dog"])
    assert found.names.tolist() == [names[3].removeprefix("data/")]


def test_a_split_folder_alone(tmp_path):
    images = write_pictures(tmp_path, "test/cat/1.png", "test/dog/1.png")
    for split in ("train", "test"):
        check(load(tmp_path / "test", split), images, ["cat", "dog"])
    with pytest.raises(DatasetError, match="no train split, only test"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        (["bus/1.png", "train/1.png"], ["bus", "train"]),
        (["bus/1.png", "car/1.png", "train/steam/1.png"], ["bus", "car", "train"]),
        (["hat/1.png"], ["hat"]),
        (["Fiesta/1.png", "Focus/1.png", "GT/1.png"], ["Fiesta", "Focus", "GT"]),
        (["10/1.png", "9/1.png"], [10, 9]),
        (["007/1.png", "9/1.png"], ["007", "9"]),
        ([unicodedata.normalize("NFD", "café/1.png")], ["café"]),
        (["train/n01/images/1.png", "train/n02/images/1.png"], ["n01", "n02"]),
        (["archive/pets/cat/1.png", "archive/pets/dog/1.png"], ["cat", "dog"]),
    ],
)
def test_which_folders_are_classes(tmp_path, names, labels):
    images = write_pictures(tmp_path, *names)
    check(load(tmp_path), images, labels)


def test_an_unlabelled_test_folder_is_no_split_and_no_class(tmp_path):
    write_pictures(tmp_path, "train/cat/1.png", "train/dog/1.png", "test/1.png")
    assert splits(tmp_path) == ("train",)
    assert load(tmp_path).labels.tolist() == ["cat", "dog"]


def test_labels_keep_their_type_in_a_split_that_lacks_a_class(tmp_path):
    write_pictures(tmp_path, "train/1/a.png", "train/2/a.png", "train/A/a.png", "test/2/a.png")
    assert load(tmp_path, "test").labels.tolist() == ["2"]
    assert load(tmp_path / "test").labels.tolist() == [2]
    assert load(tmp_path / "test", classes=("1", "2", "A")).labels.tolist() == ["2"]


def test_an_empty_index_asks_nothing_of_a_source(tmp_path):
    images = write_pictures(tmp_path, "train/1/a.png", "train/A/a.png", "test/1/a.png")
    info = Index.build([], []).info()
    assert (info.classes, info.shape) == ((), ())
    check(load(tmp_path, like=info), images[:2], ["1", "A"])
    check(load(tmp_path, "test", like=info), images[2:], ["1"])
    check(load(tmp_path / "test", like=info), images[2:], [1])


def test_a_limit_takes_from_every_class(tmp_path):
    write_pictures(tmp_path, *(f"{label}/{at}.png" for label in "abc" for at in range(4)))
    assert load(tmp_path, limit=4).names.tolist() == ["a/0.png", "a/1.png", "b/0.png", "c/0.png"]


def test_mixed_sizes_get_a_default_that_is_reported(tmp_path, caplog):
    write(tmp_path / "a/1.png", encoded(noise(10, 20)))
    write(tmp_path / "b/1.jpg", encoded(noise(90, 70, 3), "JPEG"))
    with caplog.at_level(logging.INFO):
        assert load(tmp_path).images.shape == (2, 64, 64, 3)
    assert "2 sizes to 64x64 colour" in caplog.text
    assert load(tmp_path, size=(8, 9), grayscale=True).images.shape == (2, 8, 9)
    assert load(tmp_path, default_size=16).images.shape == (2, 16, 16, 3)
    assert load(tmp_path, size=8, recipe=Recipe(5, 5, 1)).images.shape == (2, 5, 5)


def test_unreadable_files_stop_the_load_unless_skipped(tmp_path, caplog):
    images = write_pictures(tmp_path, "a/1.png", "b/2.png")
    write(tmp_path / "a/0.jpg", b"<html>")
    write(tmp_path / "b/1.heic", b"\0\0\0\x18ftypheic")
    with pytest.raises(InvalidInputError, match=r"a/0\.jpg: it is a web page.*b/1\.heic.*--skip-bad"):
        len(load(tmp_path).images)
    check(found := load(tmp_path, skip_bad=True), images, ["a", "b"])
    assert found.names.tolist() == ["a/1.png", "b/2.png"]
    assert "a/0.jpg" in caplog.text
    with pytest.raises(InvalidInputError, match="Can't read 2 images"):
        load(tmp_path, skip_bad=True, limit=2)


def test_torchvision_download_folders(tmp_path):
    grey, colour = noise(2, 5, 5), noise(2, 32, 32, 3)
    for end in ("", ".gz"):
        write_idx(tmp_path / "one/MNIST/raw", "train", grey, [1, 0], end=end)
    write_cifar(tmp_path / "two/cifar-10-batches-py", {"data_batch_1": (colour, [1, 0])}, ["a", "b"])
    write(tmp_path / "two/cifar-10-python.tar.gz", b"the same again")
    for source in ("one", "one/MNIST", "one/MNIST/raw"):
        check(load(tmp_path / source), grey, [1, 0])
    check(load(tmp_path / "two"), colour, ["b", "a"])


def test_several_data_sets_are_listed_by_paths_that_load(tmp_path):
    root = tmp_path / "train data"
    write_idx(root / "MNIST/raw", "train", noise(2, 5, 5), [1, 0])
    write_idx(root / "MNIST/raw", "t10k", noise(2, 5, 5), [1, 0])
    write_pictures(root, "pets/cat/1.png", "pets/dog/1.png")
    np.savez(root / "vectors.npz", x=noise(2, 4), y=[0, 1])
    with pytest.raises(DatasetError, match="3 data sets") as caught:
        load(root)
    listed = str(caught.value).split(": ")[1].removesuffix(". Pass one of them.").split(", ")
    assert [splits(path) for path in listed] == [("train",), ("train", "test"), ("train",)]


def test_two_collections_of_pictures_are_not_taken_for_two_classes(tmp_path):
    write_pictures(tmp_path, "pets/cat/1.png", "pets/dog/1.png", "cars/van/1.png", "cars/bus/1.png")
    with pytest.raises(DatasetError, match=r"--label-from.*cars, pets.*separate data sets"):
        load(tmp_path)


def test_a_table_beside_class_folders(tmp_path):
    write_pictures(tmp_path, "a/1.png", "b/1.png")
    write(tmp_path / "notes.csv", "class,meaning\na,apple\nb,bean\n")
    assert load(tmp_path).labels.tolist() == ["a", "b"]
    write(tmp_path / "labels.csv", "path,label\na/1.png,x\nb/1.png,y\n")
    with pytest.raises(DatasetError, match=r"labels\.csv.*Pass the table"):
        load(tmp_path)


def test_paths_without_a_data_set_say_why(tmp_path):
    with pytest.raises(DatasetError, match="Found no data set"):
        load(tmp_path)
    for missing in (tmp_path / "typo", ""):
        with pytest.raises(NotFoundError, match="no file or folder"):
            load(missing)
    with pytest.raises(NotFoundError, match="typo"):
        find_pictures([tmp_path / "typo"])
    write_pictures(tmp_path, "1.png")
    for source in (tmp_path, tmp_path / "1.png"):
        with pytest.raises(DatasetError, match="pictures but no labels"):
            load(source)
